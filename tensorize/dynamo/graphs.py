"""One graph of Dynamo's, compiled with the weights that it is called with.

Kernels are fastest on weights that were packed as they were compiled. Dynamo passes them anew on
each call: they may have changed, or be those of another module of the same class.
"""

from __future__ import annotations

import operator
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from tensorize.dynamo.partition import Partition
from tensorize.dynamo.segments import Refused, compile_segment
from tensorize.dynamo.weights import Frozen, can_watch
from tensorize.support.errors import TensorizeError

# A weight that has differed more often is read on each call.
MOST_CHANGES = 1


class _Version(NamedTuple):
    frozen: Frozen
    forward: Callable[..., Any]


class CompiledGraph:
    _boxed_call = True

    def __init__(self, module: GraphModule, weights: Collection[int], options: Mapping[str, Any]):
        """`weights` are the positions of the parameters and buffers that it only reads."""
        self._module, self._options = module, options
        self._inputs = module.graph.find_nodes(op="placeholder")
        self._weights = [at for at in sorted(weights) if _gains(self._inputs[at])]
        self._versions: list[_Version] = []
        self._last: Frozen | None = None
        self._changes, self._refused = Counter[int](), set[str]()
        self._compiling = threading.Lock()

    def __call__(self, arguments: list[Any]) -> Any:
        forward = self._current(arguments) or self._compiled(arguments)
        try:
            return forward(*arguments)
        except TensorizeError as error:
            cause = str(error)
        result = self._module(*arguments)  # for an index out of range, PyTorch has its own error
        warnings.warn(f"This call ran in PyTorch. {cause}", stacklevel=1)
        return result

    def _current(self, arguments: list[Any]) -> Callable[..., Any] | None:
        for frozen, forward in self._versions:
            if frozen.holds(arguments):
                return forward
        return None

    def _compiled(self, arguments: list[Any]) -> Callable[..., Any]:
        with self._compiling:
            if forward := self._current(arguments):
                return forward
            if self._last:
                self._changes.update(self._last.differences(arguments))
            steady = (at for at in self._weights if self._changes[at] <= MOST_CHANGES)
            frozen = Frozen(arguments, [at for at in steady if can_watch(arguments[at])])
            forward = self._built({self._inputs[at]: arguments[at] for at in frozen.positions})
            kept = [x for x in self._versions if x.frozen.may_return()]
            self._versions = [*kept, _Version(frozen, forward)]
            frozen.when_gone(self._forget)
            self._last = frozen
            return forward

    def _forget(self, frozen: Frozen) -> None:
        self._versions = [x for x in self._versions if x.frozen is not frozen]

    def _built(self, weights: dict[Node, torch.Tensor]) -> Callable[..., Any]:
        for node in self._module.graph.find_nodes(op="get_attr"):
            if isinstance(value := operator.attrgetter(node.target)(self._module), torch.Tensor):
                weights[node] = value
        done: dict[tuple[tuple[Node, ...], ...], Any] = {}
        while True:
            partition = Partition(self._module, self._refused)
            try:
                for x in (x for x in partition.segments if x.key not in done):
                    done[x.key] = compile_segment(x, partition.symbols, weights, self._options)
            except Refused as refusal:
                self._refused |= refusal.nodes
            else:
                return partition.joined([done[x.key] for x in partition.segments])


def _gains(weight: Node) -> bool:
    """A table that is only looked up is as fast where it lies."""
    lookup = torch.ops.aten.embedding.default
    return any(x.target is not lookup for x in weight.users)
