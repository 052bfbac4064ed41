"""The fixed plan that the C runtime's layout makes of one whose buffers have only numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorize.runtime.artifact import Plan, Variation
from tensorize.runtime.native import _native
from tensorize.runtime.program import Program, with_known_limit
from tensorize.runtime.steps import Place
from tensorize.sizes.tensors import TensorSpec
from tensorize.support.integers import SIZE_TYPE


class Layout(NamedTuple):
    # By the program's buffers, and by its kernels.
    nbytes: Sequence[int]
    starts: Sequence[int]
    blocks: Sequence[int]
    arena_bytes: int
    state_bytes: int


def laid_out(plan: Plan) -> Plan:
    """For a plan of fixed sizes whose places and guards hold the numbers of buffers."""
    program = Program(replace(plan, variation=Variation((), (), {})))
    return _placed(program, _least(program), is_exact=True)


def with_least_room(plan: Plan) -> Plan:
    return fixed(program := Program(plan), _least(program)) if plan.variation else plan


def fixed(program: Program, layout: Layout) -> Plan:
    """With flat inputs and outputs, and the table of sizes as the last input."""
    plan = program.plan
    assert plan.variation

    def flat(region: str, specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
        return tuple(
            replace(x, shape=(layout.nbytes[program.buffers[region, at]] // x.item_bytes,))
            for at, x in enumerate(specs)
        )

    grids = {x: {"grid": [layout.blocks[program.kernels[x]], 1, 1]} for x in plan.variation.blocks}
    kernels = {name: x | grids.get(name, {}) for name, x in plan.facts.get("kernels", {}).items()}
    return replace(
        _placed(program, layout, is_exact=False).with_checks(with_known_limit),
        inputs=flat("input", (*plan.inputs, TensorSpec("sizes", (), SIZE_TYPE))),
        outputs=flat("output", plan.outputs),
        facts={**plan.facts, "kernels": kernels} if grids else plan.facts,
    )


def _placed(program: Program, layout: Layout, is_exact: bool) -> Plan:
    def moved(place: Place) -> Place:
        if place.region == "weights":
            return place
        at = program.buffers[program.name_of(place)]
        start = layout.starts[at] if place.region in ("arena", "state") else place.at
        return Place(place.region, start, place.nbytes if is_exact else layout.nbytes[at])

    plan = replace(program.plan.with_places(moved), variation=None)
    return replace(plan, arena_bytes=layout.arena_bytes, state_bytes=layout.state_bytes)


def _least(program: Program) -> Layout:
    found: list[Layout] = []
    session, sizes = _native.hosted_session(program.handle), (0,) * len(program.symbols)
    _native.reserve(session, lambda *layout: found.append(Layout(*layout)), sizes)
    return found[0]
