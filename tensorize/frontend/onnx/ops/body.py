"""Define an operator of ONNX Runtime's by standard ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import Invalid, Node, Unsupported, Value, dtype_of
from tensorize.frontend.quantised import Quantised

OPSET = 21


class Body:
    """The standard nodes that stand for one node, and the values that they take."""

    def __init__(self, node: Node) -> None:
        self.node, self.needs, self.has, self.wants = node, node.needs, node.has, node.wants
        self.values, self.opset = list(node.inputs), OPSET
        self.nodes: list[onnx.NodeProto] = []

    def __len__(self) -> int:
        return len(self.node.inputs)

    def value(self, index: int) -> Value:
        if not self.has(index):
            raise Invalid(f"its input number {index} is missing")
        return self.node.value(index)

    def constant(self, index: int) -> np.ndarray:
        if not isinstance(value := self.value(index), np.ndarray):
            raise Unsupported(
                f"its input number {index} is known only at run time", "Make it an initializer"
            )
        return value

    def attribute(self, name: str, default: Any = None) -> Any:
        if default is None and name not in self.node.attributes:
            raise Invalid(f"it lacks the attribute {name}")
        return self.node.attribute(name, default)

    def others(self) -> dict[str, Any]:
        """The attributes that were not asked for, to be handed to a standard node."""
        unread = [name for name in self.node.attributes if name not in self.node.read_attributes]
        return {name: self.attribute(name) for name in unread}

    def add(self, operator: str, *inputs: int | str | Value, **attributes: Any) -> str:
        """An input is the number of one of the node's own, an earlier result, or a value."""
        return self.add_several(1, operator, *inputs, **attributes)[0]

    def add_several(
        self, count: int, operator: str, *inputs: int | str | Value, **attributes: Any
    ) -> list[str]:
        results = [f"result{len(self.nodes)}.{at}" for at in range(count)]
        names = [self._name(x) for x in inputs]
        self.nodes.append(helper.make_node(operator, names, results, **attributes))
        return results

    def _name(self, value: int | str | Value) -> str:
        if not isinstance(value, int | str):
            self.values.append(self.node.emit(value) if isinstance(value, Quantised) else value)
            return f"input{len(self.values) - 1}"
        if isinstance(value, int):
            return f"input{value}" if self.has(value) else ""
        return value

    def real(self, codes: int, axis: int = 0) -> str:
        """An input that its scale and its zero point follow."""
        return self.add("DequantizeLinear", codes, codes + 1, codes + 2, axis=axis)

    def quantised(self, real: str, scale: int, like: int) -> str:
        zero = scale + 1 if self.has(scale + 1) else np.zeros((), dtype_of(self.value(like)))
        return self.add("QuantizeLinear", real, scale, zero)


Definition = Callable[[Body], str | Sequence[str]]


def defined(define: Definition) -> Operator:
    def convert(node: Node) -> tuple[Value, ...]:
        made = define(body := Body(node))
        if not node.outputs or (isinstance(made, str) and len(node.outputs) != 1):
            raise Invalid("it should have one output")
        results = [made] if isinstance(made, str) else made
        for at, is_asked in enumerate(node.outputs):
            if is_asked and not any(results[at : at + 1]):
                raise Unsupported(f"its output number {at} is not supported")
        node.refuse_unread()
        names = [f"input{at}" for at in range(len(body.values))]
        opsets = [helper.make_opsetid("", body.opset)]
        function = helper.make_function("", node.operator, names, results, body.nodes, opsets)
        return tuple(node.run_function(function, body.values, {}))

    return Operator(convert)
