"""Define an operator of ONNX Runtime's by standard ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tensorize.frontend.onnx.agreements import Needs
from tensorize.frontend.onnx.inference import attribute_value
from tensorize.frontend.onnx.node import (
    Invalid,
    Unsupported,
    Value,
    dtype_of,
)

DOMAIN = "com.microsoft"
OPSET = 21


class Body:
    """A function of standard nodes that stands for one node, and the values to call it on."""

    def __init__(
        self, node: onnx.NodeProto, inputs: Sequence[Value | None], needs: Needs, define: Definition
    ) -> None:
        self.values, self._given, self.needs = list(inputs), list(inputs), needs
        self.attributes = {x.name: attribute_value(x) for x in node.attribute}
        self._outputs = list(node.output)
        self._nodes: list[onnx.NodeProto] = []
        made = define(self)
        if not node.output or (isinstance(made, str) and len(node.output) != 1):
            raise Invalid("it should have one output")
        results = [made] if isinstance(made, str) else made
        for at, name in enumerate(node.output):
            if name and not any(results[at : at + 1]):
                raise Unsupported(f"its output number {at} is not supported")
        if self.attributes:
            raise Unsupported(f"the attribute {next(iter(self.attributes))} is not supported")
        names = [f"input{at}" for at in range(len(self.values))]
        opsets = [helper.make_opsetid("", OPSET)]
        self.function = helper.make_function("", node.op_type, names, results, self._nodes, opsets)

    def __len__(self) -> int:
        return len(self._given)

    def has(self, index: int) -> bool:
        return index < len(self._given) and self._given[index] is not None

    def wants(self, index: int) -> bool:
        return any(self._outputs[index : index + 1])

    def value(self, index: int) -> Value:
        if not self.has(index):
            raise Invalid(f"its input number {index} is missing")
        return self._given[index]

    def constant(self, index: int) -> np.ndarray:
        if not isinstance(value := self.value(index), np.ndarray):
            raise Unsupported(
                f"its input number {index} is known only at run time", "Make it an initializer"
            )
        return value

    def attribute(self, name: str, default: Any = None) -> Any:
        if default is None and name not in self.attributes:
            raise Invalid(f"it lacks the attribute {name}")
        return self.attributes.pop(name, default)

    def others(self) -> dict[str, Any]:
        """The attributes that were not asked for, to be handed to a standard node."""
        others, self.attributes = self.attributes, {}
        return others

    def add(self, operator: str, *inputs: int | str | np.ndarray, **attributes: Any) -> str:
        """An input is the number of one of the node's own, an earlier result, or a constant."""
        names = [self._name(x) for x in inputs]
        result = f"result{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [result], **attributes))
        return result

    def _name(self, value: int | str | np.ndarray) -> str:
        if isinstance(value, np.ndarray):
            self.values.append(value)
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
