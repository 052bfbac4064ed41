"""Fuse chains of elementwise stages, and then each chain into the reduction that feeds it."""

from dataclasses import replace

import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.graph.ir import Graph, Node, Stage
from tensorize.graph.reads import inline, reads_of
from tensorize.sizes import typical
from tensorize.sizes.tir import to_extent
from tensorize.tir.expressions import (
    Bounds,
    Buffer,
    Expr,
    Var,
    children,
    dtype_of,
    index,
    loads_in,
    node_count,
    ravel,
    rewrite,
    shape_of,
    size_of,
    substitute,
    unravel,
)
from tensorize.tir.indices import fused

# An inlined value is repeated for each use, so a chain could otherwise double at every step.
MOST_NODES = 600
# The passes over an expression are recursive.
MOST_DEPTH = 64


def inline_elementwise(graph: Graph) -> None:
    """Last to first, so that the branches of a diamond have joined when its head is reached."""
    nodes: dict[int, Node] = dict(enumerate(graph.nodes))
    readers = graph.reader_positions()
    results, tiles = graph.results, _last_tiles(graph)
    for at, producer in reversed(list(nodes.items())):
        if not isinstance(producer, Stage) or producer.reduction or producer.output in results:
            continue
        if len(readers[producer.output]) != 1:
            continue
        (reader_at,) = readers[producer.output]
        reader = nodes[reader_at]
        if not isinstance(reader, Stage) or not _computes_once(producer, reader):
            continue
        if not producer.reads and not isinstance(producer.value, tirx.IntImm | tirx.FloatImm):
            continue  # what is computed from positions alone would pass for an index, and not wrap
        is_codes = dtype_of(producer.output) in ("int8", "uint8") and producer.output in tiles
        if is_codes and any(tiles.get(x, 0) > tiles[producer.output] for x in reader.reads):
            continue  # a later product takes the reader, and this one would store its wide sums
        merged = inline(reader, {producer.output: producer})
        if any(map(_is_too_large, merged.expressions)):
            continue
        source = producer.source if reader.output in results else reader.source
        nodes[reader_at] = replace(merged.simplified(), source=source)
        del nodes[at]
        for buffer in producer.reads:
            readers[buffer] = readers[buffer] - {at} | {reader_at}
    graph.nodes = list(nodes.values())
    graph.remove_unused()


def _is_too_large(value: Expr) -> bool:
    count = node_count(value)
    return count > MOST_NODES or (count > MOST_DEPTH and _depth(value) > MOST_DEPTH)


def _depth(value: Expr) -> int:
    return 1 + max(map(_depth, children(value)), default=0)


def _last_tiles(graph: Graph) -> dict[Buffer, int]:
    """For each tensor, the position of the last tiled product that it follows elementwise."""
    tiles: dict[Buffer, int] = {}
    for at, node in enumerate(graph.stages):
        if node.mapping:
            tiles[node.output] = at
        elif not node.reduction and (earlier := [tiles[x] for x in node.reads if x in tiles]):
            tiles[node.output] = max(earlier)
    return tiles


def _at_one_place(reads: list[Expr]) -> bool:
    return all(tvm_ffi.structural_equal(read, reads[0]) for read in reads)


def _computes_once(producer: Stage, reader: Stage) -> bool:
    if reader.reduction and (reader.mapping or reader.reduction.only_if is not None):
        return False
    if not all(isinstance(at, tirx.Var | tirx.IntImm) for at in producer.indices):
        return False  # an axis was split, so a reader's indices do not give the axes' values
    is_broadcast = typical(reader.points) > typical(producer.points)
    return not is_broadcast and _at_one_place(reads_of(reader, producer.output))


def fuse_epilogues(graph: Graph) -> None:
    nodes: dict[int, Node] = dict(enumerate(graph.nodes))
    readers = graph.reader_positions()
    # Of two reductions that meet in one stage, the later takes it.
    for at, producer in reversed(list(nodes.items())):
        if not isinstance(producer, Stage) or not producer.reduction:
            continue
        if len(readers[producer.output]) != 1:
            continue
        (reader_at,) = readers[producer.output]
        reader = nodes.get(reader_at)  # a reduction may have moved on to its own epilogue
        if not isinstance(reader, Stage) or reader.reduction:
            continue
        if joined := _with_epilogue(producer, reader):
            nodes[reader_at] = joined
            del nodes[at]
    graph.nodes = list(nodes.values())


def _with_epilogue(producer: Stage, epilogue: Stage) -> Stage | None:
    reads = reads_of(epilogue, producer.output)
    if epilogue.points != size_of(producer.output) or not _at_one_place(reads):
        return None
    point = _reading_point(producer, epilogue, list(reads[0].indices))
    if point is None:
        return None

    def result(read: Expr) -> Expr:
        return producer.value if read.source.same_as(producer.output) else read

    moved = epilogue.substituted(point)
    value = rewrite(moved.value, TensorLoad, result)
    if _is_too_large(value):
        return None
    return replace(producer, output=moved.output, indices=moved.indices, value=value).simplified()


def _reading_point(producer: Stage, reader: Stage, read: list[Expr]) -> dict[Var, Expr] | None:
    """The one point of the reader that reads the element that the producer makes."""
    if loads_in(read):
        return None
    # Through a reshape or a transposition, its axes in some order count through the elements.
    shape = shape_of(producer.output)
    bounds = Bounds(reader.axes)
    flat = bounds.simplify_index(ravel(read, shape))
    origin = dict.fromkeys((axis.var for axis in reader.axes), index(0))

    def stride(var: Var) -> int:
        step = bounds.simplify_index(substitute(flat, origin | {var: index(1)}))
        return typical(to_extent(step) or 0)

    order = sorted(reader.axes, key=lambda axis: -stride(axis.var))
    if not bounds.are_equal(flat, fused(order)):
        return None
    return unravel(ravel(producer.indices, shape), order)
