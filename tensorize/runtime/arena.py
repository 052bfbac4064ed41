"""Give the buffers between steps their offsets, reusing memory that is no longer needed."""

from collections.abc import Iterable
from dataclasses import replace

from tensorize.runtime.artifact import Place, Plan
from tensorize.support.integers import round_up


def laid_out(plan: Plan) -> Plan:
    """For a plan whose arena places and guards hold the numbers of buffers, and not offsets."""
    uses = [[x for x in step.arguments if x.region == "arena"] for step in plan.steps]
    last_use = {place.at: at for at, places in enumerate(uses) for place in places}
    kept = {guard.offset for guard in plan.guards}
    placed: dict[int, Place] = {}
    live: dict[int, Place] = {}
    for at, places in enumerate(uses):
        for place in places:
            if place.at not in placed:
                start = _first_gap(live.values(), place.nbytes)
                placed[place.at] = live[place.at] = place._replace(at=start)
        live = {number: x for number, x in live.items() if last_use[number] > at or number in kept}
    return replace(
        plan,
        arena_bytes=max((round_up(x.at + x.nbytes) for x in placed.values()), default=0),
        steps=tuple(
            step._replace(
                arguments=tuple(placed[x.at] if x.region == "arena" else x for x in step.arguments)
            )
            for step in plan.steps
        ),
        guards=tuple(guard._replace(offset=placed[guard.offset].at) for guard in plan.guards),
    )


def _first_gap(taken: Iterable[Place], nbytes: int) -> int:
    start = 0
    for place in sorted(taken):
        if start + nbytes <= place.at:
            break
        start = max(start, round_up(place.at + place.nbytes))
    return start
