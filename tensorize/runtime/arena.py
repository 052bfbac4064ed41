"""Give the buffers between steps their offsets, reusing memory that is no longer needed."""

import bisect
from collections.abc import Iterable, Mapping
from dataclasses import replace

from tensorize.runtime.artifact import Plan
from tensorize.runtime.state import state_offsets
from tensorize.runtime.steps import Block, If, Launches, Loop, Place, place_read
from tensorize.support.integers import round_up

# By a buffer's number: its first and its last moment. Those that start first come first.
Lifetimes = Mapping[int, tuple[int, int]]


def laid_out(plan: Plan) -> Plan:
    """For a plan of fixed sizes whose places and guards hold the numbers of buffers."""

    def sizes_in(region: str) -> dict[int, int]:
        return {x.at: x.nbytes for x in plan.places if x.region == region}

    in_arena, arena_bytes = offsets(lifetimes(plan), sizes_in("arena"))
    in_state, state_bytes = state_offsets(sizes_in("state"))
    starts = {"arena": in_arena, "state": in_state}
    plan = plan.with_places(lambda x: x._replace(at=starts.get(x.region, {}).get(x.at, x.at)))
    return replace(plan, arena_bytes=arena_bytes, state_bytes=state_bytes)


def offsets(spans: Lifetimes, sizes: Mapping[int, int]) -> tuple[dict[int, int], int]:
    """Where each buffer starts, in the first gap that holds it, and the bytes that all take."""
    starts: dict[int, int] = {}
    # The start, the end and the last moment of each that is in use, in the order of memory.
    live: list[tuple[int, int, int]] = []
    total = 0
    for number, (first, last) in spans.items():
        live, start, size = [x for x in live if x[2] >= first], 0, round_up(sizes[number])
        for other, end, _ in live:
            if start + size <= other:
                break
            start = max(start, end)
        bisect.insort(live, (start, start + size, last))
        starts[number], total = start, max(total, start + size)
    return starts, total


def lifetimes(plan: Plan) -> Lifetimes:
    """Moments are counted through the flow as it is written."""
    uses: list[Iterable[Place]] = []
    loops: list[tuple[int, int]] = []

    def visit(block: Block) -> None:
        for item in block:
            start = len(uses)
            if isinstance(item, Launches):
                uses.extend(step.arguments for step in plan.steps[slice(*item)])
            elif isinstance(item, If):
                visit(item.then + item.otherwise)
            elif isinstance(item, Loop):
                visit(item.body)
                loops.append((start, len(uses) - 1))
            elif place := place_read(item):
                uses.append([place])

    visit((*(plan.flow.block if plan.flow else [Launches(0, len(plan.steps))]), *plan.guards))
    spans: dict[int, tuple[int, int]] = {}
    for at, places in enumerate(uses):
        for place in (x for x in places if x.region == "arena"):
            spans[place.at] = spans.get(place.at, (at,))[0], at
    # What enters or leaves a loop must last through all of it.
    for start, end in loops:
        for number, (first, last) in spans.items():
            if first < start <= last or first <= end < last:
                spans[number] = min(first, start), max(last, end)
    return dict(sorted(spans.items(), key=lambda x: x[1][0]))
