"""Read a quantised layer's scales from memory, so that layers of one shape share one kernel."""

from dataclasses import replace

import numpy as np
from tvm import tirx

from tensorize.graph.ir import Graph, Stage
from tensorize.tir.expressions import Expr, call_name, children, dtype_of, load, new_buffer, rebuild

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div)
_SEEN_THROUGH = (*_ARITHMETIC, tirx.Min, tirx.Max, tirx.Cast)


def name_parameters(graph: Graph) -> None:
    """In each tiled sum of integers that is requantised, make the epilogue's numbers constants."""
    graph.rewrite(lambda x: replace(x, value=_named(x.value, graph)) if _requantises(x) else x)


def _requantises(stage: Stage) -> bool:
    is_bytes = dtype_of(stage.output) in ("int8", "uint8")
    return bool(stage.mapping) and is_bytes and dtype_of(stage.total) == "int32"


def _named(value: Expr, graph: Graph) -> Expr:
    def operand(part: Expr) -> Expr:
        if isinstance(value, _ARITHMETIC) and isinstance(part, tirx.IntImm | tirx.FloatImm):
            buffer = new_buffer([1], dtype_of(part), "parameter")
            graph.constants[buffer] = np.array([part.value], dtype_of(part))
            return load(buffer, [0])
        return _named(part, graph)

    if isinstance(value, _SEEN_THROUGH) or call_name(value) == "nearbyint":
        return rebuild(value, [operand(part) for part in children(value)])
    return value
