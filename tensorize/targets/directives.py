"""Decide, and write the code, for each `tensor_core` directive on a target."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from tvm import tirx

from tensorize.frontend.tvm_ir.marks import directives_in, is_directive
from tensorize.graph.ir import Graph, Opaque, Origin
from tensorize.graph.mapping import Decision, Mapping, Refusal, Roles, Status
from tensorize.graph.policy import PRECISIONS, Policy
from tensorize.intrin.instruction import Instruction
from tensorize.intrin.lanes import InWarp
from tensorize.kernels.cpu.vectors import NEEDS
from tensorize.kernels.directive.choice import best, candidates, why_not
from tensorize.kernels.directive.cpu import on_cpu
from tensorize.kernels.directive.launch import launched
from tensorize.kernels.directive.tile import Tile, marked
from tensorize.kernels.directive.warp import WarpTile
from tensorize.kernels.kernel import Code, Kernel
from tensorize.rules.chip import Chip
from tensorize.rules.matcher import takes
from tensorize.support.errors import TensorizeError
from tensorize.targets.target import Target
from tensorize.tir.expressions import Axis, collect, rewrite

# On a function for a CPU: the features that its instructions need.


def decide_directives(graph: Graph, chip: Chip) -> None:
    """Put the policy in each directive's settings, and list it among its node's products."""
    for at, node in enumerate(graph.nodes):
        if isinstance(node, Opaque) and directives_in(node.function.body):
            function = _with_policy(node, chip, graph.policy)
            found = dict(_decision(x, function, chip) for x in directives_in(function.body))
            products = (*node.products, *found)
            graph.nodes[at] = replace(node, function=function, products=products, decisions=found)


def _with_policy(node: Opaque, chip: Chip, policy: Policy) -> Any:
    def settled(loop: Any) -> Any:
        if not is_directive(loop):
            return loop
        settings = Tile(loop).settings
        if policy.lowered_type(node.source):
            settings = replace(settings, precision=policy.precision)
        forced = marked(replace(settings, instruction=policy.instruction), loop.body)
        if policy.instruction == "none" or (policy.instruction and _best(Tile(forced), chip)):
            return forced
        return marked(settings, loop.body)

    return node.function.with_body(rewrite(node.function.body, tirx.For, settled))


def _best(tile: Tile, chip: Chip) -> Instruction | None:
    is_off = tile.settings.instruction == "none"
    return None if is_off else best(tile, chip.instructions, tile.settings.precision)


def _loops_over(directive: Any, function: Any) -> list[Any]:
    return [x for x in collect(function.body, tirx.For) if directive in directives_in(x.body)]


def _decision(directive: Any, function: Any, chip: Chip) -> tuple[Origin, Decision]:
    tile = Tile(directive)
    extents = (x.extent for x in _loops_over(directive, function))
    tiles = math.prod(int(n) for n in extents if isinstance(n, tirx.IntImm))
    axes = ([Axis(x.loop_var, int(x.extent)) for x in tile.loops[role]] for role in "mnk")
    roles = Roles((Axis.new("tiles", tiles),) if tiles > 1 else (), *map(tuple, axes))
    origin, record = Origin(tile.settings.block, tile.settings.macs), _best(tile, chip)
    mapping = Mapping(roles, record) if record else None
    if record and record.unit is chip.strongest_unit:
        return origin, Decision(roles, mapping, Status.MATCHED)
    top = [x for x in chip.instructions if x.unit is chip.strongest_unit]
    name = tile.settings.instruction
    if name == "none" or (record and not candidates(tile, top)):
        refusal = Refusal("instruction", f"The instruction asked for, {name}, keeps it off.")
    else:
        refusal = why_not(tile, chip, top)
    return origin, Decision(roles, mapping, Status.UNMATCHED, refusal)


def choose(tile: Tile, chip: Chip) -> Instruction:
    """The instruction, with the tile's operands put in the order that it takes."""
    record = _best(tile, chip)
    if record is None:
        refusal = why_not(tile, chip, chip.instructions)
        fix = f" Allow a conversion with {refusal.fix}." if refusal.fix else ""
        if refusal.code == "dtype" and not fix:
            fix = " `tensorize intrin list --target` names the types that a target takes."
        raise TensorizeError(
            f"tensor_core cannot put the block {tile.settings.block} on an instruction. "
            f"{refusal.message}{fix}"
        )
    if not takes(record, tile.types, PRECISIONS[tile.settings.precision]):
        tile.swap()
    return record


def code_for(tile: Tile, record: Instruction, target: Target, may_fork: bool) -> tuple[Any, Any]:
    """The statement, and the attributes that the target wants on a function that holds it."""

    def generate(kernel: Kernel) -> Code:
        return target.generate(kernel, target.space(kernel).default)

    if isinstance(record.c, InWarp):
        assert target.device is not None
        return WarpTile(tile, record, target.device).statement(), {}
    return on_cpu(tile, record, generate, may_fork)


def with_directives_built(node: Opaque, target: Target) -> tuple[Opaque, list[Instruction]]:
    """The node with code in place of its directives, and the instructions in that code."""
    function, chosen = node.function, {}
    for directive in directives_in(function.body):
        if (tile := Tile(directive)).settings.instruction != "none":
            chosen[directive] = tile, choose(tile, target.chip)
    records = [record for _, record in chosen.values()]
    if not records:
        return node, []
    if device := target.device:
        warps = {loop.loop_var: WarpTile(*pair, device) for loop, pair in chosen.items()}
        return replace(node, function=launched(function, warps, device)), records
    statements, attributes = {}, {NEEDS: sorted({x for record in records for x in record.needs})}
    for loop, pair in chosen.items():
        may_fork = not _loops_over(loop, function)
        statements[loop.loop_var], wanted = code_for(*pair, target, may_fork)
        attributes |= dict(wanted)
    body = rewrite(function.body, tirx.For, lambda loop: statements.get(loop.loop_var, loop))
    return replace(node, function=function.with_body(body).with_attr(attributes)), records
