"""A plan's control flow, and the table in which a run keeps its sizes.

The table holds each symbol's value, then the most that memory has room for, and then why the run
stopped: the number of a check, counted from 1, and in two words the int64 that failed it. Kernels
read the values. A CPU's library walks the flow by itself, and `walk` does the same for the others.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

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
from tensorize.sizes import LARGEST, Symbol, value_of
from tensorize.sizes.requirement import Requirement
from tensorize.support.integers import NO_FAULT, SIZE_TYPE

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

    def new_table(self, room: Mapping[Symbol, int]) -> np.ndarray:
        rooms = [room.get(x, x.high) for x in self.symbols]
        return np.array([*(max(x.low, 0) for x in self.symbols), *rooms, 0, 0, 0], SIZE_TYPE)

    def values_in(self, table: np.ndarray) -> dict[Symbol, int]:
        return dict(zip(self.symbols, table.tolist(), strict=False))

    def stop_in(self, table: np.ndarray) -> tuple[Check, int] | None:
        """The check that ended the run, if one did, and the value that it met."""
        if not (number := table[-STOP_WORDS]):
            return None
        return self.checks[number - 1], int(table[1 - STOP_WORDS :].view(np.int64)[0])

    def walk(
        self, table: np.ndarray, launch: Callable[[Launches], None], read: Callable[[Place], int]
    ) -> None:
        """`launch` must let the kernels see the table as it then is."""
        values, slots = self.values_in(table), {x: at for at, x in enumerate(self.symbols)}

        def failure(check: Check) -> int | None:
            if isinstance(check, Requirement):
                return None if check.holds(values) else 0
            if isinstance(check, Guard):
                return None if (found := read(check.place)) == NO_FAULT else found
            symbol, value, _ = check
            number = read(value) if isinstance(value, Place) else value_of(value, values)
            values[symbol] = table[slots[symbol]] = number = max(-LARGEST, min(number, LARGEST))
            return None if symbol.low <= number <= table[len(slots) + slots[symbol]] else number

        def passes(block: Block) -> bool:
            for item in block:
                if isinstance(item, Launches):
                    launch(item)
                elif isinstance(item, If):
                    if not passes(item[1 if value_of(item.condition, values) > 0 else 2]):
                        return False
                elif isinstance(item, Loop):
                    while value_of(item.condition, values) > 0:
                        if not passes(item.body):
                            return False
                elif (found := failure(item)) is not None:
                    table[-STOP_WORDS] = 1 + self.checks.index(item)
                    table[1 - STOP_WORDS :].view(np.int64)[0] = found
                    return False
            return True

        passes(self.block)
