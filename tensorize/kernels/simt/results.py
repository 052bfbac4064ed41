"""Store a warp's sums in runs of 16 bytes, though the instruction gives each lane fewer neighbours.

Lanes trade sums until each holds a whole run. One trade exchanges a bit of the lane's number with a
bit of the register's, and costs a shuffle for every two sums. For `mma` and 16-bit results:

    bit of the   lane             register
    sums         n2 n4  m1 m2 m4  n1 m8 n8 n16
    runs         n8 n16 m1 m2 m4  n1 m8 n2 n4
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from tensorize.intrin.instruction import Shape
from tensorize.intrin.lanes import InLanes
from tensorize.intrin.operands import doubling
from tensorize.kernels.simt.device import VECTOR_BYTES
from tensorize.kernels.simt.program import Program
from tensorize.kernels.simt.runs import Point, Run, item_bytes
from tensorize.kernels.strides import stride_in
from tensorize.tir.expressions import (
    Axis,
    Buffer,
    Expr,
    dtype_of,
    index,
    load,
    loads_in,
    shape_of,
    vars_in,
)

# The sum at each step of a run.
Totals = Callable[[Expr], Expr]
# A register of the fragment that lies so many along m and along n.
Sums = Callable[[Expr, Expr, Expr], Expr]


@dataclass(frozen=True, eq=False)
class Destination:
    """Where sums go. Its axes are the batch, m and n."""

    axes: tuple[Axis, Axis, Axis]
    element: Expr
    value: Expr
    # The axis of its runs, "m" or "n".
    along: str

    @staticmethod
    def of(axes: tuple[Axis, Axis, Axis], element: Expr, value: Expr) -> Destination:
        m, n = (stride_in(element.indices[0], x) for x in axes[1:])
        return Destination(axes, element, value, "m" if 0 < m < n or not n else "n")

    def run(self, most: int) -> Run:
        axis, most = self.axes["bmn".index(self.along)], min(most, self.widest)
        return Run.widest(self.axes, axis, most, lambda x: x.is_vector(self.element.indices[0]))

    @property
    def widest(self) -> int:
        """A longer run of a wider tensor would take several loads, each of half sectors."""
        both = {axis.var for axis in self.axes[1:]}
        whole = [x for x in loads_in(self.value) if both <= vars_in(x)]
        return VECTOR_BYTES // max(map(item_bytes, [self.element, *whole]))

    def nearest(self, program: Program, run: Run, first: Sequence[Expr]) -> Point:
        """The point of the run there, or of one that exists."""
        ends = (x.extent - (run.width if x is run.axis else 1) for x in self.axes)
        return program.point(
            self.axes, *(tirx.Min(x, index(n)) for x, n in zip(first, ends, strict=True))
        )

    def store(
        self,
        program: Program,
        run: Run,
        first: Sequence[Expr],
        finish: Callable[[Expr, Expr], Expr],
    ) -> None:
        """The run from that batch, m and n. `finish` puts a step's sum into its value."""
        point = program.point(self.axes, *first)
        with program.when(*(point[x.var] < x.extent for x in self.axes[1:])):
            value_at = run.read(program, self.value, point)
            run.write(program, self.element, point, lambda step: finish(step, value_at(step)))


class Trades:
    """For a grid of fragments, which it takes a few at a time. `run` is what a lane then holds."""

    def __init__(
        self,
        layout: InLanes,
        shape: Shape,
        repeat: Shape,
        to: Destination,
        most: int,
        keeps_lines: bool = False,
    ) -> None:
        self.shape, self.repeat, self.along = shape, repeat, to.along
        self._own = layout.registers
        wanted = doubling(self.along, 1, to.run(most).width)
        side, in_lanes = getattr(shape, self.along), sum(x in layout.lane_steps for x in wanted)
        needed = max(1, (1 << len(wanted) + in_lanes) // side)
        self.together = math.gcd(getattr(repeat, self.along), needed)
        lanes = layout.lane_steps
        registers = layout.register_steps + doubling(self.along, side, side * self.together)
        # Further neighbours go to the lanes first, so that a store covers whole sectors.
        spare = sorted(set(registers) - set(wanted), key=lambda x: (x[0] != self.along, x[1]))
        spare = [x for x in spare if x[0] == self.along or not keeps_lines]
        self.bits: list[tuple[int, int]] = []
        width = 1
        for step in wanted:
            if step in lanes and spare:
                lane, register = lanes.index(step), registers.index(spare.pop(0))
                lanes[lane], registers[register] = registers[register], step
                self.bits.append((1 << lane, 1 << register))
            if step not in registers:
                break
            width *= 2
        self.run, self._traded = to.run(width), InLanes.of_steps(lanes, registers)
        self._firsts = InLanes.of_steps(
            lanes, [x for x in registers if x not in wanted[: _log(width)]]
        )

    def runs(self, program: Program, sums: Sums, dtype: str) -> Iterator[tuple[Expr, Expr, Totals]]:
        """Each of a lane's runs: its m and n in the grid, and its sums."""
        held = program.array("traded", self._traded.registers, dtype)
        lane, step = program.thread % self._traded.lanes, dict.fromkeys("mn", 1)
        step[self.along] = self.together
        with program.nest(i=self.repeat.m // step["m"], j=self.repeat.n // step["n"]) as (i, j):
            i, j = i * step["m"], j * step["n"]
            with program.nest(fragment=self.together, register=self._own) as (number, register):
                place = (i + number, j) if self.along == "m" else (i, j + number)
                program.store(held, [number * self._own + register], sums(*place, register))
            for bits in self.bits:
                _trade(program, held, *bits)
            with program.unrolled("run", self._firsts.registers) as run:
                own = {x: self._firsts.position(x, 0, run) for x in "mn"}

                def total(at: Expr) -> Expr:
                    register = self._traded.register_of(own | {self.along: own[self.along] + at})
                    return load(held, [program.simplified(register)])

                m, n = (index(self._firsts.position(x, lane, run)) for x in "mn")
                yield i * self.shape.m + m, j * self.shape.n + n, total


def _trade(program: Program, held: Buffer, lane_bit: int, register_bit: int) -> None:
    is_upper = program.thread // lane_bit % 2 > 0
    passed = load(program.array("passed", 1, dtype_of(held)), [0])
    with program.unrolled("pair", shape_of(held)[0] // 2) as pair:
        first = program.simplified(pair // register_bit * 2 * register_bit + pair % register_bit)
        low, high = load(held, [first]), load(held, [first + register_bit])
        program.assign(passed, tirx.Select(is_upper, low, high))
        program.assign(passed, program.dialect.exchange(passed, lane_bit))
        program.assign(low, tirx.Select(is_upper, passed, low))
        program.assign(high, tirx.Select(is_upper, high, passed))


def _log(count: int) -> int:
    return count.bit_length() - 1
