"""A program in its own notation and in NumPy, and the notations."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Program:
    # Makes what a user would pass: an expression, an ONNX model or a TensorIR function.
    write: Callable[[], Any]
    # From the inputs by name, the one output, `out`, in the inputs' own precision.
    numpy: Callable[..., np.ndarray]
    # An expression's `--size` and `--dtype`.
    sizes: Mapping[str, int] = field(default_factory=dict)
    dtype: str | None = None

    def peer(self, inputs: Arrays) -> Arrays:
        return {"out": np.ascontiguousarray(self.numpy(**inputs))}

    def reference(self, inputs: Arrays) -> Arrays:
        return self.peer(
            {name: x.astype("float64") if x.dtype.kind == "f" else x for name, x in inputs.items()}
        )


Decorator = Callable[[Callable[..., np.ndarray]], Program]


def expression(text: str, dtype: str | None = None, **sizes: int) -> Decorator:
    return lambda numpy: Program(lambda: text, numpy, sizes, dtype)


def onnx_graph(text: str, **constants: Any) -> Decorator:
    """A graph in ONNX's text format. Each node is named after its result."""

    def write() -> Any:
        import onnx.parser

        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> program {text}')
        for node in model.graph.node:
            node.name = node.output[0]
        for name, value in constants.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        return model

    return lambda numpy: Program(write, numpy)


def tensor_ir(text: str) -> Decorator:
    def write() -> Any:
        import tvm.script

        script = "@T.prim_func(s_tir=True)\n" + textwrap.dedent(text).strip()
        return tvm.script.from_source(script, {"T": tvm.script.tirx})

    return lambda numpy: Program(write, numpy)
