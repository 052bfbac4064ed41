"""Compute only the part of a tensor that is read.

A classifier reads one token of its last layer, and a decoder often the last. That layer's other
rows, and whatever only they need, are then dead.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

import tvm_ffi
from tvm import tirx

from tensorize.graph.ir import Graph, Node, Stage
from tensorize.graph.reads import reads_of, redirected
from tensorize.sizes import Extent, is_fixed, symbols_in
from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Buffer,
    Expr,
    dtype_of,
    index,
    load,
    new_buffer,
    shape_of,
    sizes_in,
    vars_in,
)

# A smaller saving is not worth an extent that tiles may divide less well.
LARGEST_SHARE_KEPT = 0.75


class Part(NamedTuple):
    first: Expr
    length: int


def crop(graph: Graph) -> None:
    """Last to first, so that a stage that shrinks lets those before it shrink too."""
    nodes, results, readers = list(graph.nodes), graph.results, graph.reader_positions()
    given = symbols_in(n for x in graph.inputs.values() for n in shape_of(x))
    for at in reversed(range(len(nodes))):
        stage = nodes[at]
        if not isinstance(stage, Stage) or stage.output in results:
            continue
        parts = _parts_read(stage, [nodes[x] for x in readers[stage.output]])
        # Any other size may get its value only later.
        known = given | symbols_in(shape_of(stage.output))
        if parts := {d: x for d, x in parts.items() if known.issuperset(sizes_in(x.first))}:
            nodes[at] = smaller = cropped(stage, parts)
            element = functools.partial(element_of, smaller.output, parts)
            for reader in readers[stage.output]:
                nodes[reader] = redirected(nodes[reader], stage.output, element)
    graph.nodes = nodes


def _parts_read(stage: Stage, readers: list[Node]) -> dict[int, Part]:
    """By dimension, for those of which little is read."""
    stages = [x for x in readers if isinstance(x, Stage)]
    if len(stages) < len(readers) or (stage.origin and stage.origin.macs is not None):
        return {}
    if not all(isinstance(at, tirx.Var | tirx.IntImm) for at in stage.indices):
        return {}
    reads = [(read, reader) for reader in stages for read in reads_of(reader, stage.output)]
    parts = {
        d: _part([(read.indices[d], reader) for read, reader in reads], extent)
        for d, extent in enumerate(shape_of(stage.output))
        if reads and isinstance(stage.indices[d], tirx.Var)
    }
    return {d: part for d, part in parts.items() if part}


def _part(uses: list[tuple[Expr, Stage]], extent: Extent) -> Part | None:
    first = uses[0][0]
    if not vars_in(first) and all(tvm_ffi.structural_equal(first, at) for at, _ in uses):
        return Part(first, 1) if Bounds().is_within(first, extent) else None
    if not is_fixed(extent):
        return None
    low, high = extent, 0
    for at, reader in uses:
        if any(x.var.same_as(at) and x.extent == extent for x in reader.all_axes):
            return None  # the usual case, which needs no analysis
        reach = Bounds(reader.all_axes).analyzer.const_int_bound(at)
        low, high = min(low, reach.min_value), max(high, reach.max_value)
    # A read that leaves the tensor is guarded, and later passes hold its guard against the shape.
    is_little = 0 <= low <= high < extent and high - low + 1 <= LARGEST_SHARE_KEPT * extent
    return Part(index(low), high - low + 1) if is_little else None


def cropped(stage: Stage, parts: dict[int, Part]) -> Stage:
    indices, new, values = list(stage.indices), {}, {}
    for d, part in parts.items():
        (old,) = vars_in(indices[d])
        new[old] = Axis.new(old.name, part.length)
        indices[d] = new[old].var if part.length > 1 else index(0)
        values[old] = part.first + indices[d]
    shape = [parts[d].length if d in parts else n for d, n in enumerate(shape_of(stage.output))]
    axes = (new.get(axis.var, axis) for axis in stage.axes)
    return replace(
        stage.substituted(values),
        output=new_buffer(shape, dtype_of(stage.output), stage.output.name),
        indices=tuple(indices),
        axes=tuple(axis for axis in axes if axis.extent != 1),
    ).simplified()


def element_of(smaller: Buffer, parts: dict[int, Part], indices: list[Expr]) -> Expr:
    for d, part in parts.items():
        indices[d] = indices[d] - part.first if part.length > 1 else index(0)
    return load(smaller, indices)
