"""Turn a TensorIR function's loop nests into stages, in wide types and int64 indices."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from tvm import tirx
from tvm.ir import Call, TensorLoad

from tensorize.graph.evaluate import FUNCTIONS, OPERATORS
from tensorize.graph.ir import Combiner, Origin, Reduction, Stage
from tensorize.graph.nests import IrregularError, Nest, is_own_element, read_nests
from tensorize.sizes.tir import SYMBOLS
from tensorize.support.errors import TensorizeError
from tensorize.tir.dtypes import computing_type, converted, is_narrow_float
from tensorize.tir.expressions import (
    COMPARISONS,
    Axis,
    Buffer,
    Expr,
    Var,
    call_name,
    cast,
    children,
    constant,
    dtype_of,
    index,
    is_float,
    is_zero,
    load,
    loads_in,
    new_buffer,
    rebuild,
    shape_of,
    size_of,
    substitute,
    vars_in,
)

COMBINERS = {
    tirx.Add: Combiner.SUM,
    tirx.Mul: Combiner.PRODUCT,
    tirx.Max: Combiner.MAX,
    tirx.Min: Combiner.MIN,
    tirx.Or: Combiner.MAX,
    tirx.And: Combiner.MIN,
}
INDEX_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max)
NARROW_INTEGERS = ("bool", "int4", "uint4", "int8", "uint8", "int16", "uint16")


def stages_of(
    function: Any, given: Mapping[Buffer, Buffer], source: str
) -> tuple[list[Stage], dict[Buffer, Buffer]]:
    """The stages, and the tensor that each of the function's buffers holds at the end.

    `given` says what its parameters hold at the start. Raises `IrregularError`.
    """
    holds = dict(given)
    stages = []
    for nest in read_nests(function):
        target = nest.store.buffer
        is_parameter = any(target.same_as(parameter) for parameter in function.params)
        dtype = dtype_of(target) if is_parameter else computing_type(dtype_of(target))
        output = new_buffer(shape_of(target), dtype, target.name)
        if size_of(output):
            stages.append(_NestReader(nest, holds, source).stage(output))
        holds[target] = output
    return stages, holds


def summed_in(dtype: str) -> str:
    return "int32" if dtype in NARROW_INTEGERS else computing_type(dtype)


def factors(term: Expr) -> list[Expr]:
    return factors(term.a) + factors(term.b) if isinstance(term, tirx.Mul) else [term]


class _NestReader:
    def __init__(self, nest: Nest, holds: Mapping[Buffer, Buffer], source: str) -> None:
        self.nest, self.holds, self.source = nest, holds, source
        self.values: dict[Var, Expr] = {}
        self.axes = self._axes([span for span in nest.spatial if span])
        self.reducing = self._axes(list(nest.reducing))

    def _axes(self, spans: list[Any]) -> tuple[Axis, ...]:
        axes = []
        for span in spans:
            self.values[span.var] = index(span.start)
            if span.extent != 1:
                axes.append(Axis.new(_loop_name(span.var.name), span.extent))
                self.values[span.var] += axes[-1].var
        return tuple(axes)

    def stage(self, output: Buffer) -> Stage:
        nest, store = self.nest, self.nest.store
        own = [x for x in loads_in(store.value) if x.source.same_as(store.buffer)]
        if not all(is_own_element(x, store) for x in own):
            raise IrregularError("it is a recurrence: one element depends on another")
        reduction = None
        if self.reducing or nest.init is not None:
            reduction, value = self._reduce()
        else:
            value = self.value(store.value)
        indices = tuple(self.index(i) for i in store.indices)
        value = converted(value, dtype_of(output))
        return Stage(output, indices, self.axes, value, self.source, reduction)

    def _reduce(self) -> tuple[Reduction | None, Expr]:
        nest, update = self.nest, self.nest.store.value
        combiner, sides = COMBINERS.get(type(update)), children(update)
        buffer = nest.store.buffer
        running = [x for x in sides if isinstance(x, TensorLoad) and x.source.same_as(buffer)]
        terms = [x for x in sides if buffer not in vars_in(x)]
        if combiner is None or len(running) != 1 or len(terms) != 1:
            raise IrregularError("its update is no sum, product, maximum or minimum")
        dtype = dtype_of(buffer)
        if dtype == "bool" and combiner is Combiner.SUM:
            combiner = Combiner.MAX
        wide = summed_in(dtype)
        start = cast(wide, self.value(running[0] if nest.init is None else nest.init))
        if vars_in(start) & {axis.var for axis in self.reducing}:
            raise IrregularError("its initial value depends on the reduced index")
        starts_empty = nest.init is not None and _is_identity(nest.init, combiner)
        if any(axis.extent == 0 for axis in self.reducing):
            return None, combiner.identity(wide) if starts_empty else start
        total = tirx.Var("total", wide)
        term, scales, origin = cast(wide, self.value(terms[0])), [], None
        if combiner is Combiner.SUM:
            # Narrow integers wrap alike whether they are widened before the product or after.
            parts = [cast(wide, self.value(factor)) for factor in factors(terms[0])]
            tensors = [part for part in parts if vars_in(part)]
            if sum(bool(loads_in(factor)) for factor in factors(terms[0])) > 1 and len(tensors) > 1:
                term = tirx.Mul(functools.reduce(tirx.Mul, tensors[:-1]), tensors[-1])
                scales, origin = [part for part in parts if not vars_in(part)], Origin(nest.name)
        value = functools.reduce(tirx.Mul, scales, total)
        if not starts_empty:
            value = combiner.apply(start, value)
        return Reduction(combiner, self.reducing, term, total, origin), value

    def index(self, expr: Expr) -> Expr:
        if isinstance(expr, tirx.IntImm):
            return index(int(expr))
        if isinstance(expr, tirx.Var):
            if expr in SYMBOLS:
                return expr
            if expr not in self.values:
                raise IrregularError(f"it uses the variable {expr.name}, which no loop defines")
            return self.values[expr]
        if not loads_in(expr):
            if isinstance(expr, INDEX_ARITHMETIC):
                return rebuild(expr, [self.index(part) for part in children(expr)])
            if isinstance(expr, tirx.Cast) and _is_index(expr.value) and _is_index(expr):
                return self.index(expr.value)
        return cast("int64", self.value(expr))

    def value(self, expr: Expr) -> Expr:
        dtype = dtype_of(expr)
        wide = computing_type(dtype)
        if "x" in dtype:
            raise IrregularError("it is vectorised already")
        if isinstance(expr, tirx.FloatImm):
            with np.errstate(over="ignore"):
                return constant(float(np.asarray(expr.value).astype(dtype)), wide)
        if isinstance(expr, tirx.IntImm):
            return expr
        if isinstance(expr, tirx.Var):
            return cast(dtype, self.index(expr))
        if isinstance(expr, TensorLoad):
            return self._load(expr, wide)
        if isinstance(expr, tirx.Let):
            return self.value(substitute(expr.body, {expr.var: expr.value}))
        if call_name(expr) == "likely":
            return self.value(expr.args[0])
        if not _is_known(expr):
            raise IrregularError(f"it uses {call_name(expr) or type(expr).__name__}")
        if isinstance(expr, COMPARISONS) and _is_index(expr.a) and not loads_in(expr):
            return rebuild(expr, [self.index(part) for part in children(expr)])
        result = rebuild(expr, [self.value(part) for part in children(expr)])
        return cast(wide, result) if is_narrow_float(dtype) else result

    def _load(self, read: Expr, wide: str) -> Expr:
        if size_of(read.source) == 0:  # behind a condition that never holds, or summed 0 times
            return constant(0, wide)
        if read.source not in self.holds:
            raise TensorizeError(
                f"{self.source} reads the buffer {read.source.name} before anything writes it. "
                "Give the block a T.init(), or pass the buffer with R.call_tir_inplace."
            )
        return cast(wide, load(self.holds[read.source], map(self.index, read.indices)))


def _is_index(expr: Expr) -> bool:
    return dtype_of(expr) in ("int32", "int64")


def _loop_name(name: str) -> str:
    return name.removeprefix("v_") or name


def _is_identity(init: Expr, combiner: Combiner) -> bool:
    if combiner is Combiner.SUM:
        return is_zero(init)
    if not isinstance(init, tirx.FloatImm) or combiner is Combiner.PRODUCT:
        return False
    # TVM starts a maximum from the lowest finite value, which would hide an infinity.
    extreme = tirx.min_value if combiner is Combiner.MAX else tirx.max_value
    return is_float(dtype_of(init)) and bool(init.value == extreme(dtype_of(init)).value)


def _is_known(expr: Expr) -> bool:
    if call_name(expr) == "reinterpret":  # narrower floats have been widened, and lost their bits
        return {dtype_of(expr), dtype_of(expr.args[0])} <= {"float32", "int32", "uint32"}
    return call_name(expr) in FUNCTIONS if isinstance(expr, Call) else type(expr) in OPERATORS
