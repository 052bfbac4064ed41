"""A binary heap of positions, in a routine. It serves sorting, and choosing the best few."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm import tirx

from tensorize.frontend.script import Array, Script
from tensorize.sizes import Extent
from tensorize.tir.expressions import Expr, dtype_of, index, is_float

# Whether the first of two positions comes before the second. It may write statements.
Order = Callable[[Any, Any], Any]


def exceeds(a: Any, b: Any) -> Any:
    """A NaN is above every number."""
    if not is_float(dtype_of(a)):
        return a > b
    return tirx.any(a > b, tirx.all(tirx.isnan(a), tirx.Not(tirx.isnan(b))))


def by_value(value: Callable[[Any], Expr], is_descending: bool) -> Order:
    """Of equal values, the earlier position comes first."""

    def precedes(first: Any, second: Any) -> Any:
        a, b = (value(x) for x in (first, second)[:: 1 if is_descending else -1])
        return tirx.any(exceeds(a, b), tirx.all(first < second, tirx.Not(exceeds(b, a))))

    return precedes


class Heap:
    """Its root is the position that comes last."""

    def __init__(
        self, script: Script, array: Array, place: Callable[[Any], Any], precedes: Order
    ) -> None:
        """`place` says where in the array each of its slots lies."""
        self.script, self.array, self.place, self.precedes = script, array, place, precedes

    def __getitem__(self, slot: Any) -> Any:
        return self.array[self.place(index(slot))]

    def __setitem__(self, slot: Any, position: Any) -> None:
        self.array[self.place(index(slot))] = position

    def sink(self, position: Any, slot: Any, size: Extent) -> None:
        """Put it in the place of what that slot holds, or as far below as it belongs."""
        script, size = self.script, index(size)
        item, at, child = map(script.variable, (position, slot, 2 * index(slot) + 1))
        with script.while_(child.value < size):
            right = tirx.min(child.value + 1, size - 1)
            with script.when(self.precedes(self[child.value], self[right])):
                child.value = right
            with script.when(self.precedes(item.value, self[child.value])):
                self[at.value] = self[child.value]
                at.value = child.value
                child.value = 2 * child.value + 1
            with script.otherwise():
                child.value = size
        self[at.value] = item.value

    def arrange(self, size: Extent) -> None:
        with self.script.loop(half := index(size) // 2) as step:
            self.sink(self[half - 1 - step], half - 1 - step, size)

    def pop(self, size: Extent) -> None:
        """Move the root to the last slot, which is then no part of the heap."""
        last = self.script.variable(self[index(size) - 1])
        self[index(size) - 1] = self[0]
        with self.script.when(index(size) > 1):
            self.sink(last.value, 0, index(size) - 1)

    def hold_first(self, count: Extent, among: Extent) -> None:
        """Leave, in order, so many of the positions below `among`."""
        script = self.script
        with script.loop(count) as slot:
            self[slot] = slot
        self.arrange(count)
        if count != among:
            with script.when(index(count) > 0), script.loop(among - count) as step:
                with script.when(self.precedes(step + count, self[0])):
                    self.sink(step + count, 0, count)
        with script.loop(count) as step:
            self.pop(count - step)
