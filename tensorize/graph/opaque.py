"""Put a function that is no list of loop nests into the graph, as it stands."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from tvm import s_tir, tirx

from tensorize.graph.expressions import (
    Buffer,
    cast,
    collect,
    constant,
    dtype_of,
    load,
    loads_in,
    new_buffer,
    shape_of,
    size_of,
)
from tensorize.graph.ir import Node, Opaque, Origin, Stage
from tensorize.graph.stages import factors
from tensorize.workarounds.narrow_floats import types_to_widen, widened


def opaque_nodes(
    function: Any, given: Mapping[Buffer, Buffer], written: list[Buffer], source: str, why: str
) -> tuple[list[Node], dict[Buffer, Buffer]]:
    """The nodes, and the tensor that each written parameter holds at the end.

    The function gets copies of its arguments, which have the alignment that TVM's code assumes.
    What it leaves unwritten is zero.
    """
    nodes: list[Node] = []

    def like(parameter: Buffer, contents: Buffer | None) -> Buffer:
        dtype = dtype_of(parameter)
        output = new_buffer(shape_of(parameter), dtype, parameter.name)

        def value(at: list[Any]) -> Any:
            return constant(0, dtype) if contents is None else cast(dtype, load(contents, at))

        nodes.extend([Stage.over(output, value, source)] if size_of(output) else [])
        return output

    narrow = types_to_widen(function)
    compiled = widened(function, narrow) if narrow else function
    arguments, initial = {}, {}
    for theirs, ours in zip(function.params, compiled.params, strict=True):
        arguments[theirs] = start = like(ours, given.get(theirs))
        if theirs in set(written):
            arguments[theirs] = new_buffer(shape_of(ours), dtype_of(ours), ours.name)
            initial[arguments[theirs]] = start
    products = tuple(_products_in(function))
    nodes.append(
        Opaque(compiled, tuple(arguments.values()), list(initial), source, initial, why, products)
    )
    return nodes, {parameter: like(parameter, arguments[parameter]) for parameter in written}


def _products_in(function: Any) -> Iterator[Origin]:
    for block in collect(function.body, s_tir.SBlock):
        store = block.body
        if not isinstance(store, tirx.BufferStore) or not isinstance(store.value, tirx.Add):
            continue
        extents = [it.dom.extent for it in block.iter_vars]
        reduces = any(it.iter_type == tirx.IterVar.CommReduce for it in block.iter_vars)
        multiplies = any(
            sum(bool(loads_in(factor)) for factor in factors(side)) > 1
            for side in (store.value.a, store.value.b)
        )
        if reduces and multiplies and all(isinstance(n, tirx.IntImm) for n in extents):
            yield Origin(str(block.name_hint), math.prod(map(int, extents)))
