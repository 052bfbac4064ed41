"""A directive's loops, read as a product of two matrices."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tvm import tirx

from tensorize.frontend.tvm_ir.marks import DIRECTIVE, ROLE
from tensorize.graph.nests import is_own_element
from tensorize.graph.stages import factors, summed_in
from tensorize.intrin.instruction import Shape
from tensorize.support.errors import TensorizeError
from tensorize.tir.dtypes import exact_type, holds
from tensorize.tir.expressions import (
    Axis,
    Expr,
    Var,
    cast,
    conjuncts,
    constant,
    dtype_of,
    index,
    is_float,
    loads_in,
    substitute,
    unravel,
    vars_in,
)
from tensorize.tir.storage import stored
from tensorize.workarounds.inlined_lets import without_lets_of_bfloat16

TRUE = tirx.const(True, "bool")


@dataclass(frozen=True)
class Settings:
    """Stored in the schedule, which users may save: add only keys that have a default."""

    block: str
    # The whole block's multiply-accumulates, where its extents are constant.
    macs: int | None = None
    instruction: str | None = None
    precision: str = "keep"
    # The operands' types as the user wrote them. A function that sums in 16 bits gets widened.
    types: Sequence[str] = ()


def marked(settings: Settings, loops: Any) -> Any:
    annotations = {DIRECTIVE: json.dumps(asdict(settings))}
    once = tirx.Var("once", "int64")
    return tirx.For(once, index(0), index(1), tirx.ForKind.SERIAL, loops, annotations=annotations)


def plain_loops(
    loops: Sequence[tuple[Any, str]], predicate: Expr, start: tuple[Expr, Any] | None, update: Any
) -> Any:
    """`start` is when the sum begins, and the store that begins it."""
    body = tirx.SeqStmt([tirx.IfThenElse(*start, None), update]) if start else update
    body = tirx.IfThenElse(predicate, body, None)
    for loop, role in reversed(loops):
        kind = tirx.ForKind.SERIAL
        body = tirx.For(loop.loop_var, loop.min, loop.extent, kind, body, annotations={ROLE: role})
    return body


def all_of(conditions: Sequence[Expr]) -> Expr:
    open_ones = [x for x in conditions if not (isinstance(x, tirx.IntImm) and x.value)]
    return functools.reduce(tirx.And, open_ones) if open_ones else TRUE


class Tile:
    """`C[m, n] += scale * A[m, k] * B[k, n]`, where each of m, n and k is any number of loops."""

    def __init__(self, directive: Any) -> None:
        stored = json.loads(str(directive.annotations[DIRECTIVE]))
        self.settings = Settings(
            **{k: v for k, v in stored.items() if k in Settings.__annotations__}
        )
        self.loops: dict[str, list[Any]] = {role: [] for role in "mnk"}
        body = directive.body
        while isinstance(body, tirx.For):
            self.loops[str(body.annotations[ROLE])].append(body)
            body = body.body
        self._conditions = conjuncts(body.condition)
        *start, self._update = getattr(body.then_case, "seq", [body.then_case])
        self._start = start[0] if start else None
        self.total_type = summed_in(dtype_of(self._update.buffer))
        term = self._term()
        self._check_roles()
        self.a, self.b, self._scales = self._factors(term)

    @property
    def shape(self) -> Shape:
        return Shape(*(math.prod(int(x.extent) for x in self.loops[role]) for role in "mnk"))

    @property
    def types(self) -> Sequence[str]:
        return self.settings.types or (exact_type(self.a), exact_type(self.b))

    @property
    def output(self) -> Any:
        return self._update.buffer

    def swap(self) -> None:
        """Let A and B change places."""
        self.a, self.b = self.b, self.a
        self.loops["m"], self.loops["n"] = self.loops["n"], self.loops["m"]

    def runs_along_k(self, operand: Expr) -> bool:
        return "k" in self._roles_in([list(x.indices)[-1:] for x in loads_in(operand)])

    def element(self, operand: Expr, at: Mapping[str, Expr], dtype: str) -> Expr:
        """The bits of A's or B's element as a `dtype`. Beyond the tile they are zero."""
        bits = without_lets_of_bfloat16(stored(cast(self.total_type, operand), dtype))
        return tirx.if_then_else(self._inside(at), self._at(bits, at), constant(0, dtype_of(bits)))

    def added(self, at: Mapping[str, Expr], total: Expr) -> Expr:
        """What C's element becomes with the tile's sum. Use it only `where` there is one."""
        update, wide = self._update, self.total_type
        before = cast(wide, tirx.BufferLoad(update.buffer, update.indices))
        if self._start is not None:
            first = self._at(self._start.condition, {"k": index(0)})
            before = tirx.if_then_else(first, cast(wide, self._start.then_case.value), before)
        total = functools.reduce(tirx.Mul, (cast(wide, x) for x in self._scales), total)
        return self._at(before + total, at)

    def store(self, at: Mapping[str, Expr], value: Expr) -> Any:
        indices = [self._at(position, at) for position in self._update.indices]
        return self.where(
            at, tirx.BufferStore(self.output, cast(dtype_of(self.output), value), indices)
        )

    def where(self, at: Mapping[str, Expr], statement: Any) -> Any:
        """The statement, if C has an element at the place."""
        return tirx.IfThenElse(self._inside(at), statement, None)

    def _at(self, node: Any, at: Mapping[str, Expr]) -> Any:
        values: dict[Var, Expr] = {}
        for role, position in at.items():
            loops = self.loops[role]
            steps = unravel(position, [Axis(x.loop_var, int(x.extent)) for x in loops])
            for x in loops:
                values[x.loop_var] = x.min + cast(dtype_of(x.loop_var), steps[x.loop_var])
        return substitute(node, values)

    def _inside(self, at: Mapping[str, Expr]) -> Expr:
        own = [self._at(x, at) for x in self._conditions if self._roles_in(x) <= set(at)]
        return all_of([*(at[role] < getattr(self.shape, role) for role in at), *own])

    def _roles_in(self, node: Any) -> set[str]:
        used = vars_in(node)
        return {r for r, loops in self.loops.items() if any(x.loop_var in used for x in loops)}

    def _refuse(self, why: str) -> TensorizeError:
        return TensorizeError(f"tensor_core cannot take the block {self.settings.block}: {why}.")

    def _term(self) -> Expr:
        update = self._update
        sides = [update.value.a, update.value.b] if isinstance(update.value, tirx.Add) else []
        terms = [side for side in sides if update.buffer not in vars_in(side)]
        if len(terms) != 1 or not any(is_own_element(side, update) for side in sides):
            raise self._refuse("it is no sum. Give a block that does C[...] += A[...] * B[...]")
        (term,) = terms
        while isinstance(term, tirx.Cast) and is_float(inner := dtype_of(term.value)):
            if not holds(dtype_of(term), inner):
                break
            term = term.value
        return term

    def _factors(self, term: Expr) -> tuple[Expr, Expr, list[Expr]]:
        parts: dict[str, list[Expr]] = {"m": [], "n": [], "k": [], "": []}
        for factor in factors(term):
            roles = self._roles_in(factor)
            if {"m", "n"} <= roles:
                raise self._refuse(
                    f"its factor {factor} moves with both m and n. Give as m the loops that "
                    "index only one operand and as n those that index only the other, and "
                    "convert each operand before they are multiplied"
                )
            parts[next((role for role in "mnk" if role in roles), "")].append(factor)
        for factor in parts["k"]:
            parts["n" if parts["m"] else "m"].append(factor)
        for side in "mn":  # an operand that is one element
            parts[side] = parts[side] or [parts[""].pop() for _ in parts[""][-1:]]
        if not (parts["m"] and parts["n"]):
            raise self._refuse("it sums no product of two operands. Check the block, and m and n")
        a, b = (functools.reduce(tirx.Mul, parts[side]) for side in "mn")
        return a, b, parts[""]

    def _check_roles(self) -> None:
        written = vars_in(list(self._update.indices))
        for role, loops in self.loops.items():
            for loop in loops:
                if (loop.loop_var in written) == (role == "k") and int(loop.extent) > 1:
                    does, fix = ("indexes", "m or n") if role == "k" else ("is summed in", "k")
                    raise self._refuse(
                        f"the loop {loop.loop_var.name} is given as {role}, and {does} "
                        f"{self.output.name}. Give it as {fix}"
                    )
        if any(len(self._roles_in(x)) > 1 for x in self._conditions):
            raise self._refuse(
                "its predicate ties two of m, n and k together. Split each of them by itself"
            )
