"""Store a float32 tensor in 16 bits where all its readers would round it to that type anyway."""

import functools
from collections import defaultdict
from dataclasses import replace

from tvm.ir import TensorLoad

from tensorize.graph.ir import Graph, Node, Stage
from tensorize.graph.reads import redirected
from tensorize.tir.dtypes import unpadded
from tensorize.tir.expressions import (
    Buffer,
    Expr,
    cast,
    dtype_of,
    load,
    loads_in,
    new_buffer,
    shape_of,
)

NARROW_TYPES = ({"float16"}, {"bfloat16"})


def narrow(graph: Graph) -> None:
    _copy_for_tiles(graph)
    wanted = _wanted(graph)
    made = {stage.output for stage in graph.stages} - graph.results
    narrowed = {
        buffer: new_buffer(shape_of(buffer), str(*types), buffer.name)
        for buffer, types in wanted.items()
        if buffer in made and dtype_of(buffer) == "float32" and types in NARROW_TYPES
    }

    def widened(read: Expr) -> Expr:
        if read.source not in narrowed:
            return read
        return cast("float32", load(narrowed[read.source], read.indices))

    def changed(stage: Stage) -> Stage:
        stage = stage.map_reads(widened)
        if (output := narrowed.get(stage.output)) is None:
            return stage
        return replace(stage, output=output, value=cast(dtype_of(output), stage.value))

    if narrowed:
        graph.rewrite(changed)


def _wanted(graph: Graph) -> dict[Buffer, set[str | None]]:
    wanted: dict[Buffer, set[str | None]] = defaultdict(set)
    for node in graph.nodes:
        for buffer, dtype in _uses(node):
            wanted[buffer].add(dtype)
    return wanted


def _copy_for_tiles(graph: Graph) -> None:
    """A layer norm's result feeds a residual too. Its kernel writes both forms, row by row."""
    wanted, results = _wanted(graph), graph.results
    statistics = {x.output for x in graph.stages if x.reduction and not x.mapping}
    nodes: list[Node] = []
    copies: dict[Buffer, Buffer] = {}
    for node in graph.nodes:
        uses = set(_uses(node))
        for buffer in copies.keys() & {b for b, dtype in uses if dtype and (b, None) not in uses}:
            node = redirected(node, buffer, functools.partial(load, copies[buffer]))
        nodes.append(node)
        if not isinstance(node, Stage) or node.reduction or dtype_of(node.output) != "float32":
            continue
        types = wanted[node.output] | ({None} if node.output in results else set())
        if None in types and types - {None} in NARROW_TYPES and statistics.intersection(node.reads):
            nodes.append(copy := Stage.copy(node.output, node.output.name, node.source))
            copies[node.output] = copy.output
    if copies:
        graph.nodes = nodes
        graph.remove_unused()


def _uses(node: Node) -> list[tuple[Buffer, str | None]]:
    """Each tensor that is read, and the type that it is at once rounded to, if any."""
    if isinstance(node, Stage) and node.reduction and node.reduction.takes_rounded_values:
        return [(read.source, None) for read in loads_in(node.value)]
    if not isinstance(node, Stage) or not (node.mapping and node.mapping.instruction):
        return [(buffer, None) for buffer in node.reads]
    others = [node.value, *([node.softmax.score] if node.softmax else [])]
    uses: list[tuple[Buffer, str | None]] = [(x.source, None) for x in loads_in(others)]
    for product in node.products:
        record = product.mapping and product.mapping.instruction
        types = record.types[:2] if record else (None, None)
        for operand, dtype in zip((product.term.a, product.term.b), types, strict=True):
            reads = loads_in(operand)
            is_plain = len(reads) == 1 and isinstance(unpadded(operand)[0], TensorLoad)
            uses += [(read.source, dtype if is_plain else None) for read in reads]
    return uses
