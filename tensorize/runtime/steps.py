"""The steps of a launch plan. Control flow is a tree, whose leaves are runs of launches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from tensorize.sizes import Extent, Symbol
from tensorize.sizes.requirement import Requirement


class Place(NamedTuple):
    """A kernel's argument: an input or output by number, or a byte offset in a block of memory."""

    region: Literal["input", "output", "weights", "arena", "state"]
    at: int
    nbytes: int


class Step(NamedTuple):
    kernel: str
    arguments: tuple[Place, ...]
    # The name of the node that the user knows.
    source: str


class Guard(NamedTuple):
    """An int64 in the arena that the run sets to `NO_FAULT`, or to the value at fault."""

    offset: int
    source: str
    # The length of the table that is indexed; None where the value is a divisor.
    limit: int | None
    inputs: tuple[str, ...]

    @property
    def place(self) -> Place:
        return Place("arena", self.offset, 8)


class Launches(NamedTuple):
    """The plan's steps from `first` to just before `end`."""

    first: int
    end: int


class Let(NamedTuple):
    """Gives a symbol its value: a formula's, or the int64 that a kernel has written."""

    symbol: Symbol
    value: Extent | Place
    source: str


class If(NamedTuple):
    """A condition holds if it is above 0."""

    condition: Extent
    then: Block
    otherwise: Block


class Loop(NamedTuple):
    """Repeats the body while the condition holds."""

    condition: Extent
    body: Block


# Each of these may end a run.
Check: TypeAlias = Let | Requirement | Guard
Item: TypeAlias = Launches | If | Loop | Check
Block: TypeAlias = tuple[Item, ...]
_KINDS: Mapping[str, Any] = {
    **{"launches": Launches, "if": If, "loop": Loop},
    **{"let": Let, "require": Requirement, "guard": Guard},
}


def items_in(block: Block) -> Iterator[Item]:
    """At every depth, in the order in which they are written."""
    for item in block:
        yield item
        if isinstance(item, If | Loop):
            for inner in item[1:]:
                yield from items_in(inner)


def place_read(item: Item) -> Place | None:
    if isinstance(item, Guard):
        return item.place
    return item.value if isinstance(item, Let) and isinstance(item.value, Place) else None


def block_to_json(block: Block) -> list[list[Any]]:
    """Each item is a list that starts with its kind."""
    names = {kind: name for name, kind in _KINDS.items()}
    return [
        [names[type(x)], x[0], *(map(block_to_json, x[1:]) if isinstance(x, If | Loop) else x[1:])]
        for x in block
    ]


def block_from_json(listed: Sequence[Sequence[Any]]) -> Block:
    def item(name: str, first: Any, *others: Any) -> Item:
        kind = _KINDS[name]
        if kind in (If, Loop):
            return kind(first, *map(block_from_json, others))
        made = kind(first, *(tuple(x) if isinstance(x, list) else x for x in others))
        is_read = kind is Let and isinstance(made.value, tuple)
        return made._replace(value=Place(*made.value)) if is_read else made

    return tuple(item(*x) for x in listed)
