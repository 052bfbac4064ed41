"""A plan as the C runtime reads it. `native/runtime.h` describes each table."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorize.runtime.artifact import Plan
from tensorize.runtime.executor import UNKNOWN_LIMIT, fault_message
from tensorize.runtime.lifetimes import lifetimes
from tensorize.runtime.native import _native
from tensorize.runtime.steps import Block, Guard, If, Item, Launches, Let, Loop, Place, place_read
from tensorize.runtime.tables import NONE, Tables
from tensorize.sizes import Extent, is_fixed, symbols_in
from tensorize.sizes.dimensions import solutions
from tensorize.sizes.requirement import Requirement
from tensorize.sizes.tensors import TensorSpec

TABLES = (
    *("symbols", "formulas", "solutions", "inputs", "outputs", "buffers", "slots", "steps"),
    *("kernels", "items", "requirements", "lists", "text"),
)
_REGIONS = {"input": 0, "output": 0, "weights": 1, "arena": 2, "state": 3}
_KINDS = {kind: at for at, kind in enumerate((Launches, If, Loop, Let, Requirement, Guard))}
_VALUE_MARK = "\x1a"
Name = tuple[str, int]


class Program:
    """In a plan of fixed sizes, the arena is one buffer, and so is the state."""

    def __init__(self, plan: Plan) -> None:
        self.plan, variation = plan, plan.variation
        self._given = variation.symbols if variation else ()
        self.symbols = plan.flow.symbols if plan.flow else self._given
        self.kernels = {x: at for at, x in enumerate(dict.fromkeys(x.kernel for x in plan.steps))}
        self.tables = tables = Tables(self.symbols)
        self._places = [*plan.places, *(x.place for x in plan.guards)]
        self.has_state = any(x.region == "state" for x in self._places)
        self.buffers: dict[Name, int] = {}
        self._add_symbols(self._add_buffers())
        self._add_tensors()
        self._reads = iter(range(self._add_steps(), len(self._places)))
        self._add_items(plan.flow.block if plan.flow else (Launches(0, len(plan.steps)),))
        self._flow_end = len(tables.rows["items"])
        self._reads = iter(range(len(self._places) - len(plan.guards), len(self._places)))
        self._add_items(plan.guards)
        for requirement in variation.requirements if variation else ():
            tables.add("requirements", *self._row(requirement))

    def packed(self) -> bytes:
        return np.int64(self._flow_end).tobytes() + self.tables.packed(TABLES)

    @functools.cached_property
    def handle(self) -> object:
        return _native.program(self.packed())

    def is_late(self, output: TensorSpec) -> bool:
        """Whether only the run finds out its shape."""
        return not symbols_in(output.shape) <= set(self._given)

    def name_of(self, place: Place) -> Name:
        is_whole = place.region in ("input", "output")
        is_whole |= bool(self.plan.variation) and place.region != "weights"
        return place.region, place.at if is_whole else NONE

    def _add_buffers(self) -> set[Extent]:
        """Gives the extents on which memory depends."""
        plan, uses = self.plan, defaultdict[Name, set[Extent]](set)
        for at, spec in enumerate(plan.inputs):
            uses["input", at].add(spec.nbytes)
        uses["input", len(plan.inputs)].add(4 * len(self._given))
        for at, spec in enumerate(plan.outputs):
            uses["output", at].add(spec.nbytes)
        uses["weights", NONE].add(0)
        spans = lifetimes(plan) if plan.variation else {NONE: (0, 0)}
        uses |= {("arena", number): set() for number in spans}
        if plan.variation:  # each branch may write one buffer in a shape of its own
            for place in sorted(self._places, key=lambda x: x.at):
                uses[self.name_of(place)].add(0 if place.region == "weights" else place.nbytes)
        else:
            uses["arena", NONE], uses["state", NONE] = {plan.arena_bytes}, {plan.state_bytes}
        for (region, at), extents in uses.items():
            span = spans[at] if region == "arena" else (0, 0)
            row = _REGIONS[region], self.tables.largest(extents), *span
            self.buffers[region, at] = self.tables.add("buffers", *row)
        return set().union(*uses.values())

    def _add_symbols(self, extents: set[Extent]) -> None:
        plan, tables = self.plan, self.tables
        grids = plan.variation.blocks.values() if plan.variation else ()
        shapes = (n for spec in plan.outputs for n in spec.shape)
        roomy = {*self._given, *symbols_in(extents.union(grids, shapes))}
        for x in self.symbols:
            tables.add("symbols", tables.text(x.name), x.low, x.high, x in roomy)
        for symbol, axis, *line in solutions([x.shape for x in plan.inputs]):
            tables.add("solutions", tables.symbols[symbol], *axis, *map(tables.formula, line))

    def _add_tensors(self) -> None:
        tables = self.tables
        for table, specs in (("inputs", self.plan.inputs), ("outputs", self.plan.outputs)):
            for x in specs:
                kind = tables.text(x.name), tables.text(x.dtype), x.item_bytes
                shape = tables.listed(map(tables.formula, x.shape)), tables.text(str(list(x.shape)))
                tables.add(table, *kind, *shape, self.is_late(x))

    def _add_steps(self) -> int:
        """Gives the number of their slots."""
        plan, tables, first = self.plan, self.tables, 0
        for place in self._places:
            name = self.name_of(place)
            tables.add("slots", self.buffers[name], place.at if name[1] == NONE else 0)
        for step in plan.steps:
            tables.add("steps", self.kernels[step.kernel], first, len(step.arguments))
            first += len(step.arguments)
        for kernel in self.kernels:
            blocks = plan.variation.blocks.get(kernel, 0) if plan.variation else 0
            tables.add("kernels", tables.text(kernel), tables.formula(blocks))
        return first

    def _add_items(self, block: Block) -> None:
        rows = self.tables.rows["items"]
        for item in block:
            at, ends = self.tables.add("items"), []
            for inner in item[1:] if isinstance(item, If | Loop) else ():
                self._add_items(inner)
                ends.append(len(rows))
            rows[at] = self._row(item, (ends[0], ends[-1]) if ends else (0, 0))

    def _row(self, item: Item, ends: Sequence[int] = (0, 0)) -> Sequence[int]:
        tables, symbol, symbols, texts = self.tables, NONE, [], ["", ""]
        extent: Extent = 0
        if isinstance(item, Launches):
            ends = item
        elif isinstance(item, Guard):
            texts = [fault_message(with_known_limit(item), n, _VALUE_MARK) for n in (0, -1)]
        elif isinstance(item, Let):
            extent = 0 if place_read(item) else item.value
            symbol, texts = tables.symbols[item.symbol], [item.source] * 2
        elif isinstance(item, Requirement):
            extent, texts = item.more - item.less, [str(item)] * 2
            symbols = [tables.symbols[x] for x in sorted(item.symbols, key=str)]
        else:
            extent = item.condition
        slot = next(self._reads) if place_read(item) else NONE
        head = _KINDS[type(item)], tables.formula(extent), slot, symbol
        return *head, *ends, tables.listed(symbols), *map(tables.text, texts)


def with_known_limit(check: Any) -> Any:
    varies = isinstance(check, Guard) and not is_fixed(check.limit)
    return check._replace(limit=UNKNOWN_LIMIT) if varies else check


class Follower:
    """Launches a fixed plan's steps for an executor in Python, as its flow says if it has one."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._places = plan, plan.places
        self._program = Program(plan) if plan.flow else None

    def __call__(
        self,
        inputs: Sequence[Any],
        launch: Callable[[Launches], None],
        read: Callable[[Place], int],
    ) -> None:
        """`launch` must let the kernels see the table, the last input, as it then is."""
        if not self._program:
            return launch(Launches(0, len(self._plan.steps)))

        def launch_any(first: int, end: int) -> None:
            if first < end:
                launch(Launches(first, end))

        _native.walk(self._program.handle, inputs[-1], launch_any, lambda x: read(self._places[x]))
