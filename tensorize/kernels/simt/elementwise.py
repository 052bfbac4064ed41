"""One stage without a reduction. If it transposes, each thread turns a patch in its registers."""

from collections.abc import Sequence

from tensorize.graph.ir import Stage
from tensorize.kernels.simt.device import VECTOR_BYTES, Device
from tensorize.kernels.simt.patches import Patch, widest_for
from tensorize.kernels.simt.program import Program, power_of_two_over
from tensorize.kernels.simt.runs import Run, item_bytes
from tensorize.kernels.strides import neighbours, stride_in
from tensorize.sizes import typical
from tensorize.support.integers import ceil_div
from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Expr,
    extent_of,
    index,
    loads_in,
    size_of,
    substitute,
    unravel,
)

MOST_WARPS = 8
# The fewest neighbours that are worth turning, and the most that a thread turns.
SHORTEST_LINE, LONGEST_RUN = 8, 8


def elementwise(stage: Stage, axes: Sequence[Axis], device: Device) -> Program:
    groups = _groups(stage, axes)
    rest, down, along = flat = [Axis.new("point", extent_of(group)) for group in groups]
    bounds = Bounds(flat)
    point = {
        x: at
        for one, group in zip(flat, groups, strict=True)
        for x, at in unravel(one.var, group).items()
    }
    element, value = (bounds.simplify(substitute(x, point)) for x in (stage.written, stage.value))

    most = widest_for(along, element, value)
    most = min(VECTOR_BYTES // item_bytes(element), LONGEST_RUN) if groups[1] else most
    written = Run.widest(flat, along, most, lambda run: run.is_vector(element.indices[0]))
    most = min(widest_for(down, value), LONGEST_RUN)
    read = Run.widest(flat, down, most, lambda run: bool(run.vector_reads(value)))
    patch = Patch(flat, written, read, may_cover=not groups[1])

    # A warp's lanes lie along both axes, so that its accesses to either side cover whole sectors.
    counts = [x.axis.extent // x.width for x in patch.runs]
    sizes = (
        written.width * item_bytes(element),
        read.width * VECTOR_BYTES // widest_for(down, value),
    )
    across = _lanes_along(device.lanes, counts, sizes) if groups[1] else device.lanes
    lanes = across, device.lanes // across
    tiles = [Axis.new("tile", ceil_div(count, n)) for count, n in zip(counts, lanes, strict=True)]
    warps = rest.extent * extent_of(tiles)
    each = min(MOST_WARPS, max(1, power_of_two_over(typical(warps) // device.processors + 1) // 2))
    each = each if typical(warps) > MOST_WARPS else MOST_WARPS
    program = Program(device, ceil_div(warps, each), each * device.lanes)
    warp, lane = (
        program.block * each + program.thread // device.lanes,
        program.thread % device.lanes,
    )
    if groups[1]:
        tile = unravel(warp, [rest, *tiles[::-1]])
        numbers = [
            tile[tiles[0].var] * across + lane % across,
            tile[tiles[1].var] * lanes[1] + lane // across,
        ]
        starts = [tile[rest.var], numbers[1] * read.width, numbers[0] * written.width]
    else:
        starts = [
            index(0),
            index(0),
            (program.block * program.threads + program.thread) * written.width,
        ]
    first = program.point(flat, *starts)
    with program.when(*(first[x.var] < x.extent for x in flat)):
        value_at = patch.read(program, value, first)
        with program.unrolled("line", read.width) as line:
            here = {**first, down.var: first[down.var] + line}
            written.write(program, element, here, lambda step: value_at(step, line))
    return program


def _groups(stage: Stage, axes: Sequence[Axis]) -> list[Sequence[Axis]]:
    """The outer axes, those along which a large tensor is read, and those along which it writes."""
    points = typical(extent_of(axes))
    for read in loads_in(stage.value):
        if 2 * typical(size_of(read.source)) < points:
            continue
        strides = [stride_in(read.indices[0], axis) for axis in axes]
        if 1 not in strides[:-1] or strides[-1] <= 1:
            continue
        end = strides.index(1) + 1
        down = neighbours(axes[:end], read.indices[0])
        groups = [axes[: end - len(down)], down, axes[end:]]
        if min(typical(extent_of(x)) for x in groups[1:]) >= SHORTEST_LINE:
            return groups
    return [(), (), axes]


def _lanes_along(lanes: int, counts: Sequence[Expr], sizes: Sequence[int]) -> int:
    """Of the written axis, so that the shorter of a warp's two kinds of line is longest."""

    def shorter(along: int) -> int:
        sides = zip((along, lanes // along), counts, sizes, strict=True)
        return min(min(n, typical(count)) * size for n, count, size in sides)

    return max((lanes >> bit for bit in range(lanes.bit_length())), key=shorter)
