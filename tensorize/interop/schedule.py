"""The `tensor_core` directive."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.ir import Range

from tensorize.graph.policy import PRECISIONS, Policy
from tensorize.interop.processor import names_a_processor, with_features_checked
from tensorize.intrin import registry
from tensorize.intrin.lanes import InWarp
from tensorize.kernels.directive.choice import best
from tensorize.kernels.directive.launch import LANES, tag_of
from tensorize.kernels.directive.tile import TRUE, Settings, Tile, all_of, marked, plain_loops
from tensorize.support.errors import TensorizeError, cause_of
from tensorize.targets.directives import choose, code_for
from tensorize.targets.parse import parse_target
from tensorize.tir.expressions import cast, collect, dtype_of, substitute, vars_in
from tensorize.workarounds.target_features import refuse_lacking_targets

INSTRUCTION = "tensorize.instruction"
REDUCES, SPATIAL = tirx.IterVar.CommReduce, tirx.IterVar.DataPar


def tensor_core(
    schedule: Any, block: Any, roles: dict[str, Any], target: Any, policy: Policy
) -> Any:
    if not isinstance(schedule, s_tir.Schedule):
        raise TensorizeError(
            f"tensor_core takes a tvm.s_tir.Schedule first, not a {type(schedule).__name__}."
        )
    try:
        block = schedule.get_sblock(block) if isinstance(block, str) else block
        nest = _Nest(schedule, block, roles)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise TensorizeError(
            f"tensor_core cannot find its block or loops: {cause_of(error)}. Give a block of this "
            "schedule, and loops as they are after the last split or fuse."
        ) from None
    settings = Settings(nest.name, nest.macs, policy.instruction, policy.precision)
    settings = replace(settings, types=Tile(marked(settings, nest.plain)).types)
    directive = marked(settings, nest.plain)
    code, annotations = _code(Tile(directive), nest, target or tvm.target.Target.current())
    nest.replace_by(tirx.IfThenElse(TRUE, code, directive) if code else directive, annotations)
    return block


def _code(tile: Tile, nest: _Nest, named: Any) -> tuple[Any, dict[str, str]]:
    """With no target named, what the host cannot run is left for `tensorize.compile`."""
    target, settings = parse_target(named or "host"), tile.settings
    if settings.instruction == "none":
        return None, {}
    tags = set(map(tag_of, nest.outer)) - {""}
    if LANES in tags:
        raise nest.refuse(f"the lanes of a warp need {LANES}. Bind its outer loops to threadIdx.y")
    if not named and tags:
        return None, {}
    is_elsewhere = any(best(tile, registry.instructions(), x) for x in PRECISIONS)
    if not named and is_elsewhere and not best(tile, target.chip.instructions, settings.precision):
        warnings.warn(
            f"No instruction of this machine takes the block {nest.name}, so tvm.compile would "
            "build plain loops. Give tensor_core a target, or build with tensorize.compile.",
            stacklevel=4,
        )
        return None, {}
    record = choose(tile, target.chip)
    if tags and not isinstance(record.c, InWarp):
        raise nest.refuse(f"it is bound to {min(tags)}, and {target.chip.name} is a CPU")
    code = code_for(tile, record, target, not nest.outer)[0]
    if not isinstance(record.c, InWarp) and names_a_processor(code):
        refuse_lacking_targets()
        code = with_features_checked(code, record.needs)
    return code, {INSTRUCTION: record.name}


class _Nest:
    """A block under its loops. Those with a role make the tile, and the others stay around it."""

    def __init__(self, schedule: Any, block: Any, roles: dict[str, Any]) -> None:
        self.schedule, self.block = schedule, schedule.get(block)
        self.name = str(self.block.name_hint)
        handles = list(schedule.get_loops(block))
        loops = [schedule.get(handle) for handle in handles]
        role_of = self._roles(roles, loops)
        first = min(at for at, loop in enumerate(loops) if loop.loop_var in role_of)
        self.place = schedule.get_sref(handles[first])
        self.is_under_root = schedule.get_sref(handles[0]).parent.parent is None
        self.outer = [loop for loop in loops if loop.loop_var not in role_of]
        self.passed = self.outer[first:]
        self.realize = loops[-1].body
        if not isinstance(self.realize, s_tir.SBlockRealize) or not all(
            isinstance(loop.body, tirx.For) for loop in loops[first:-1]
        ):
            raise self.refuse(
                f"it shares the loop {loops[first].loop_var.name} with another block. Move that "
                "block outside the loops m, n and k; there is no need for decompose_reduction"
            )
        self.inner = [loop for loop in loops if loop.loop_var in role_of]
        iterators = (x.var for x in self.block.iter_vars)
        pairs = zip(iterators, self.realize.iter_values, strict=True)
        self.bindings = {var: cast(dtype_of(var), value) for var, value in pairs}
        sums = (x.var for x in self.block.iter_vars if x.iter_type == REDUCES)
        self.summed = vars_in([self.bindings[var] for var in sums])
        for loop in self.outer:
            is_shared = tag_of(loop) or loop.kind == tirx.ForKind.PARALLEL
            if loop.kind == tirx.ForKind.VECTORIZED or (is_shared and loop.loop_var in self.summed):
                raise self.refuse(
                    f"the loop {loop.loop_var.name} around the tile is vectorised, or shares a sum "
                    "among threads. Leave it serial, or use rfactor first"
                )
        self.plain = self._plain([(loop, role_of[loop.loop_var]) for loop in self.inner])

    def refuse(self, why: str) -> TensorizeError:
        return TensorizeError(f"tensor_core cannot take the block {self.name}: {why}.")

    @property
    def macs(self) -> int | None:
        extents = [x.dom.extent for x in self.block.iter_vars]
        is_static = all(isinstance(n, tirx.IntImm) for n in extents)
        return math.prod(map(int, extents)) if is_static and self.is_under_root else None

    def _roles(self, roles: dict[str, Any], loops: list[Any]) -> dict[Any, str]:
        role_of: dict[Any, str] = {}
        for role, given in roles.items():
            handles = [] if given is None else given if isinstance(given, Sequence) else [given]
            for loop in map(self.schedule.get, handles):
                if not any(loop.same_as(x) for x in loops):
                    raise self.refuse(f"{role}= is not one of the loops around it")
                name = loop.loop_var.name
                if loop.loop_var in role_of:
                    raise self.refuse(f"the loop {name} is given twice. Give each loop one role")
                if not isinstance(loop.extent, tirx.IntImm) or int(loop.extent) < 1:
                    raise self.refuse(
                        f"the loop {name} has the extent {loop.extent}. Split it, and give the "
                        "part that has a constant extent"
                    )
                if tag_of(loop) or loop.kind == tirx.ForKind.PARALLEL or loop.step is not None:
                    raise self.refuse(
                        f"the loop {name} runs on threads or has a step. Split it, and give its "
                        "plain inner part"
                    )
                role_of[loop.loop_var] = role
        if not role_of:
            raise self.refuse("m, n and k are all empty. Give the loops of the tile")
        return role_of

    def _plain(self, loops: list[tuple[Any, str]]) -> Any:
        block = self.block
        stores = [block.body] if block.init is None else [block.body, block.init]
        is_plain = all(isinstance(x, tirx.BufferStore) for x in stores)
        if not is_plain or block.match_buffers or block.alloc_buffers:
            raise self.refuse("it does more than C[...] += A[...] * B[...]. Give the product alone")
        start = None
        if block.init is not None:
            sums = [x for x in block.iter_vars if x.iter_type == REDUCES]
            first = all_of([tirx.EQ(x.var, cast(dtype_of(x.var), x.dom.min)) for x in sums])
            start = substitute(first, self.bindings), substitute(block.init, self.bindings)
        update = substitute(block.body, self.bindings)
        return plain_loops(loops, self.realize.predicate, start, update)

    def replace_by(self, body: Any, annotations: dict[str, str]) -> None:
        """One block for the whole tile takes the old one's place, and its handle."""
        old = self.block
        iterators = [
            tirx.IterVar(
                Range.from_min_extent(loop.min, loop.extent),
                tirx.Var(f"v_{loop.loop_var.name}", loop.loop_var.ty),
                REDUCES if loop.loop_var in self.summed else SPATIAL,
            )
            for loop in self.outer
        ]
        names = {loop.loop_var: x.var for loop, x in zip(self.outer, iterators, strict=True)}
        reads, writes = (
            [substitute(self._spread(x), names) for x in side] for side in (old.reads, old.writes)
        )
        # The tile starts its own sums, but TVM knows a reduction by its `init`.
        is_sum = old.init is not None and any(x.iter_type == REDUCES for x in iterators)
        new = s_tir.SBlock(
            iterators,
            reads,
            writes,
            self.name,
            substitute(body, names),
            init=tirx.Evaluate(0) if is_sum else None,
            annotations=annotations,
        )
        statement = s_tir.SBlockRealize(list(names), True, new)
        for x in reversed(self.passed):
            statement = tirx.For(
                x.loop_var, x.min, x.extent, x.kind, statement, x.thread_binding, x.annotations
            )
        self.schedule.state.replace(self.place, statement, {old: new})

    def _spread(self, region: Any) -> Any:
        """What the whole tile touches, of which one pass touches `region`."""
        analyzer, spans = tvm.sym.Analyzer(), []
        domain = {x.loop_var: tvm.sym.IntervalSet(x.min, x.min + x.extent - 1) for x in self.inner}
        for span, extent in zip(region.region, region.source.ty.shape, strict=True):
            ends = (substitute(x, self.bindings) for x in (span.min, span.min + span.extent - 1))
            low, high = (analyzer.int_set(x, domain) for x in ends)
            low, high = low.min_value, high.max_value
            if collect([low, high], tvm.ir.TensorLoad) or "inf" in f"{low} {high}":
                spans.append(Range(extent))
            else:
                spans.append(Range.from_min_extent(low, analyzer.simplify(high - low + 1)))
        return tirx.BufferRegion(region.source, spans)
