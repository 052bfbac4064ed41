"""Cut a flattened graph into kernels, and join stages that can go row by row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensorize.graph.ir import Control, Graph, Opaque, Stage
from tensorize.graph.mapping import Mapping, Roles
from tensorize.kernels.attention import Attention
from tensorize.kernels.joining import joined_by_rows
from tensorize.kernels.kernel import Kernel
from tensorize.kernels.quantised import read_as_codes
from tensorize.kernels.sliding import Sliding
from tensorize.kernels.strides import by_stride, stride_in
from tensorize.rules.contraction import operands
from tensorize.sizes import typical
from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Buffer,
    Expr,
    dtype_of,
    extent_of,
    load,
    loads_in,
    new_buffer,
    size_of,
    vars_in,
)
from tensorize.tir.indices import fused

# A row's work, in elements: enough to fill vectors, and little enough to stay in the cache.
SHORTEST_ROW, LONGEST_ROW = 8, 1 << 14
MOST_STAGES = 16


def group(graph: Graph) -> list[Kernel | Opaque | Control]:
    """Without what is in the bodies."""
    return list(joined_by_rows(_Grouper(graph).kernels()))


def buffers_of(kernel: Kernel | Opaque) -> tuple[Buffer, ...]:
    return kernel.arguments if isinstance(kernel, Opaque) else kernel.parameters


def tiled_kernel(stage: Stage, graph: Graph) -> Kernel:
    """For a stage that has a mapping, which is always a kernel of its own."""
    stage = _in_written_order(stage)
    kernel = kernel_of([stage], graph)
    if stage.softmax:
        return replace(kernel, attention=Attention.of(stage, kernel.parameters))
    return replace(kernel, mapping=_in_memory_order(stage))


def kernel_of(
    stages: Sequence[Stage],
    graph: Graph,
    rows: tuple[Axis, ...] = (),
    temporaries: tuple[Buffer, ...] = (),
) -> Kernel:
    used = dict.fromkeys(b for stage in stages for b in (*stage.reads, stage.output))
    parameters = tuple(b for b in used if b not in set(temporaries))
    constants = frozenset(b for b in parameters if b in graph.constants)
    quantised = read_as_codes(stages, rows, graph.constants)
    return Kernel(
        tuple(stages),
        parameters,
        constants,
        rows=rows,
        temporaries=temporaries,
        quantised=quantised,
    )


def _in_written_order(stage: Stage) -> Stage:
    return replace(stage, axes=by_stride(stage.axes, stage.indices[0]))


class _Grouper:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.results = graph, graph.results
        self.readers = {
            b: [node.output if isinstance(node, Stage) else None for node in x]
            for b, x in graph.readers().items()
        }

    def kernels(self) -> Iterator[Kernel | Opaque | Control]:
        run: list[Stage] = []
        depth = 0
        for node in self.graph.nodes:
            if isinstance(node, Stage) and not node.mapping:
                node = _in_written_order(node)
                if joined := _depth_with(run, depth, node):
                    run, depth = [*run, node], joined
                    continue
            if run:
                yield self._rows_kernel(run, depth)
            run, depth = [], 0
            if isinstance(node, Control):
                yield node
            elif isinstance(node, Opaque):
                for updated, initial in node.initial.items():
                    copy = Stage.copy(initial, updated.name, node.source)
                    if size_of(updated):
                        yield kernel_of([replace(copy, output=updated)], self.graph)
                yield node
            elif node.mapping:
                yield tiled_kernel(node, self.graph)
            else:
                run = [node]
        if run:
            yield self._rows_kernel(run, depth)

    def _rows_kernel(self, run: list[Stage], depth: int) -> Kernel:
        if len(run) == 1:
            return kernel_of(run, self.graph)
        # New axes, since stages that were made from one may share theirs.
        rows = tuple(Axis.new(axis.name, axis.extent) for axis in run[0].axes[:depth])
        made = {stage.output for stage in run}
        local = {
            b: new_buffer([size_of(b) // extent_of(rows)], dtype_of(b), b.name)
            for b in (stage.output for stage in run)
            if b not in self.results and made.issuperset(self.readers[b])
        }

        def access(read: Expr) -> Expr:
            if read.source not in local:
                return read
            return load(local[read.source], [read.indices[0] - _row_start(read.source, rows)])

        stages = []
        for stage in run:
            same = {own.var: row.var for own, row in zip(stage.axes, rows, strict=False)}
            stage = replace(stage.substituted(same), axes=rows + stage.axes[depth:])
            stage = stage.map_accesses(access).simplified()
            stages.append(replace(stage, axes=stage.axes[depth:]))
        return kernel_of(stages, self.graph, rows, tuple(local.values()))


def _in_memory_order(stage: Stage) -> Mapping:
    """Order each class so that its last axis is the one that moves least in memory."""
    assert stage.mapping
    roles, written = stage.mapping.roles, stage.indices[0]
    # A constant is packed in any order, so the other operand decides the order of k.
    reads = loads_in(operands(stage))
    k = by_stride(roles.k, reads[0].indices[0]) if reads and stage.mapping.has_free_k else roles.k
    batch, m, n = (by_stride(axes, written) for axes in (roles.batch, roles.m, roles.n))
    return replace(stage.mapping, roles=Roles(batch, m, n, k))


def _row_start(buffer: Buffer, rows: Sequence[Axis]) -> Expr:
    return fused(rows) * (size_of(buffer) // extent_of(rows))


def _depth_with(run: list[Stage], depth: int, stage: Stage) -> int:
    """How many leading axes the run can share once the stage joins it; 0 if it cannot."""
    made = {member.output for member in run}
    if not made.intersection(stage.reads) or len(run) >= MOST_STAGES:
        return 0
    if (sliding := Sliding.find(run[0])) and sliding.overlaps:
        return 0  # its neighbouring pixels share their loads, which is worth more
    stages = [*run, stage]
    for count in range(min(depth or len(run[0].axes), len(stage.axes)), 0, -1):
        extents = {tuple(axis.extent for axis in member.axes[:count]) for member in stages}
        if len(extents) > 1:
            continue
        work = max(typical(member.points // extent_of(stage.axes[:count])) for member in stages)
        if SHORTEST_ROW <= work <= LONGEST_ROW and all(
            _stays_in_row(member, count, made) for member in stages
        ):
            return count
    return 0


def _stays_in_row(stage: Stage, depth: int, made: set[Buffer]) -> bool:
    rows, bounds = stage.axes[:depth], Bounds(stage.all_axes)
    row_vars = {axis.var for axis in rows}
    inner = {axis.var for axis in stage.all_axes} - row_vars
    for access in [stage.written, *loads_in(stage.expressions)]:
        (position,) = access.indices
        if vars_in(position) & inner and stride_in(position, rows[-1]) == 1:
            return False  # its vectors run across the rows
        if access.source in made or access.source.same_as(stage.output):
            offset = bounds.simplify_index(position - _row_start(access.source, rows))
            length = size_of(access.source) // extent_of(rows)
            if vars_in(offset) & row_vars or not bounds.is_within(offset, length):
                return False
    return True
