"""Attention's masks: square constants as formulas, and the keys that a score rules out."""

from __future__ import annotations

import math

import numpy as np
from tvm import tirx
from tvm.ir import Call

from tensorize.graph.evaluate import evaluate
from tensorize.graph.ir import Causal, Graph
from tensorize.rules.attention.hidden_keys import is_monotonic
from tensorize.rules.attention.softmax import plain_condition
from tensorize.tir.dtypes import literal
from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Buffer,
    Expr,
    Var,
    as_choice,
    children,
    collect,
    constant,
    dtype_of,
    is_float,
    is_index_condition,
    is_zero,
    linear_form,
    load,
    new_buffer,
    rebuild,
    rewrite,
    substitute,
    uncast,
    vars_in,
)

ORDERINGS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE)
# A fill this low is likely to hide its keys. Whether it does is worked out on each run.
HIGHEST_FILL = -1e3


class SquareConstants:
    """With fixed sizes, a mask or a bias that follows from the positions has been folded."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._tables: dict[tuple[Buffer, int, int], Buffer | None] = {}

    def formula(self, read: Expr, query: Axis, key: Axis) -> Expr:
        """The same value from less memory, or else the load itself."""
        used = [vars_in(at) for at in read.indices]
        down, across = ([d for d, x in enumerate(used) if axis.var in x] for axis in (query, key))
        if len(down) != 1 or len(across) != 1 or down == across:
            return read
        table = self._diagonals(read.source, *down, *across)
        if table is None:
            return self._from_recipe(read)
        others = [at for d, at in enumerate(read.indices) if d not in down + across]
        row, column = read.indices[down[0]], read.indices[across[0]]
        last = self.graph.constants[read.source].shape[down[0]] - 1
        values = np.asarray(self.graph.constants[table])
        first = values.reshape(-1, values.shape[-1])[0]
        steps = np.flatnonzero(first[1:] != first[:-1])
        if len(steps) > 2 or not (values == first).all():
            return load(table, [*others, column - row + last])
        value = literal(first[-1], dtype_of(read))
        for step in steps[::-1]:
            is_before = tirx.LE(column, row + (int(step) - last))
            value = tirx.Select(is_before, literal(first[step], dtype_of(read)), value)
        return value

    def _diagonals(self, square: Buffer, down: int, across: int) -> Buffer | None:
        """A table with one value for each diagonal, from the last row's, if that is all it has."""
        name = square, down, across
        if name not in self._tables:
            array = np.moveaxis(np.asarray(self.graph.constants[square]), (down, across), (-2, -1))
            self._tables[name] = None
            if array.size and (array[..., 1:, 1:] == array[..., :-1, :-1]).all():
                values = np.concatenate([array[..., :0:-1, 0], array[..., 0, :]], axis=-1)
                self._tables[name] = table = new_buffer(values.shape, dtype_of(square), square.name)
                self.graph.constants[table] = values
        return self._tables[name]

    def _from_recipe(self, read: Expr) -> Expr:
        recipe, size = self.graph.recipes.get(read.source), self.graph.constants[read.source].size
        if recipe is None or any(4 * x.size > size for x in recipe.constants.values()):
            return read
        if any(not as_choice(x) for x in collect(recipe.stage.value, Call)):
            return read  # a function of every score would cost more than the memory
        self.graph.constants.update(recipe.constants)
        return substitute(recipe.stage.value, recipe.stage.position(list(read.indices)))


def folded(value: Expr) -> Expr:
    """With what is known worked out, and the branches that cannot be taken left out."""
    if isinstance(value, tirx.Let) or not (parts := [folded(x) for x in children(value)]):
        return value
    value = plain_condition(rebuild(value, parts))
    if (choice := as_choice(value)) and isinstance(choice[0], tirx.IntImm):
        return choice[1] if choice[0].value else choice[2]
    if choice and [getattr(x, "value", None) for x in choice[1:]] == [1, 0]:
        return choice[0] if dtype_of(value) == "bool" else value
    if isinstance(value, tirx.Add) and (is_zero(value.a) or is_zero(value.b)):
        return value.a if is_zero(value.b) else value.b
    if isinstance(value, tirx.And | tirx.Or):
        for known, other in ((value.a, value.b), (value.b, value.a)):
            if isinstance(known, tirx.IntImm):
                return other if bool(known.value) == isinstance(value, tirx.And) else known
    are_numbers = all(isinstance(uncast(x), tirx.IntImm | tirx.FloatImm) for x in parts)
    if are_numbers and not vars_in(value):
        return literal(evaluate(value, [], {}), dtype_of(value))
    return value


def tidied(score: Expr, bounds: Bounds) -> Expr:
    def decided(test: Expr) -> Expr:
        is_on_axes = dtype_of(test.a) == "int64" and is_index_condition(test)
        return bounds.simplify_index(test) if is_on_axes else test

    return folded(rewrite(bounds.simplify(score), ORDERINGS, decided))


def _level(value: Expr) -> float:
    """What a score is at most, if whatever is not known is taken for 0."""
    value = uncast(value) if is_float(dtype_of(uncast(value))) else value
    if isinstance(value, tirx.FloatImm) and not math.isnan(value.value):
        return float(value.value)
    choice = as_choice(value)
    if choice or isinstance(value, tirx.Add | tirx.Max | tirx.Min):
        a, b = map(_level, choice[1:] if choice else (value.a, value.b))
        if isinstance(value, tirx.Add):
            return a + b
        return min(a, b) if isinstance(value, tirx.Min) else max(a, b)
    is_arithmetic = isinstance(value, tirx.Sub | tirx.Mul | tirx.Div)
    if is_arithmetic and isinstance(number := uncast(value.b), tirx.FloatImm):
        if isinstance(value, tirx.Sub):
            return _level(value.a) - number.value
        if 0 < number.value < math.inf:
            factor = number.value if isinstance(value, tirx.Mul) else 1 / number.value
            return _level(value.a) * factor
    return 0


def causal_bound(
    score: Expr, product: Var, query: Axis, key: Axis, bounds: Bounds
) -> tuple[Causal, Expr] | None:
    """A diagonal beyond which the score holds a mask's fill, and the score there."""

    def diagonal(test: Expr) -> tuple[Expr, bool] | None:
        """The offset, and what the test gives for `key <= query + offset`."""
        if dtype_of(test.a) != "int64" or not is_index_condition(test):
            return None
        is_less = isinstance(test, tirx.LT | tirx.LE)
        spare = test.b - test.a if is_less else test.a - test.b
        spare -= int(isinstance(test, tirx.LT | tirx.GT))  # the test is now `spare >= 0`
        form = linear_form(bounds.simplify_index(spare), [query, key])
        if form is None or form[0] not in ([1, -1], [-1, 1]) or vars_in(form[1]):
            return None
        holds = form[0] == [1, -1]
        return bounds.simplify_index(form[1] if holds else -1 - form[1]), holds

    def where(offset: Expr, in_sight: bool) -> Expr:
        def decided(test: Expr) -> Expr:
            found = diagonal(test)
            if found is None or not bounds.are_equal(found[0], offset):
                return test
            return constant(found[1] == in_sight, "bool")

        return folded(rewrite(score, ORDERINGS, decided))

    for offset, _ in filter(None, map(diagonal, collect(score, ORDERINGS))):
        hidden = where(offset, in_sight=False)
        if (fill := _level(hidden)) <= HIGHEST_FILL and is_monotonic(hidden, product):
            seen, floor = where(offset, in_sight=True), constant(math.inf, "float32")
            return Causal(offset, seen, floor, fill, product in vars_in(hidden)), hidden
    return None
