"""Which of a model's inputs decide a shape or a branch, and so must be known to compile it."""

import onnx

from tensorize.frontend.onnx.names import domain_of
from tensorize.frontend.onnx.ops.table import OPERATORS
from tensorize.frontend.onnx.order import reads


def deciding_inputs(graph: onnx.GraphProto) -> list[str]:
    makers = {name: node for node in graph.node for name in node.output}
    pending = [
        name
        for node in graph.node
        if (operator := OPERATORS.get((domain_of(node), node.op_type)))
        for at, name in enumerate(node.input)
        if at in operator.deciding
    ]
    needed = set()
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            if name in makers and makers[name].op_type not in ("Shape", "Size"):
                pending += reads(makers[name])
    weights = {tensor.name for tensor in graph.initializer}
    return [x.name for x in graph.input if x.name in needed - weights]
