"""Go on past the nodes that cannot be imported, so that `check` can report on the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx

from tensorize.frontend.onnx.builder import Builder
from tensorize.frontend.onnx.inference import TensorType, describe, tensor_type
from tensorize.frontend.onnx.inputs import size_of
from tensorize.frontend.onnx.names import TORCH, domain_of, node_name
from tensorize.frontend.onnx.node import (
    RUN_TIME_TYPES,
    Unsupported,
    Value,
    dtype_of,
    is_tensor,
    shape_of,
)
from tensorize.frontend.workload import NotImported
from tensorize.sizes.tensors import TensorSpec


@dataclass(frozen=True)
class Unknown:
    """A value of which not even the shape is known."""

    cause: str  # the source of the node that was not imported


def label(node: onnx.NodeProto, source: str) -> str:
    place = "" if source == node_name(node) else f" in {source}"
    return f"Node {node_name(node)}{place} ({node.op_type}, domain {domain_of(node)})"


class Gaps:
    def __init__(self, builder: Builder, graph: onnx.GraphProto, sizes: Mapping[str, int]) -> None:
        self.builder = builder
        self.sizes = sizes
        self.recorded = {x.name: x.type for x in (*graph.value_info, *graph.output)}
        self.nodes: list[NotImported] = []
        # What those nodes read. It is returned, or all that leads to it would be dropped.
        self.operands: list[Value] = []
        self.first_guess: str | None = None

    def skip(
        self,
        node: onnx.NodeProto,
        source: str,
        why: Unsupported,
        inputs: Sequence[Value | None],
        inferred: Sequence[TensorType | None],
        is_in_body: bool,
    ) -> list[Value]:
        """Records the node, and gives stand-ins for its results."""
        tensors = [x for x in inputs if is_tensor(x)]
        self.operands += [] if is_in_body else tensors
        results, note, is_foreign = [], "", domain_of(node) not in ("ai.onnx", TORCH)
        for index, name in enumerate(node.output):
            ty = inferred[index] if inferred else None
            recorded = tensor_type(self.recorded[name]) if name in self.recorded else None
            result = self._stand_in(name, ty) or self._stand_in(name, recorded)
            is_guessed = is_foreign and not index and tensors and tensors[0] is inputs[0]
            if not result and is_guessed and not is_in_body:
                dtype = recorded.dtype if recorded else dtype_of(tensors[0])
                result = self._stand_in(name, TensorType(dtype, shape_of(tensors[0])))
                if result:
                    note = f" Its result is assumed to be {describe(result[0])}, like its input."
                    self.first_guess = self.first_guess or source
            results.append(result[0] if result else Unknown(_first_cause(inputs) or source))
        reason = f"{why}. {why.fix}.{note}"
        message = f"{label(node, source)} was not imported: {reason}"
        reason = f"its domain is {domain_of(node)}, and {reason}" if is_foreign else reason
        cause = why.cause if isinstance(why, Unreachable) else None
        if (gap := NotImported(source, node.op_type, message, reason, cause)) not in self.nodes:
            self.nodes.append(gap)  # a loop's body may be imported several times
        return results

    def _stand_in(self, name: str, ty: TensorType | None) -> list[Value]:
        """An input of that type, if it is a static one."""
        if ty is None or ty.shape is None or ty.dtype not in RUN_TIME_TYPES:
            return []
        shape = TensorType(ty.dtype, tuple(size_of(d, self.sizes) for d in ty.shape)).static_shape
        if shape is None:
            return []
        taken = {spec.name for spec in self.builder.inputs.values()}
        while name in taken:
            name += "'"
        return [self.builder.add_input(TensorSpec(name, shape, ty.dtype))]


def _first_cause(values: Sequence[Value | None]) -> str | None:
    return next((value.cause for value in values if isinstance(value, Unknown)), None)


class Unreachable(Unsupported):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"it cannot be reached, because the shape of the result of {cause} is unknown",
            f"Replace {cause}, or record that shape in the model's value_info",
        )
        self.cause = cause
