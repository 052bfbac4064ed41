"""TVM's own converters, for the operators that they get right."""

from __future__ import annotations

from typing import Any

from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from tensorize.frontend.onnx.node import Expr, Node, wide_type

_TVM_CONVERTERS = onnx_frontend._get_convert_map()


class _Attributes(dict[str, Any]):
    """A node's attributes as TVM likes them, noting which are read."""

    def __init__(self, node: Node) -> None:
        super().__init__(
            (name, value.encode() if isinstance(value, str) else value)
            for name, value in (node.defaults | node.attributes).items()
        )
        self.read = node.read_attributes

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)


def _operand(node: Node, index: int, widen: bool) -> Expr | None:
    if not node.has(index):
        return None
    if node.input_names[index] in ("axes", "size"):  # these decide the result's shape
        numbers = node.constant(index).reshape(-1)
        return relax.const(numbers, numbers.dtype.name)
    return node.tensor(index, wide_type(node.dtype(index)) if widen else None)


def convert(node: Node, widen: bool = False) -> Expr:
    operands = onnx_frontend.onnx_input(_operand(node, i, widen) for i in range(len(node.inputs)))
    converter = _TVM_CONVERTERS[node.operator].get_converter(node.version)
    return converter(node.emitter.blocks, operands, _Attributes(node), [{}, {}])


def widened(node: Node) -> Expr:
    """For what takes several steps, or exists for float32 only: 16-bit floats are widened."""
    return node.cast(convert(node, widen=True), node.dtype(0))
