"""Choose the instruction for a block-scaled product, or say what keeps it off."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from tvm import tirx

from tensorize.graph.ir import Graph, Stage
from tensorize.graph.mapping import Decision, Mapping, Roles, Status
from tensorize.intrin.instruction import SCALES, Form, Instruction
from tensorize.intrin.lanes import InShared
from tensorize.rules.chip import Chip
from tensorize.rules.contraction import classify, operands
from tensorize.rules.matcher import allowed_records, with_remark
from tensorize.rules.scaled.factors import Blocks, Reader
from tensorize.rules.scaled.packing import Packed
from tensorize.sizes import is_fixed
from tensorize.tir.expressions import Axis, dtype_of, extent_of, index, unravel, vars_in


def choose_scales(graph: Graph, chip: Chip) -> None:
    if not (records := allowed_records(chip, graph.policy, Form.SCALED)):
        return
    reader = Reader(graph)

    def chosen(stage: Stage) -> Sequence[Stage]:
        is_whole = stage.is_product and stage.mapping and not stage.softmax
        if not is_whole or dtype_of(stage.total) != "float32" or not stage.points:
            return [stage]
        roles = classify(stage)
        if 1 in roles.shape or not is_fixed(roles.shape.k):
            return [stage]
        a, b = (reader.blocks(x, stage) for x in operands(stage))
        if not (scaled := [x for x in (a, b) if x and x.scales is not None]):
            return [stage]
        # Blocks run along the axes that no scale depends on.
        outer = vars_in([x.scales for x in scaled])
        roles = replace(roles, k=tuple(sorted(roles.k, key=lambda x: x.var not in outer)))
        if not (a and b):
            why = "One operand is not of 4-bit or 8-bit floats. Quantise it by blocks too."
            return [_remarked(stage, why)]
        record = _record(records, (a, b), stage, roles)
        # The matcher may have swapped the sides, and a record's two types may differ.
        if isinstance(record, str) and not isinstance(
            other := _record(records, (b, a), stage, roles.swapped()), str
        ):
            a, b, roles, record = b, a, roles.swapped(), other
        if isinstance(record, str):
            return [_remarked(stage, record)]
        return _rewritten(stage, roles, (a, b), record, graph)

    graph.rewrite(chosen)
    graph.remove_unused()


def _remarked(stage: Stage, why: str) -> Stage:
    return with_remark(stage, "scales", f"It is not on a block-scaled instruction. {why}")


def _record(
    records: list[Instruction], sides: Sequence[Blocks], stage: Stage, roles: Roles
) -> Instruction | str:
    formats = list(dict.fromkeys(map(_format, records)))
    remedy = f"Quantise both operands alike, to {' or '.join(formats)}."
    records = [x for x in records if all(map(lambda y, z: y.codes.fits(z), sides, x.types))]
    if not records:
        return f"Its codes are {' and '.join(str(x.codes.dtype) for x in sides)}. {remedy}"
    scaled = [x for x in sides if x.scales is not None]
    records = [
        x
        for x in records
        if all(y.coded and y.coded.fits(x.further[SCALES[0]].dtype) for y in scaled)
    ]
    if not records:
        return f"Its scales are not values of a type that goes with its codes. {remedy}"
    records = [
        x for x in records if all(y.has_blocks_of(_block(x), stage, roles.k) for y in scaled)
    ]
    if not records:
        found = " and ".join(dict.fromkeys(str(x.block(roles.k) or "uneven") for x in scaled))
        return f"Along the summed axis, its blocks have {found} elements. {remedy}"
    if isinstance(records[0].a, InShared) and not is_fixed(stage.points):
        return "Its sizes vary, and a tensor map is made for one size. Fix them by --shape."

    def rank(record: Instruction) -> tuple[int, int]:
        widened = sum(x.codes.dtype != y for x, y in zip(sides, record.types, strict=False))
        return -record.shape.k, widened

    return min(records, key=rank)


def _block(record: Instruction) -> int:
    return record.steps_of(SCALES[0])["k"]


def _format(record: Instruction) -> str:
    codes = record.a.dtype.partition("_")[0]
    return f"{codes} in blocks of {_block(record)} with {record.further[SCALES[0]].dtype} scales"


def _rewritten(
    stage: Stage, roles: Roles, sides: Sequence[Blocks], record: Instruction, graph: Graph
) -> list[Stage]:
    """Each class of axes becomes one, in the order in which the operands are packed."""
    packed = [
        Packed(blocks, record, name, (roles.batch, rows, roles.k), graph, stage.source)
        for blocks, name, rows in zip(sides, "ab", (roles.m, roles.n), strict=True)
    ]
    kept = roles.batch, roles.m, roles.n
    batch, m, n = (Axis.new(name, extent_of(x)) for name, x in zip("bmn", kept, strict=True))
    k, each = Axis.new("k", packed[0].depth), batch.var if roles.batch else index(0)
    stage = stage.with_total(reduce(tirx.Mul, [*sides[0].rest, *sides[1].rest], stage.total))
    points = unravel(each, roles.batch) | unravel(m.var, roles.m) | unravel(n.var, roles.n)
    batches = (batch,) * bool(roles.batch)
    stage = replace(stage.substituted(points), axes=(*batches, m, n))
    term = tirx.Mul(packed[0].element(each, m.var, k.var), packed[1].element(each, n.var, k.var))
    is_forced = graph.policy.instruction == record.name
    mapping = Mapping(Roles(batches, (m,), (n,), (k,)), record, is_forced=is_forced)
    decision = Decision(roles, mapping, Status.MATCHED)
    stage = stage.with_reduction(axes=(k,), term=term, decision=decision, reads_codes=False)
    return [*packed[0].stages, *packed[1].stages, stage.simplified()]
