"""Put a function that is no list of loop nests into the graph, as it stands."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from tvm import s_tir, tirx
from tvm.ir import TensorLoad

from tensorize.frontend.tvm_ir.marks import is_directive
from tensorize.graph.ir import Node, Opaque, Origin, Stage
from tensorize.graph.nests import is_own_element
from tensorize.graph.stages import factors
from tensorize.tir.expressions import (
    Buffer,
    buffer_like,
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
            arguments[theirs] = buffer_like(ours)
            initial[arguments[theirs]] = start
    products = tuple(
        Origin(str(x.buffer.name), macs or 0) for x, macs in _products_in(function.body)
    )
    if products and _is_recurrence(function):
        why = "it is a recurrence: each step's product needs the result of the step before"
    nodes.append(
        Opaque(compiled, tuple(arguments.values()), list(initial), source, initial, why, products)
    )
    return nodes, {parameter: like(parameter, arguments[parameter]) for parameter in written}


def _products_in(statement: Any, passes: int = 1) -> Iterator[tuple[Any, int]]:
    """Each store that adds a product of tensors to its own element, and how often it runs."""
    if isinstance(statement, tirx.For):
        # A directive is listed once its instruction is known.
        if isinstance(statement.extent, tirx.IntImm) and not is_directive(statement):
            yield from _products_in(statement.body, passes * int(statement.extent))
    elif isinstance(statement, tirx.SeqStmt):
        for part in statement.seq:
            yield from _products_in(part, passes)
    elif isinstance(statement, tirx.IfThenElse):
        for branch in (statement.then_case, statement.else_case):
            yield from _products_in(branch, passes)
    elif isinstance(statement, s_tir.SBlockRealize):
        block = statement.block
        extents = [it.dom.extent for it in block.iter_vars]
        if extents and all(isinstance(n, tirx.IntImm) for n in extents):
            # A ragged split makes passes that the block skips.
            is_ragged = not isinstance(statement.predicate, tirx.IntImm)
            passes = math.prod(map(int, extents)) if is_ragged else passes
        yield from _products_in(block.body, passes)
    elif isinstance(statement, tirx.BufferStore) and _adds_a_product(statement):
        yield statement, passes


def _adds_a_product(store: Any) -> bool:
    if not isinstance(store.value, tirx.Add):
        return False
    sides = store.value.a, store.value.b
    return any(
        isinstance(running, TensorLoad)
        and running.source.same_as(store.buffer)
        and sum(bool(loads_in(factor)) for factor in factors(term)) > 1
        for running, term in (sides, sides[::-1])
    )


def _is_recurrence(function: Any) -> bool:
    """Whether some loop makes the elements of a tensor from its other elements."""
    for loop in collect(function.body, tirx.For):
        inside = collect(loop.body, tirx.BufferStore)
        sources: dict[Buffer, set[Buffer]] = defaultdict(set)
        for store in inside:
            sources[store.buffer].update(read.source for read in loads_in(store.value))
        written = set(sources)
        for store in filter(_adds_a_product, inside):
            term = [x for x in loads_in(store.value) if not is_own_element(x, store)]
            behind = {read.source for read in term} & written
            for _ in written:
                behind |= {x for buffer in behind for x in sources[buffer]} & written
            if store.buffer in behind:
                return True
    return False
