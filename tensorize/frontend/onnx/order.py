"""Put a graph's nodes in an order in which they can run."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import onnx

from tensorize.frontend.onnx.names import node_name
from tensorize.support.errors import TensorizeError

_FIX = "The model is malformed; export it again."


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """The node's inputs, and the values that its subgraphs take from around them."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            own = {value.name for value in (*graph.input, *graph.initializer)}
            own.update(tensor.values.name for tensor in graph.sparse_initializer)
            own.update(name for inner in graph.node for name in inner.output)
            used = [name for inner in graph.node for name in reads(inner)]
            used += [output.name for output in graph.output]
            yield from (name for name in used if name not in own)


def needed_in_order(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], given: Container[str]
) -> list[onnx.NodeProto]:
    """The nodes that `outputs` depend on, in the file's order where that is a valid one."""
    producers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers or name in given:
                raise TensorizeError(
                    f"'{name}' is defined twice, the second time by {node_name(node)}. {_FIX}"
                )
            producers[name] = number

    def producers_of(names: Iterable[str], reader: str) -> list[int]:
        names = [name for name in names if name not in given]
        for name in names:
            if name not in producers:
                raise TensorizeError(f"{reader} '{name}', which nothing defines. {_FIX}")
        return [producers[name] for name in names]

    before: dict[int, list[int]] = {}
    pending = producers_of(outputs, "The model returns")
    while pending:
        if (number := pending.pop()) not in before:
            node = nodes[number]
            before[number] = producers_of(reads(node), f"Node {node_name(node)} reads")
            pending += before[number]
    return list(_sorted(before, nodes))


def _sorted(before: dict[int, list[int]], nodes: Sequence[onnx.NodeProto]) -> Iterator[Any]:
    sorter = graphlib.TopologicalSorter(before)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        listed = ", ".join(node_name(nodes[number]) for number in sorted(set(error.args[1]))[:8])
        raise TensorizeError(f"The graph has a cycle, through {listed}. {_FIX}") from None
    ready: list[int] = []
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number)
        sorter.done(earliest := heapq.heappop(ready))
        yield nodes[earliest]
