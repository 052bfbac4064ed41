"""Fetch what the next copies will read and write, while the products keep the core busy.

A head's rows lie a whole projection apart, which the processor's own prefetchers do not follow.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from tensorize.kernels.cpu.attention.plan import BLOCK_KEYS, Plan
from tensorize.kernels.cpu.vectors import CpuWriter
from tensorize.support.integers import ceil_div
from tensorize.tir.expressions import (
    Expr,
    Var,
    index,
    load,
    unravel,
)


@dataclass(frozen=True, eq=False)
class Place:
    """A task's head, and the first of its queries."""

    head: dict[Var, Expr]
    first_query: Expr

    @staticmethod
    def of(plan: Plan, writer: CpuWriter, task: Expr) -> Place:
        def named(value: Expr) -> Expr:
            """So that its divisions are done once."""
            value = writer.bounds.simplify_index(value)
            if isinstance(value, tirx.Var | tirx.IntImm):
                return value
            writer.emit(tirx.Bind(name := tirx.Var("at", "int64"), value))
            return name

        head = unravel(task // plan.groups, plan.attention.batch)
        # Under a causal mask the last queries take longest, so they go first.
        group = named(plan.groups - 1 - task % plan.groups)
        return Place(
            {x: named(at) for x, at in head.items()}, group * plan.task_panels * plan.panel
        )


@dataclass(frozen=True, eq=False)
class Share:
    """A part of some work, which fetches as large a part, so that the fetches are spread out."""

    first: Expr
    count: int
    whole: int

    def rows(self, writer: CpuWriter, every: int) -> Iterator[Expr]:
        with writer.loop(ceil_div(every * self.count, self.whole), name="row") as row:
            yield self.first * every // self.whole + row


@dataclass(frozen=True, eq=False)
class Ahead:
    plan: Plan
    writer: CpuWriter
    own: Place
    following: Place

    def keys(self, first: Expr, is_last: Expr, share: Share) -> None:
        """Those after the block that starts at `first`. After the last come the next task's."""
        attention, ours, theirs = self.plan.attention, self.own.head, self.following.head
        head = {x: tirx.Select(is_last, theirs[x], at) for x, at in ours.items()}
        start = tirx.Select(is_last, index(0), first + BLOCK_KEYS)
        for row in share.rows(self.writer, BLOCK_KEYS):
            point = head | {attention.key.var: start + row}
            self.writer.prefetch_row(attention.k, attention.depth, point)
            self.writer.prefetch_row(attention.v, attention.value, point)

    def queries(self, first: Expr, width: int, share: Share) -> None:
        """This task's results and the next one's Q, counting from each task's first query."""
        attention = self.plan.attention
        written = load(attention.output, [attention.address])
        for row in share.rows(self.writer, width):
            for value, axis, place in (
                (written, attention.value, self.own),
                (attention.q, attention.depth, self.following),
            ):
                query = place.first_query + first + row
                self.writer.prefetch_row(value, axis, place.head | {attention.query.var: query})
