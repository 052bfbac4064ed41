"""Read a TensorIR function as a list of loop nests, each of which defines a whole tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import TensorLoad

from tensorize.sizes import Extent
from tensorize.sizes.tir import to_extent
from tensorize.tir.expressions import Expr, Var, loads_in, substitute, vars_in


class IrregularError(Exception):
    """The function is no such list. The text says why, to follow the word 'because'."""


@dataclass(frozen=True, eq=False)
class Span:
    var: Var
    start: Extent
    extent: Extent


@dataclass(frozen=True, eq=False)
class Nest:
    name: str
    # One for each dimension of the stored buffer; None for a dimension of extent 1.
    spatial: tuple[Span | None, ...]
    reducing: tuple[Span, ...]
    store: Any
    init: Expr | None


def read_nests(function: Any) -> list[Nest]:
    body = function.body
    if isinstance(body, s_tir.SBlockRealize) and not body.iter_values and _is_plain(body):
        body = body.block.body
    nests = []
    for statement in _statements(body):
        leaves = list(_leaves(statement, ()))
        if len(leaves) > 1:
            _check_separable(leaves)
        nests += [_read_nest(loops, leaf) for loops, leaf in leaves]
    return nests


def _statements(body: Any) -> list[Any]:
    return list(body.seq) if isinstance(body, tirx.SeqStmt) else [body]


def _is_plain(realize: Any) -> bool:
    unconditional = isinstance(realize.predicate, tirx.IntImm) and bool(realize.predicate.value)
    return unconditional and not realize.block.match_buffers


def _leaves(statement: Any, loops: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(statement, tirx.For):
        if statement.step is not None and _number(statement.step) != 1:
            raise IrregularError("a loop has a step")
        for inner in _statements(statement.body):
            yield from _leaves(inner, (*loops, statement))
    elif isinstance(statement, s_tir.SBlockRealize | tirx.BufferStore):
        yield loops, statement
    elif not (isinstance(statement, tirx.Evaluate) and isinstance(statement.value, tirx.IntImm)):
        raise IrregularError("it holds statements other than loops and stores")


def _number(expr: Expr) -> Extent:
    if (number := to_extent(expr)) is None:
        raise IrregularError("a loop's bounds are not constant")
    return number


def _iterator(var: Var, start: Expr, extent: Expr) -> Span:
    return Span(var, _number(start), _number(extent))


def _single_store(body: Any) -> Any:
    *bindings, store = _statements(body)
    if not isinstance(store, tirx.BufferStore) or not all(
        isinstance(binding, tirx.Bind) for binding in bindings
    ):
        raise IrregularError("a block does more than store one value")
    for binding in reversed(bindings):
        store = substitute(store, {binding.var: binding.value})
    return store


def _check_separable(leaves: list[tuple[tuple[Any, ...], Any]]) -> None:
    """Nests that share loops may run one after another if each pass has elements of its own."""
    stores = []
    for _, leaf in leaves:
        if isinstance(leaf, tirx.BufferStore):
            stores.append(leaf)
        else:
            bound = zip((it.var for it in leaf.block.iter_vars), leaf.iter_values, strict=True)
            stores.append(substitute(_single_store(leaf.block.body), dict(bound)))
    for (loops, _), store in zip(leaves, stores, strict=True):
        for (other_loops, _), other in zip(leaves, stores, strict=True):
            uses = [x.indices for x in loads_in(other) if x.source.same_as(store.buffer)]
            uses += [other.indices] if other.buffer.same_as(store.buffer) else []
            common = {
                x.loop_var for x in loops if x in other_loops and _number(x.extent) not in (0, 1)
            }
            if other is store or not uses:
                continue
            same_element = all(tvm_ffi.structural_equal(use, store.indices) for use in uses)
            if not same_element or not common <= vars_in(store.indices):
                raise IrregularError("its loops carry values from one pass to the next")


def _read_nest(loops: tuple[Any, ...], leaf: Any) -> Nest:
    iterators = [_iterator(loop.loop_var, loop.min, loop.extent) for loop in loops]
    store, init, name = leaf, None, None
    if isinstance(leaf, s_tir.SBlockRealize):
        block = leaf.block
        if not _is_plain(leaf) or block.alloc_buffers:
            raise IrregularError("a block has a predicate, or buffers of its own")
        domain = [_iterator(it.var, it.dom.min, it.dom.extent) for it in block.iter_vars]
        if not _visits_each_point_once(iterators, domain, list(leaf.iter_values)):
            raise IrregularError("its loops do not visit each point of a block once")
        iterators, store, name = domain, _single_store(block.body), str(block.name_hint)
        if block.init is not None:
            first = _single_store(block.init)
            is_same = is_own_element(tirx.BufferLoad(first.buffer, first.indices), store)
            if not is_same or store.buffer in vars_in(first.value):
                raise IrregularError("a block initialises one element and updates another")
            init = first.value
    remaining = {it.var: it for it in iterators}
    spatial = []
    for position, extent in zip(store.indices, store.buffer.ty.shape, strict=True):
        it = remaining.pop(position, None) if isinstance(position, tirx.Var) else None
        span = (it.start, it.extent) if it else (_as_number(position), 1)
        if span != (0, _number(extent)):
            raise IrregularError("a loop nest writes only part of a tensor")
        spatial.append(it)
    return Nest(name or store.buffer.name, tuple(spatial), tuple(remaining.values()), store, init)


def _as_number(expr: Expr) -> int | None:
    return int(expr) if isinstance(expr, tirx.IntImm) else None


def is_own_element(value: Expr, store: Any) -> bool:
    """Whether it is a load of the element that the store writes."""
    is_own = isinstance(value, TensorLoad) and value.source.same_as(store.buffer)
    return is_own and bool(tvm_ffi.structural_equal(value.indices, store.indices))


def _visits_each_point_once(loops: list[Span], domain: list[Span], bindings: list[Expr]) -> bool:
    if math.prod(x.extent for x in loops) != math.prod(x.extent for x in domain):
        return False
    unused = {loop.var: (loop.start, loop.extent) for loop in loops}
    spans = [
        unused.pop(b, None) if isinstance(b, tirx.Var) else (_as_number(b), 1) for b in bindings
    ]
    if spans == [(it.start, it.extent) for it in domain]:
        return True
    ranges = {
        loop.var: tvm.ir.Range.from_min_extent(
            *(tirx.const(n, str(loop.var.ty.dtype)) for n in (loop.start, loop.extent))
        )
        for loop in loops
    }
    analyzer = tvm.sym.Analyzer()
    for var, span in ranges.items():
        analyzer.bind(var, span)
    reached = [analyzer.const_int_bound(binding) for binding in bindings]
    return len(
        tvm.sym.detect_iter_map(bindings, ranges, check_level="bijective").indices
    ) > 0 and all(
        (bound.min_value, bound.max_value) == (it.start, it.start + it.extent - 1)
        for bound, it in zip(reached, domain, strict=True)
    )
