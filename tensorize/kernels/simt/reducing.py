"""Reduce the terms of a run of points, with several threads to share them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tvm import tirx

from tensorize.graph.ir import Reduction
from tensorize.kernels.simt.patches import Patch
from tensorize.kernels.simt.program import Program
from tensorize.kernels.simt.runs import Point, item_bytes
from tensorize.rules.long_sums import SHORT_CHAIN, may_drift
from tensorize.sizes import largest
from tensorize.support.integers import ceil_div
from tensorize.tir.dtypes import f32
from tensorize.tir.expressions import Buffer, Expr, cast, constant, dtype_of, index, load


class Sharers(NamedTuple):
    """The threads of one sum: how many, and the distance between them."""

    threads: int
    apart: int

    def number(self, thread: Expr) -> Expr:
        return thread // self.apart % self.threads


def reduced(
    program: Program,
    reduction: Reduction,
    patch: Patch,
    point: Point,
    exists: Sequence[Expr],
    is_needed: Sequence[Expr],
    sharers: Sharers,
) -> Buffer:
    """The totals, which the first sharer holds. The patch is of points by terms.

    Every thread of the block takes part, whether or not the conditions give it any terms.
    """
    points, terms = patch.runs
    dtype, combine = dtype_of(reduction.total), reduction.combiner.apply
    totals, lost, part = (program.array(x, points.width, dtype) for x in ("totals", "lost", "part"))
    runs = terms.axis.extent // terms.width
    is_long = may_drift(reduction, largest(terms.axis.extent) // sharers.threads, SHORT_CHAIN)
    with program.unrolled("point", points.width) as at:
        program.assign(load(totals, [at]), reduction.combiner.identity(dtype))
        if is_long:
            program.assign(load(lost, [at]), constant(0, dtype))
    with (
        program.when(*exists),
        program.when(*is_needed),
        program.loop(ceil_div(runs, sharers.threads), name="run") as turn,
    ):
        number = turn * sharers.threads + sharers.number(program.thread)
        with program.when(number < runs):
            first = {**point, terms.axis.var: program.simplified(number * terms.width)}
            term_at = patch.read(program, reduction.term, first)
            with program.unrolled("point", points.width) as at:
                total, own = load(totals, [at]), load(part, [at])
                program.assign(own, term_at(at, index(0)))
                if terms.width > 1:
                    with program.unrolled("term", terms.width - 1) as step:
                        program.assign(own, combine(own, term_at(at, step + 1)))
                if is_long:
                    _add_compensated(program, total, load(lost, [at]), own)
                else:
                    program.assign(total, combine(total, own))
    _gather(program, reduction, totals, points.width, sharers)
    return totals


def _add_compensated(program: Program, total: Expr, lost: Expr, term: Expr) -> None:
    """Kahan's sum: what rounding took from one addition joins the next."""
    earlier = load(program.array("earlier", 1, "float32"), [0])
    program.assign(term, term + lost)
    program.assign(earlier, total)
    program.assign(total, earlier + term)
    is_finite = tirx.abs(total) < f32(math.inf)
    program.assign(lost, tirx.Select(is_finite, term - (total - earlier), f32(0)))


def _gather(
    program: Program, reduction: Reduction, totals: Buffer, width: int, sharers: Sharers
) -> None:
    lanes, (count, apart) = program.device.lanes, sharers
    dtype, combine = dtype_of(totals), reduction.combiner.apply
    if distances := [
        1 << x for x in range(lanes.bit_length() - 1) if apart <= 1 << x < apart * count
    ]:
        with program.unrolled("point", width) as at:
            total = load(totals, [at])
            wide = cast("int32", total) if item_bytes(total) < 4 else total
            for distance in distances:
                other = cast(dtype, program.dialect.exchange(wide, distance))
                program.assign(total, combine(total, other))
    span = max(apart, lanes)
    if count * apart <= span:
        return
    groups, group, own = program.threads // span, program.thread // span, program.thread % span
    shares = program.array("shares", width * groups * apart, dtype, "shared")

    def share(at: Expr, number: Expr) -> Expr:
        return load(shares, [program.simplified((at * groups + number) * apart + own)])

    with program.when(own < apart), program.unrolled("point", width) as at:
        program.assign(share(at, group), load(totals, [at]))
    program.barrier()
    with (
        program.when(sharers.number(program.thread) < 1),
        program.nest(other=count * apart // span - 1, point=width) as (other, at),
    ):
        total = load(totals, [at])
        program.assign(total, combine(total, share(at, group + other + 1)))
