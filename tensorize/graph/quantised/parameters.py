"""Read a quantised layer's scales from memory, so that layers of one shape share one kernel."""

from dataclasses import replace

import numpy as np
from tvm import tirx

from tensorize.graph.ir import Graph, Stage
from tensorize.tir.expressions import (
    Expr,
    call_name,
    children,
    dtype_of,
    load,
    new_buffer,
    rebuild,
)

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div)
_SEEN_THROUGH = (*_ARITHMETIC, tirx.Min, tirx.Max, tirx.Cast)


def name_parameters(graph: Graph) -> None:
    """In each tiled sum of integers that is requantised, make the epilogue's numbers constants."""
    for at, node in enumerate(graph.nodes):
        if isinstance(node, Stage) and node.reduction and node.mapping:
            types = dtype_of(node.reduction.total), dtype_of(node.output)
            if types in (("int32", "int8"), ("int32", "uint8")):
                graph.nodes[at] = replace(node, value=_named(node.value, graph))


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
