"""A plan's control flow, and the table in which a run keeps its sizes.

The table holds each symbol's value, then the most that memory has room for, and then why the run
stopped: the number of an item, counted from 1, and in two words the int64 that failed it. Kernels
read the values. `native/flow.c` walks the flow.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tensorize.runtime.steps import (
    Block,
    Check,
    Guard,
    If,
    Item,
    Launches,
    Let,
    Loop,
    Place,
    block_from_json,
    block_to_json,
    items_in,
    place_read,
)
from tensorize.sizes import Symbol
from tensorize.sizes.requirement import Requirement

STOP_WORDS = 3


@dataclass(frozen=True)
class Flow:
    # In the table's order. Those of the inputs come first.
    symbols: tuple[Symbol, ...]
    block: Block
    table: Place | None

    @cached_property
    def checks(self) -> list[Check]:
        return [x for x in items_in(self.block) if isinstance(x, Let | Requirement | Guard)]

    @cached_property
    def places(self) -> list[Place]:
        """What the checks read, in their order, and then the table."""
        return [x for x in (*map(place_read, self.checks), self.table) if x]

    def to_json(self) -> dict[str, Any]:
        return {"symbols": self.symbols, "block": block_to_json(self.block), "table": self.table}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Flow:
        return Flow(tuple(data["symbols"]), block_from_json(data["block"]), Place(*data["table"]))

    def with_checks(self, change: Callable[[Check], Check]) -> Flow:
        def changed(item: Item) -> Item:
            if isinstance(item, If | Loop):
                return type(item)(item[0], *(tuple(map(changed, x)) for x in item[1:]))
            return item if isinstance(item, Launches) else change(item)

        return replace(self, block=tuple(map(changed, self.block)))
