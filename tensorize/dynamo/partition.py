"""Cut a graph into the segments that we compile, and what PyTorch runs between them."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from tensorize.frontend.torch.operators import VIEWS, tensors_of, why_not
from tensorize.frontend.torch.symbols import expression_of
from tensorize.frontend.torch.translate import is_size


@dataclass
class Segment:
    device: torch.device
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Node] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)

    @property
    def key(self) -> tuple[tuple[Node, ...], ...]:
        return tuple(self.nodes), tuple(self.outputs)


class Call(NamedTuple):
    """A compiled segment."""

    function: Callable[..., Sequence[torch.Tensor]]
    arguments: Sequence[Node]


def mutates(node: Node) -> bool:
    return bool((schema := getattr(node.target, "_schema", None)) and schema.is_mutable)


class Partition:
    """Each node has a turn, as early as it can: PyTorch's are even, and ours are odd.

    Views and sizes have none, and are made again wherever they are needed. So our results are
    always new tensors, and PyTorch's views of them are laid out as it expects.
    """

    def __init__(self, module: GraphModule, refused: Collection[str]) -> None:
        self._module, self._refused = module, refused
        if any(map(mutates, module.graph.nodes)):  # they could not be reordered
            self._refused = {x.name for x in module.graph.nodes}
        sizes = (x for x in module.graph.find_nodes(op="placeholder") if is_size(x))
        # The arguments that give the sizes, by their symbols.
        self.symbols = {
            symbol: x
            for x in sizes
            if (symbol := expression_of(x.meta["val"])).is_Symbol and symbol.is_integer
        }
        self._turns, self._floating, self._homes = (
            dict[Node, int](),
            set[Node](),
            dict[Node, Segment](),
        )
        segments: dict[tuple[int, torch.device], Segment] = {}
        last = 0
        for node in module.graph.nodes:
            devices, is_ours = {x.device for x in tensors_of(node)}, self._is_ours(node)
            read = [x for x in node.all_input_nodes if not (is_ours and is_size(x))]
            self._turns[node] = turn = max(map(self._turns.__getitem__, read), default=0)
            if self._floats(node, is_ours):
                self._floating.add(node)
            elif is_ours:
                self._turns[node], (device,) = turn | 1, devices
                self._homes[node] = segments.setdefault((turn | 1, device), Segment(device))
            elif node.op not in ("placeholder", "get_attr"):  # these keep their order
                self._turns[node] = last = max(last, turn + turn % 2)
        self.segments = [segments[x] for x in sorted(segments, key=lambda x: x[0])]
        self._connect()

    def _is_ours(self, node: Node) -> bool:
        if node.op != "call_function" or is_size(node) or node.name in self._refused:
            return False
        if node.target is operator.getitem:
            return node.args[0] in self._homes or node.args[0] in self._floating
        tensors = list(tensors_of(node))
        sizes = [x.meta["val"] for x in node.all_input_nodes if is_size(x)]
        sizes += [n for x in tensors if not x.is_nested for n in x.shape if not isinstance(n, int)]
        are_known = all(expression_of(n).free_symbols <= self.symbols.keys() for n in sizes)
        devices = {x.device for x in tensors}
        is_reached = len(devices) == 1 and all(
            x.type in ("cpu", "cuda") and not x.index for x in devices
        )
        return are_known and is_reached and why_not(node) is None

    def _floats(self, node: Node, is_ours: bool) -> bool:
        if node.target is operator.getitem:
            return node.args[0] in self._floating
        if is_size(node) and node.op == "call_function":
            return expression_of(node.meta["val"]).free_symbols <= self.symbols.keys()
        return is_ours and node.target in VIEWS

    def _behind(self, node: Node, seen: set[Node], has_sizes: bool) -> Iterator[Node]:
        """What it reads, and what the floating ones among those read."""
        for read in node.all_input_nodes:
            if read not in seen and (has_sizes or not is_size(read)):
                seen.add(read)
                yield read
                if read in self._floating:
                    yield from self._behind(read, seen, has_sizes)

    def _connect(self) -> None:
        seen: dict[int, set[Node]] = defaultdict(set)
        leaving = set()
        for node in (x for x in self._turns if x not in self._floating):
            home = self._homes.get(node)
            reads = self._behind(node, seen[id(home)], has_sizes=home is None)
            leaving |= {x for x in reads if self._homes.get(x, home) is not home}
        for segment in self.segments:
            for node in self._turns:
                is_own, is_read = self._homes.get(node) is segment, node in seen[id(segment)]
                if is_own or is_read:
                    is_inside = is_own or node in self._floating
                    (segment.nodes if is_inside else segment.inputs).append(node)
            segment.outputs = [x for x in segment.nodes if x in leaving]

    def joined(self, calls: Sequence[Call]) -> Callable[..., Any]:
        """The whole graph, with a call in place of each segment."""
        graph, made = Graph(), dict[Node, Node]()
        waiting = {id(x): call for x, call in zip(self.segments, calls, strict=True)}

        def value(node: Node) -> Node:
            if node not in made:
                made[node] = graph.node_copy(node, value)
            return made[node]

        def turn(node: Node) -> float:
            return {"placeholder": -1, "output": len(self._turns) * 2}.get(
                node.op, self._turns[node]
            )

        for node in sorted((x for x in self._turns if x not in self._floating), key=turn):
            if not (segment := self._homes.get(node)):
                value(node)
            elif call := waiting.pop(id(segment), None):
                results = graph.call_function(call.function, tuple(map(value, call.arguments)))
                for at, output in enumerate(segment.outputs):
                    made[output] = graph.call_function(operator.getitem, (results, at))
        return GraphModule(self._module, graph).forward
