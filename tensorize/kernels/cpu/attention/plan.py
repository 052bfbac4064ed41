"""Whether a CPU fuses an attention, and how it is cut into tasks, panels and blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tensorize.intrin.instruction import GridEmitter, Instruction
from tensorize.intrin.operands import InVector
from tensorize.intrin.x86.emitters import Fma
from tensorize.kernels.attention import Attention, Instructions
from tensorize.kernels.cpu.attention.few import FewQueries, are_few, few_queries
from tensorize.kernels.cpu.attention.product import STEPS_AT_ONCE, Product
from tensorize.kernels.cpu.attention.scores import Scores, reads_by_query
from tensorize.kernels.cpu.machine import Machine
from tensorize.sizes import Extent, is_fixed, largest, typical
from tensorize.support.integers import ceil_div, round_up

# A block's scores for one panel of queries stay in the L1 cache, beside that panel of Q.
BLOCK_KEYS = 64
# A task stages each block of K and V once, for all its queries.
FEWEST_TASK_QUERIES, MOST_TASK_QUERIES = 128, 512
TASKS_PER_CORE = 4
LARGEST_HEAD = 512
# Less is not worth waking the other threads for.
LEAST_THREADED_MACS = 1 << 18


def preferred(
    attention: Attention, machine: Machine, records: Sequence[Instruction]
) -> Instructions:
    """The matcher's instructions, except where FMA serves the fused kernel better."""
    first, second = attention.instructions
    fmas = [x for x in records if isinstance(x.emit, Fma) and x.shape.n == machine.lanes]
    others = [x for x in (first, second) if x and not isinstance(x.emit, Fma)]
    is_few = largest(attention.query.extent) <= few_queries(machine.lanes)
    # The matcher gives a narrow product a narrower FMA, but here the lanes hold queries.
    is_uneven = not others and first and second and first is not second
    if fmas and (is_uneven or (is_few and others)):
        return first and fmas[0], second and fmas[0]
    return first, second


def plan_for(attention: Attention, machine: Machine) -> Plan | FewQueries | None:
    records = [record for record in attention.instructions if record]
    widths = {x.shape.n for x in records if isinstance(x.b, InVector)} or {machine.lanes}
    sizes = attention.depth.extent, attention.value.extent
    if len(widths) > 1 or not is_fixed(*sizes) or max(sizes) > LARGEST_HEAD:
        return None
    (lanes,), (first, second) = widths, attention.instructions
    if not all(map(_serves, records)):
        return None
    fmas = [record.emit for record in records if isinstance(record.emit, Fma)]
    if len(fmas) == len(records) and are_few(attention.query.extent, lanes):
        return FewQueries(attention, machine, lanes, next(iter(fmas), None))
    if largest(attention.query.extent) <= few_queries(lanes):
        return None
    if not (first and second) or (first is not second and not fmas):
        return None  # a kernel is built with the features of one instruction
    if reads_by_query(Scores.of(attention, may_scale_q=False).anywhere, attention):
        return None  # it could not be staged, and lanes beyond the last query would read it
    scores, values = (Product(x, lanes, machine.vector_registers) for x in (first, second))
    return Plan(attention, machine, scores, values)


def _serves(record: Instruction) -> bool:
    is_tiled = isinstance(record.b, InVector) or isinstance(record.emit, GridEmitter)
    types = {record.a.staged_dtype, record.b.staged_dtype}
    return is_tiled and types in ({"float32"}, {"bfloat16"})


@dataclass(frozen=True, eq=False)
class Plan:
    attention: Attention
    machine: Machine
    scores: Product
    values: Product

    @property
    def lanes(self) -> int:
        return self.scores.lanes

    @cached_property
    def vectors(self) -> int:
        """Of queries, in a panel."""
        most = ceil_div(largest(self.attention.query.extent), self.lanes)
        return min(self.scores.vectors, self.values.vectors, most)

    @property
    def panel(self) -> int:
        return self.vectors * self.lanes

    @property
    def panels(self) -> Extent:
        return ceil_div(self.attention.query.extent, self.panel)

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """In vectors: that of a panel, and that of the pieces in which a short one is taken."""
        count = ceil_div(self.attention.query.extent, self.lanes)
        rest = count % self.vectors if is_fixed(count) else 1
        return tuple(dict.fromkeys([self.vectors, rest or self.vectors]))

    @cached_property
    def task_panels(self) -> int:
        fewest, most = (n // self.panel for n in (FEWEST_TASK_QUERIES, MOST_TASK_QUERIES))
        if not is_fixed(self.panels):
            return most // 2
        batches = max(typical(self.attention.batches), 1)
        parts = ceil_div(TASKS_PER_CORE * self.machine.cores, batches)
        share = min(max(ceil_div(self.panels, parts), fewest), most)
        return ceil_div(self.panels, ceil_div(self.panels, share))

    @property
    def groups(self) -> Extent:
        """The tasks of one head."""
        return ceil_div(self.panels, self.task_panels)

    @cached_property
    def depth(self) -> int:
        """As the first product sums it."""
        return round_up(self.attention.depth.extent, self.scores.record.shape.k)

    @cached_property
    def width(self) -> int:
        """The rows of V's transpose, in whole tiles and squares."""
        step = math.lcm(self.lanes, *map(self.values.rows, self.widths))
        return round_up(self.attention.value.extent, step)

    @cached_property
    def key_step(self) -> int:
        """The second product takes a multiple of so many keys."""
        return BLOCK_KEYS if self.values.grid else self.values.record.shape.k * STEPS_AT_ONCE

    @cached_property
    def staged_step(self) -> int:
        """K and V are staged for a multiple of so many keys."""
        square = self.lanes * self.values.word
        return math.lcm(square, self.key_step, *map(self.scores.rows, self.widths))
