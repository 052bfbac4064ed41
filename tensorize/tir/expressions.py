"""Small tools over TVM's expressions. All indices are int64."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401  (names the types that NumPy lacks)
import numpy as np
import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Call, Range, TensorLoad

from tensorize.sizes import Extent, Size, Symbol, is_fixed, proven
from tensorize.sizes.tir import SYMBOLS, Indices, to_expression, to_extent
from tensorize.tir.types import Buffer, Expr, Var
from tensorize.workarounds.walk import collect, mapped

COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)


@dataclass(frozen=True, eq=False)
class Axis:
    var: Var
    extent: Extent

    @staticmethod
    def new(name: str, extent: Extent) -> Axis:
        return Axis(tirx.Var(name, "int64"), extent)

    @property
    def name(self) -> str:
        return str(self.var.name)


def index(value: int | Size | Expr) -> Expr:
    if isinstance(value, int | np.integer):
        return tirx.IntImm("int64", int(value))
    return to_expression(value) if isinstance(value, Size) else value


def new_buffer(shape: Iterable[Extent], dtype: str, name: str) -> Buffer:
    # Callers' arrays are aligned to their elements only.
    alignment = np.dtype(dtype).itemsize
    extents = [index(n) for n in shape]
    return tirx.decl_buffer(extents, dtype, name, data_alignment=alignment, layout=None)


def buffer_like(buffer: Buffer) -> Buffer:
    return new_buffer(shape_of(buffer), dtype_of(buffer), buffer.name)


@functools.lru_cache(maxsize=1024)
def shape_of(buffer: Buffer) -> tuple[Extent, ...]:
    return tuple(map(to_extent, buffer.ty.shape))


@functools.lru_cache(maxsize=1024)
def size_of(buffer: Buffer) -> Extent:
    return math.prod(shape_of(buffer))


def bytes_of(buffer: Buffer) -> Extent:
    return size_of(buffer) * np.dtype(dtype_of(buffer)).itemsize


def dtype_of(expr: Expr | Buffer) -> str:
    return str(expr.ty.dtype)


def is_float(dtype: str) -> bool:
    return "float" in dtype


def extent_of(axes: Iterable[Axis]) -> Extent:
    return math.prod(axis.extent for axis in axes)


def load(buffer: Buffer, indices: Iterable[int | Expr]) -> Expr:
    return tirx.BufferLoad(buffer, [index(i) for i in indices])


def cast(dtype: str, value: Expr) -> Expr:
    return value if dtype_of(value) == dtype else tirx.Cast(dtype, value)


def constant(value: float | Size, dtype: str) -> Expr:
    if isinstance(value, Size):
        return cast(dtype, index(value))
    return tirx.FloatImm(dtype, value) if is_float(dtype) else tirx.const(value, dtype)


def uncast(expr: Expr) -> Expr:
    while isinstance(expr, tirx.Cast):
        expr = expr.value
    return expr


def is_zero(expr: Expr) -> bool:
    expr = uncast(expr)
    return isinstance(expr, tirx.IntImm | tirx.FloatImm) and expr.value == 0


def call_name(expr: Expr) -> str | None:
    """`exp` for a call of `tirx.exp`; None for what is no call of an operator."""
    if isinstance(expr, Call) and isinstance(expr.op, tvm.ir.Op):
        return str(expr.op.name).rpartition(".")[2]
    return None


def as_choice(expr: Expr) -> tuple[Expr, Expr, Expr] | None:
    """The condition and the two values of a select, lazy or not."""
    if isinstance(expr, tirx.Select):
        return expr.condition, expr.true_value, expr.false_value
    return tuple(expr.args) if call_name(expr) == "if_then_else" else None


def conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, tirx.And):
        return conjuncts(condition.a) + conjuncts(condition.b)
    return [condition]


def children(expr: Expr) -> list[Expr]:
    if isinstance(expr, TensorLoad):
        return list(expr.indices)
    if isinstance(expr, Call):
        return list(expr.args)
    if isinstance(expr, tirx.Cast):
        return [expr.value]
    if isinstance(expr, tirx.Select):
        return [expr.condition, expr.true_value, expr.false_value]
    if isinstance(expr, tirx.Let):
        return [expr.value, expr.body]
    return [getattr(expr, field) for field in "ab" if hasattr(expr, field)]


def rebuild(expr: Expr, parts: Sequence[Expr]) -> Expr:
    """The same operation on other children, whose types may differ. Nothing is folded."""
    if not parts:
        return expr
    if isinstance(expr, TensorLoad):
        return load(expr.source, parts)
    if isinstance(expr, Call):
        keeps_type = call_name(expr) in ("reinterpret", "isnan", "large_uint_imm")
        typed_like = parts[1] if call_name(expr) == "if_then_else" else parts[0]
        return Call(expr.op, list(parts), ret_ty=expr.ty if keeps_type else typed_like.ty)
    if isinstance(expr, tirx.Cast):
        return cast(dtype_of(expr), parts[0])
    if isinstance(expr, tirx.Let):
        return tirx.Let(expr.var, *parts)
    return type(expr)(*parts)


def shared(value: Expr, use: Callable[[Expr], Expr]) -> Expr:
    """`use(value)`, with the value computed once however often it is used."""
    if isinstance(value, tirx.Var | tirx.FloatImm | tirx.IntImm):
        return use(value)
    name = tirx.Var("x", dtype_of(value))
    return tirx.Let(name, value, use(name))


def rewrite(node: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change`, which must keep types, to every node of a kind, innermost first."""
    return mapped(node, (kind, change))


def loads_in(node: Any) -> list[Expr]:
    return collect(node, TensorLoad)


def node_count(node: Any) -> int:
    return len(collect(node, tvm.ir.Expr))


def _distinct_vars(node: Any) -> list[Var]:
    """By their hashes, which are their addresses, since TVM's `==` is slow."""
    return list({hash(var): var for var in collect(node, tirx.Var)}.values())


def vars_in(node: Any) -> set[Var]:
    """The variables, buffers included. A size is none: it holds for a whole run."""
    return {var for var in _distinct_vars(node) if var not in SYMBOLS}


def sizes_in(node: Any) -> list[Symbol]:
    """In the order of their uses."""
    return [SYMBOLS[var] for var in collect(node, tirx.Var) if var in SYMBOLS] if SYMBOLS else []


def substitute(node: Any, values: Mapping[Var, int | Expr]) -> Any:
    known = {hash(var): index(value) for var, value in values.items()}
    if type(node) is tirx.Var:
        return known.get(hash(node), node)
    return rewrite(node, tirx.Var, lambda var: known.get(hash(var), var))


def ravel(indices: Sequence[int | Expr], shape: Sequence[int]) -> Expr:
    flat = index(0)
    for position, extent in zip(indices, shape, strict=True):
        flat = flat * extent + index(position)
    return flat


def unravel(flat: int | Expr, axes: Sequence[Axis]) -> dict[Var, Expr]:
    """The value of each axis at one position of their product, the last axis fastest."""
    values, rest = {}, index(flat)
    for axis in reversed(axes[1:]):
        values[axis.var], rest = rest % axis.extent, rest // axis.extent
    return values | {axis.var: rest for axis in axes[:1]}


def linear_form(expr: Expr, axes: Sequence[Axis]) -> tuple[list[Extent], Expr] | None:
    """Constant strides and a base with `expr == sum(stride * axis) + base`, if there are any."""
    if not axes:
        return [], expr
    used = {axis.var for axis in axes}
    if any(vars_in(x) & used for x in loads_in(expr)):
        return None
    terms = list(tvm.sym.detect_linear_equation(expr, [axis.var for axis in axes]))
    strides = [to_extent(term) for term in terms[:-1]]
    return None if not terms or None in strides else (strides, terms[-1])


@functools.lru_cache(maxsize=4096)
def _alike(*key: Hashable) -> list[tuple[Expr, list[Var], Expr]]:
    """The indices of one form that were simplified, each with its variables and its result."""
    return []


class Bounds:
    """Simplifies index arithmetic with the ranges of the axes known.

    Values are left alone: TVM's rules would turn a division of floats into a product.
    """

    def __init__(self, axes: Iterable[Axis] = ()) -> None:
        self._analyzer = tvm.sym.Analyzer()
        self._unbound: list[Axis] = []
        # The hashes of the axes that may take several values.
        self._long: set[int] = set()
        self._extents: dict[Var, Extent] = {}
        self._indices = Indices(self._extents)
        self._sizes: set[Symbol] = set()
        for axis in axes:
            self.add(axis)

    def add(self, axis: Axis) -> None:
        self._extents[axis.var] = axis.extent
        self._unbound.append(axis)
        if not is_fixed(axis.extent) or axis.extent > 1:
            self._long.add(hash(axis.var))

    @property
    def analyzer(self) -> Any:
        """Binding takes long, and most stages have no index that needs it."""
        axes, self._unbound = self._unbound, []
        for axis in axes:
            extent = index(axis.extent)
            if not is_fixed(axis.extent):
                self._varies(extent)
            self._analyzer.bind(axis.var, Range(index(0), extent))
        return self._analyzer

    def _varies(self, expr: Expr | list[Expr]) -> bool:
        analyzer = self.analyzer
        for symbol in set(sizes_in(expr)) - self._sizes:
            self._sizes.add(symbol)
            analyzer.bind(index(symbol.size), Range(index(symbol.low), index(symbol.high + 1)))
        return bool(self._sizes)

    def simplify_index(self, expr: int | Expr) -> Expr:
        """An index, or a condition on indices."""
        expr = index(expr)
        if hash(expr) in self._long or isinstance(expr, tirx.IntImm):
            return expr
        used = _distinct_vars(expr)
        kinds = tuple(SYMBOLS.get(x) or self._extents.get(x) for x in used)
        if None in kinds:  # a tensor, or a variable that only the analyzer may know
            return self._simplified(expr)
        # A model's layers repeat their indices, over other axes of the same extents.
        varies = bool(self._sizes) or not is_fixed(*self._extents.values())
        known = _alike(tvm_ffi.structural_hash(expr, map_free_vars=True), kinds, varies)
        for old, variables, result in known:
            if tvm_ffi.structural_equal(old, expr, map_free_vars=True):
                return substitute(result, dict(zip(variables, used, strict=True)))
        known.append((expr, used, result := self._simplified(expr)))
        return result

    def _simplified(self, expr: Expr) -> Expr:
        expr = self._indices.simplified(expr) if self._varies(expr) else expr
        return expr if loads_in(expr) else self.analyzer.simplify(expr)

    def are_equal(self, a: Expr, b: Expr) -> bool:
        if self._varies([a, b]):
            return self._indices.read(a - b) == 0
        return bool(self.analyzer.can_prove_equal(a, b))

    def is_within(self, position: Expr, extent: Extent) -> bool:
        """Whether it is known to be from 0 to just under the extent."""
        reach = self.analyzer.const_int_bound(position)
        if reach.min_value >= 0 and proven(extent - 1 - reach.max_value):
            return True
        value = self._indices.read(position) if self._varies([position, index(extent)]) else -1
        return proven(value) and proven(extent - 1 - value)

    def simplify(self, value: Expr) -> Expr:
        """Simplify the indices of loads and the conditions on axes, and drop dead branches."""

        def address(read: Expr) -> Expr:
            indices = list(read.indices)
            simpler = [self.simplify_index(at) for at in indices]
            return read if all(map(operator.is_, indices, simpler)) else load(read.source, simpler)

        def branch(node: Expr) -> Expr:
            choice = as_choice(node)
            if choice is None or not is_index_condition(choice[0]):
                return node
            condition = self.simplify_index(choice[0])
            if isinstance(condition, tirx.IntImm):
                return choice[1] if condition.value else choice[2]
            build = tirx.Select if isinstance(node, tirx.Select) else tirx.if_then_else
            return build(condition, *choice[1:])

        return mapped(value, (TensorLoad, address), ((Call, tirx.Select), branch))


def is_index_condition(condition: Expr) -> bool:
    """Whether a condition depends on integer axes alone, and on no tensor's contents."""
    return all(
        isinstance(var.ty, tvm.ir.PrimType) and dtype_of(var) == "int64"
        for var in vars_in(condition)
    ) and not collect(condition, tirx.FloatImm)
