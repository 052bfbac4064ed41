"""Give the buffers between steps their offsets, reusing memory that is no longer needed."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from tensorize.runtime.artifact import Plan
from tensorize.runtime.steps import Block, If, Launches, Loop, Place, place_read
from tensorize.support.integers import round_up


def laid_out(plan: Plan) -> Plan:
    """For a plan whose arena places and guards hold the numbers of buffers, and not offsets."""
    sizes: dict[int, int] = defaultdict(int)
    for place in (x for x in plan.places if x.region == "arena"):
        sizes[place.at] = max(sizes[place.at], place.nbytes)
    starts: dict[int, int] = {}
    live: dict[Place, int] = {}
    for number, (first, last) in sorted(_lifetimes(plan).items(), key=lambda x: x[1][0]):
        live = {place: end for place, end in live.items() if end >= first}
        starts[number] = _first_gap(live, sizes[number])
        taken = Place("arena", starts[number], sizes[number])
        live[taken] = max(last, live.get(taken, last))
    plan = plan.with_places(lambda x: x._replace(at=starts[x.at]) if x.region == "arena" else x)
    ends = (round_up(start + sizes[number]) for number, start in starts.items())
    return replace(plan, arena_bytes=max(ends, default=0))


def _lifetimes(plan: Plan) -> dict[int, tuple[int, int]]:
    """The first and the last moment of each buffer, counted through the flow as it is written."""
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
    return spans


def _first_gap(taken: Iterable[Place], nbytes: int) -> int:
    start = 0
    for place in sorted(taken):
        if start + nbytes <= place.at:
            break
        start = max(start, round_up(place.at + place.nbytes))
    return start
