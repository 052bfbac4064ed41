"""How the first product's sums become the second one's operand, read off the lane layouts.

The queries may be the instructions' m, or their n, which computes both products transposed. A
lane must keep its queries from one product to the next. It need not keep its place among the
keys, since K's lines may lie in shared memory in any order: they are put so that each sum comes
out where the second product wants it. With MFMA, where two instructions make a step along k:

    bit of the   lane              register
    sums         q1 q2 q4 q8  4 8   1  2  16     the lines of K
    operand      q1 q2 q4 q8  8 16  1  2  4      the keys that they must hold

A shuffle is left only where the operand is held twice, and the sums are not.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tensorize.intrin.instruction import Instruction, Shape
from tensorize.intrin.lanes import InLanes
from tensorize.intrin.operands import Step, doubling
from tensorize.tir.expressions import Expr


class Sides(NamedTuple):
    # The operand that Q and the shares are, and the axis of their queries.
    own: str
    query: str
    # The operand that K and V are, and its rows: the keys, and then the result's columns.
    streamed: str
    other: str

    def shape(self, queries: int, others: int, k: int = 1) -> Shape:
        return Shape(**{self.query: queries, self.other: others}, k=k)

    def place(self, query: int | Expr, other: Expr, register: int | Expr) -> list[int | Expr]:
        """In a grid of sums."""
        return [query, other, register] if self.query == "m" else [other, query, register]


ORIENTATIONS = Sides("a", "m", "b", "n"), Sides("b", "n", "a", "m")


@dataclass(frozen=True, eq=False)
class Handover:
    """For a warp that takes so many queries and keys at once. Both are powers of two.

    Its layouts span all of the warp's fragments, numbered through as they lie in their arrays.
    Their axes are `q` for the queries and `k` for the keys.
    """

    first: Instruction
    second: Instruction
    sides: Sides
    queries: int
    keys: int

    @staticmethod
    def smallest(first: Instruction, second: Instruction) -> Handover | None:
        """The way round that takes the fewest shuffles; None if the layouts allow neither."""
        operands = [x for record in (first, second) for x in (record.a, record.b, record.c)]
        if not all(isinstance(x, InLanes) for x in operands) or first.c != second.c:
            return None
        ways = []
        for sides in ORIENTATIONS:
            queries, keys = (getattr(first.shape, x) for x in (sides.query, sides.other))
            ways.append(Handover(first, second, sides, queries, max(keys, second.shape.k)))
        possible = (way for way in ways if way._keeps_queries)
        return min(possible, key=lambda x: len(x.row_lanes) + len(x.shuffles), default=None)

    @property
    def span(self) -> int:
        """The keys that are handed over at once: whole fragments of both products."""
        return max(getattr(self.first.shape, self.sides.other), self.second.shape.k)

    def _named(self, steps: Iterable[Step], keys: str) -> list[Step]:
        return [({self.sides.query: "q", keys: "k"}.get(axis, axis), n) for axis, n in steps]

    @cached_property
    def _sums(self) -> InLanes:
        """Its `k` counts the lines of K's tile."""
        sums, shape = self.first.c, self.first.shape
        assert isinstance(sums, InLanes)
        whole = self.sides.shape(self.queries, self.keys)
        grid = doubling("n", shape.n, whole.n) + doubling("m", shape.m, whole.m)
        parts = sums.lane_steps, sums.register_steps + grid
        return InLanes.of_steps(*(self._named(steps, self.sides.other) for steps in parts))

    @cached_property
    def shares(self) -> InLanes:
        """The second product's operand, for one span."""
        operand, shape = self.second.operands[self.sides.own], self.second.shape
        assert isinstance(operand, InLanes)
        grid = doubling("k", shape.k, self.span)
        grid += doubling("q", getattr(shape, self.sides.query), self.queries)
        parts = operand.lane_steps, operand.register_steps + grid
        return InLanes.of_steps(*(self._named(steps, "k") for steps in parts))

    @property
    def _lanes(self) -> list[tuple[Step, Step]]:
        return list(zip(self._sums.lane_steps, self.shares.lane_steps, strict=True))

    @property
    def _keeps_queries(self) -> bool:
        return all(
            held == wanted if held[0] == "q" else held[0] == "k" and wanted[0] != "q"
            for held, wanted in self._lanes
        )

    @cached_property
    def _key_of(self) -> dict[int, int]:
        """For each step through the lines, the step through the keys."""
        fixed = {line: key for (axis, line), (_, key) in self._lanes if axis == "k" and key}
        shuffled = [line for (axis, line), (_, key) in self._lanes if axis == "k" and not key]
        own = sorted(line for axis, line in self._sums.register_steps if axis == "k")
        # A fragment's own registers come first, so that a lane has runs of neighbouring keys.
        inside = sum(line < getattr(self.first.shape, self.sides.other) for line in own)
        free = [key for _, key in doubling("k", 1, self.keys) if key not in fixed.values()]
        return fixed | dict(zip([*own[:inside], *shuffled, *own[inside:]], free, strict=True))

    @cached_property
    def scores(self) -> InLanes:
        parts = self._sums.lane_steps, self._sums.register_steps
        return InLanes.of_steps(
            *([(x, self._key_of[n] if x == "k" else n) for x, n in y] for y in parts)
        )

    @cached_property
    def lines(self) -> InLanes | None:
        """Given a key as its lane, `k` is the line that holds it. None if that is its own."""
        if all(line == key for line, key in self._key_of.items()):
            return None
        by_key = sorted((key, line) for line, key in self._key_of.items())
        return InLanes.of_steps([("k", line) for _, line in by_key], [])

    def along(self, axis: str) -> InLanes:
        """A lane's queries, or its keys, numbered in rising order."""
        steps = sorted(step for step in self.scores.register_steps if step[0] == axis)
        return InLanes.of_steps(self.scores.lane_steps, steps)

    @property
    def row_lanes(self) -> list[int]:
        """The bits in which the lanes that share a query differ."""
        return [1 << bit for bit, (axis, _) in enumerate(self._sums.lane_steps) if axis == "k"]

    @property
    def shuffles(self) -> list[tuple[int, int]]:
        """Each bit of the lane that tells keys apart, and the bit of the register that must."""
        registers = self.shares.register_steps
        return [
            (1 << bit, 1 << registers.index(("k", self._key_of[held[1]])))
            for bit, (held, wanted) in enumerate(self._lanes)
            if not wanted[1]
        ]
