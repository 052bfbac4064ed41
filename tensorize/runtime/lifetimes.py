"""When each buffer between steps is in use, so that others can have its memory otherwise."""

from collections.abc import Iterable, Mapping

from tensorize.runtime.artifact import Plan
from tensorize.runtime.steps import Block, If, Launches, Loop, Place, place_read

# By a buffer's number: its first and its last moment. Those that start first come first.
Lifetimes = Mapping[int, tuple[int, int]]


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
