"""Write a result where the caller takes it, even if later stages read it too.

A decoder's key-value cache would otherwise be copied twice for each token.
"""

import functools
from dataclasses import replace

import tvm_ffi
from tvm.ir import TensorLoad

from tensorize.frontend.actions import Extend
from tensorize.graph.ir import Control, Graph, Node, Opaque, Stage
from tensorize.graph.reads import redirected
from tensorize.tir.expressions import Buffer, dtype_of, index, load, shape_of, size_of


def drop_final_copies(graph: Graph) -> None:
    """In a flattened graph, where equal addresses mean equal layouts."""
    results = graph.results
    free = {x.output for x in graph.stages}
    free.update(b for x in graph.nodes if isinstance(x, Control) and x.bodies for b in x.writes)
    free.update(b for x in graph.nodes if isinstance(x, Opaque) and x.scan for b in x.writes)
    free -= results
    free.difference_update(b for x in graph.nodes if isinstance(x, Opaque) for b in x.reads)
    places: dict[Buffer, Buffer] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        if isinstance(node, Stage) and node.output in results and (of := _copied(node)) in free:
            free.remove(of)
            places[of] = node.output
        else:
            nodes.append(node)
    for at, node in enumerate(nodes):
        if isinstance(node, Control):
            node = node.with_buffers(lambda x: places.get(x, x))
        elif isinstance(node, Opaque):
            arguments, writes = (
                [places.get(x, x) for x in y] for y in (node.arguments, node.writes)
            )
            node = replace(node, arguments=tuple(arguments), writes=writes)
        elif isinstance(node, Stage) and node.output in places:
            node = replace(node, output=places[node.output])
        for tensor in places.keys() & node.reads:
            node = redirected(node, tensor, functools.partial(load, places[tensor]))
        nodes[at] = node
    graph.nodes = nodes


def extend_in_place(graph: Graph) -> None:
    """In a flattened graph. An `Extend` then has no argument, and only names the memory."""
    readers, made = graph.readers(), {x.output: x for x in graph.stages}
    changes: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if not (isinstance(node, Control) and isinstance(node.action, Extend)):
            continue
        (rows,), (whole,) = node.reads, node.writes
        is_own = rows in made and readers[rows] == [node] and rows not in graph.results
        stage = made[rows] if is_own else Stage.copy(rows, rows.name, node.source)
        place = index(size_of(whole) - size_of(rows)) + stage.indices[0]
        moved = replace(stage, output=whole, indices=(place,)).simplified()
        changes |= {stage: [], node: [replace(node, arguments={}), moved]}
    graph.nodes = [new for node in graph.nodes for new in changes.get(node, [node])]


def _copied(stage: Stage) -> Buffer | None:
    read = stage.value
    if stage.reduction or not isinstance(read, TensorLoad):
        return None
    is_alike = all(of(read.source) == of(stage.output) for of in (shape_of, dtype_of))
    is_in_order = tvm_ffi.structural_equal(read.indices[0], stage.indices[0])
    return read.source if is_alike and is_in_order else None
