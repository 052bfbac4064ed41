"""On a CPU, give a product the loops in which each of its tensors moves in whole cache lines.

A tile's vectors run along n, through B and the result, and its rows along k, through A. Where a
tensor lies otherwise, either the product follows it or it is turned by a stage of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from operator import attrgetter

from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.graph.ir import Graph, Stage
from tensorize.graph.mapping import Mapping as StageMapping
from tensorize.graph.mapping import Roles
from tensorize.intrin.instruction import Shape
from tensorize.sizes import is_fixed
from tensorize.support.integers import round_up
from tensorize.targets.target import Target
from tensorize.tir.expressions import (
    Axis,
    Expr,
    dtype_of,
    extent_of,
    linear_form,
    load,
    loads_in,
    new_buffer,
    rewrite,
    size_of,
    vars_in,
)
from tensorize.tir.indices import fused

# Rough cycles for an element: turned by a stage, gathered or scattered by the tile, turned as B is
# packed, and fetched once more from beyond the cache.
TURNED, GATHERED, PACKED_ACROSS, FETCHED = 1.0, 4.0, 0.3, 0.25
# Smaller tensors stay in the cache, where their order matters little.
LEAST_ELEMENTS, LEAST_GAIN = 1 << 16, 1.1
# `tune` times so many plans, if their estimates are within this factor of the best.
MOST_OFFERED, MOST_DOUBT = 3, 1.5
AS_WRITTEN, BY_CYCLES = "as-written", attrgetter("cycles")
# Rows that are a multiple of this apart share their sets in the caches, unless they have a gap.
ALIASING, GAP = 512, 16
CACHED_ELEMENTS = 1 << 17
USUAL_STEP, MOST_MACS_PER_CYCLE = Shape(1, 8, 1), 512


@dataclass(frozen=True, eq=False)
class _Tensor:
    # Without any for a constant, which is packed in any order.
    strides: Mapping[Axis, int] | None
    size: int

    def ordered(self, axes: Sequence[Axis]) -> tuple[Axis, ...]:
        return tuple(sorted(axes, key=lambda x: -(self.strides or {}).get(x, 0)))

    def run(self, axes: Sequence[Axis]) -> int:
        """How many of the last axes go through neighbours together."""
        count = 0
        while count < len(axes) and (
            self.strides is None
            or self.strides.get(axes[-1 - count]) == extent_of(axes[len(axes) - count :])
        ):
            count += 1
        return count


@dataclass(frozen=True, eq=False)
class _Plan:
    is_swapped: bool
    roles: Roles
    # Of A, B and the result.
    turned: tuple[bool, bool, bool]
    # Of the product, and of turning.
    own_cycles: float
    turning: float

    @property
    def cycles(self) -> float:
        return self.own_cycles + self.turning

    @property
    def name(self) -> str:
        turned = [f"turn-{x}" for x, is_turned in zip("abc", self.turned, strict=True) if is_turned]
        return ",".join([*["swap"] * self.is_swapped, *turned, f"n{len(self.roles.n)}"])


def turn_tensors(graph: Graph, target: Target) -> None:
    """On a flattened graph."""

    def turned(stage: Stage) -> Sequence[Stage]:
        mapping = stage.mapping
        if type(mapping) is not StageMapping or stage.softmax or not is_fixed(stage.points):
            return [stage]
        if not (tensors := _tensors(stage, graph)) or 1 in mapping.roles.shape:
            return [stage]
        if max(x.size for x in tensors if x.strides is not None) < LEAST_ELEMENTS:
            return [stage]
        plain, *others = _plans(mapping, *tensors)
        gaining = sorted((x for x in others if x.own_cycles < plain.own_cycles), key=BY_CYCLES)
        near = [x for x in gaining if x.cycles < MOST_DOUBT * min(plain.cycles, gaining[0].cycles)]
        plans = {x.name: x for x in near[:MOST_OFFERED]}
        options = [*plans]
        options.insert(int(bool(near) and LEAST_GAIN * near[0].cycles < plain.cycles), AS_WRITTEN)
        strides = (",".join(map(str, (x.strides or {}).values())) for x in tensors)
        record = mapping.instruction.name if mapping.instruction else "plain"
        about = " ".join([record, *(f"[{x}]" for x in strides)])
        name = graph.choices.pick("layout", about, stage.all_axes, options, [stage.source])
        return _applied(stage, plans[name]) if name in plans else [stage]

    if not target.device:
        graph.rewrite(turned)


def _tensors(stage: Stage, graph: Graph) -> list[_Tensor]:
    """A, B and the result, if each is one tensor that is reached once, by fixed strides."""
    found = []
    for value in (stage.term.a, stage.term.b, stage.written):
        axes, reads = [x for x in stage.all_axes if x.var in vars_in(value)], loads_in(value)
        if graph.is_constant(value):
            found.append(_Tensor(None, extent_of(axes)))
            continue
        form = len(reads) == 1 and linear_form(reads[0].indices[0], axes)
        apart = rewrite(value, TensorLoad, lambda x: load(x.source, [0]))
        if not form or vars_in(apart) & {x.var for x in axes} or loads_in(reads[0].indices):
            return []
        if extent_of(axes) > size_of(reads[0].source) or min(form[0], default=0) < 1:
            return []
        found.append(_Tensor(dict(zip(axes, form[0], strict=True)), extent_of(axes)))
    return found


def _plans(mapping: StageMapping, a: _Tensor, b: _Tensor, c: _Tensor) -> Iterator[_Plan]:
    """The first is the product as it stands."""
    record = mapping.instruction
    step = record.shape if record else USUAL_STEP
    can_swap = (record is None or record.a == record.b) and b.strides is not None
    for is_swapped in (False, True)[: 1 + can_swap]:
        roles, sides = (
            (mapping.roles.swapped(), (b, a, c)) if is_swapped else (mapping.roles, (a, b, c))
        )
        for turned in product((False, True), repeat=3):
            if any(
                x.strides is None and is_turned for x, is_turned in zip(sides, turned, strict=True)
            ):
                continue
            left, right, out = (
                replace(x, strides=None) if is_turned else x
                for x, is_turned in zip(sides, turned, strict=True)
            )
            n = (right if out.strides is None else out).ordered(roles.n)
            k = (right if left.strides is None else left).ordered(roles.k)
            # The axes of n beyond a common run may count as a batch.
            for count in dict.fromkeys([len(n), *(x.run(n) or len(n) for x in (out, right))]):
                own = Roles(roles.batch + n[:-count], roles.m, n[-count:], k)
                cycles = _cycles(own, step, left, right, out)
                turning = sum(TURNED * x.size for x, y in zip(sides, turned, strict=True) if y)
                yield _Plan(is_swapped, own, (turned[0], turned[1], turned[2]), cycles, turning)


def _cycles(roles: Roles, step: Shape, a: _Tensor, b: _Tensor, c: _Tensor) -> float:
    m, n, k = roles.shape
    issued = roles.batches * round_up(m, step.m) * round_up(n, step.n) * k
    cycles = issued / min(2 * step.m * step.n * step.k, MOST_MACS_PER_CYCLE)
    reads_of_a = roles.batches * m * k
    cycles += reads_of_a * GATHERED * (not a.run(roles.k))
    is_staged = a.run(roles.k) < len(roles.k)
    cycles += reads_of_a * FETCHED * (is_staged + (a.size > CACHED_ELEMENTS))
    if b.run(roles.n) < len(roles.n):
        cycles += b.size * (PACKED_ACROSS if b.run(roles.k) == len(roles.k) else GATHERED)
    return cycles + c.size * GATHERED * (c.run(roles.n) < len(roles.n))


def _applied(stage: Stage, plan: _Plan) -> list[Stage]:
    assert stage.mapping
    roles, stages = plan.roles, []
    sides = [stage.term.a, stage.term.b][:: -1 if plan.is_swapped else 1]
    for at, (rows, line) in enumerate(((roles.m, roles.k), (roles.k, roles.n))):
        if plan.turned[at]:
            (read,) = loads_in(sides[at])
            own = ([x for x in xs if x.var in vars_in(read)] for xs in (roles.batch + rows, line))
            copy = _stored(read, next(own), next(own), stage)
            stages.append(copy.on_new_axes({}))
            sides[at] = rewrite(sides[at], TensorLoad, lambda _: copy.written)  # noqa: B023
    mapping = replace(stage.mapping, roles=roles)
    stage = stage.with_reduction(term=tirx.Mul(*sides)).remapped(mapping)
    if not plan.turned[2]:
        return [*stages, stage]
    sums = _stored(stage.total, roles.batch + roles.m, roles.n, stage)
    result = stage.with_total(sums.written).on_new_axes({})
    return [*stages, replace(sums, reduction=stage.reduction), result]


def _stored(value: Expr, rows: Sequence[Axis], line: Sequence[Axis], stage: Stage) -> Stage:
    pitch = extent_of(line) + GAP * (extent_of(line) % ALIASING == 0)
    tensor = new_buffer([extent_of(rows) * pitch], dtype_of(value), "turned")
    return Stage(tensor, (fused(rows) * pitch + fused(line),), (*rows, *line), value, stage.source)
