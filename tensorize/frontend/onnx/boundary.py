"""What a workload takes and gives, in terms of its model's inputs and outputs."""

import onnx

from tensorize.frontend.dimensions import Dimensions
from tensorize.frontend.onnx.builder import Builder
from tensorize.frontend.onnx.inputs import BoundInputs, bind_inputs
from tensorize.frontend.onnx.node import Value


class Boundary:
    """This one is the model's own. Importing may start again, so it keeps nothing."""

    def bind(self, graph: onnx.GraphProto, varying: Dimensions) -> BoundInputs:
        return bind_inputs(graph, varying)

    def values(
        self, graph: onnx.GraphProto, inputs: BoundInputs, builder: Builder
    ) -> dict[str, Value]:
        """Of the model's inputs."""
        return {spec.name: builder.add_input(spec) for spec in inputs.specs}

    def results(self, outputs: dict[str, Value], builder: Builder) -> dict[str, Value]:
        return outputs


AS_DECLARED = Boundary()
