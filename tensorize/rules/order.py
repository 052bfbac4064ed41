"""The cheapest order in which to multiply three or more tensors, two at a time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from collections.abc import Set as ReadOnlySet
from typing import TypeAlias

from tensorize.sizes import typical
from tensorize.tir.expressions import Axis, extent_of

# Reading or writing an element takes about as long as this many multiply-accumulates in a tile.
ELEMENT_COST = 8
# Every order is tried for up to this many tensors. Beyond that, the cheapest pair goes first.
MOST_TO_SEARCH = 8

# A tensor's number, or a pair to multiply.
Tree: TypeAlias = "int | tuple[Tree, Tree]"
Group = frozenset[int]


def best_order(tensors: Sequence[ReadOnlySet[Axis]], result: ReadOnlySet[Axis]) -> Tree:
    """Each tensor is given by its axes."""
    everything = frozenset(range(len(tensors)))

    def axes_of(group: Group) -> set[Axis]:
        return {axis for at in group for axis in tensors[at]}

    @functools.cache
    def kept(group: Group) -> set[Axis]:
        return axes_of(group) & (axes_of(everything - group) | result)

    def step(a: Group, b: Group) -> int:
        moved = sum(extent_of(kept(x)) for x in (a, b, a | b))
        return typical(extent_of(kept(a) | kept(b)) + ELEMENT_COST * moved)

    def splits(group: Group) -> Iterator[tuple[Group, Group]]:
        first, *others = sorted(group)
        for count in reversed(range(len(others))):
            for more in itertools.combinations(others, count):
                yield frozenset({first, *more}), group - {first, *more}

    @functools.cache
    def best(group: Group) -> tuple[int, Tree]:
        if len(group) == 1:
            return 0, min(group)
        options = (
            (best(a)[0] + best(b)[0] + step(a, b), (best(a)[1], best(b)[1]))
            for a, b in splits(group)
        )
        return min(options, key=lambda option: option[0])

    if len(tensors) <= MOST_TO_SEARCH:
        return best(everything)[1]
    trees: dict[Group, Tree] = {frozenset({at}): at for at in range(len(tensors))}
    while len(trees) > 1:
        pairs = itertools.combinations(trees, 2)
        a, b = min(pairs, key=lambda x: (kept(x[0]).isdisjoint(kept(x[1])), step(*x)))
        trees[a | b] = trees.pop(a), trees.pop(b)
    return trees[everything]
