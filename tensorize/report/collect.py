"""Make the report's blocks from the decisions in the graph, and the code written for them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import cycle, zip_longest
from typing import NamedTuple

from tensorize.compiler.code import Function
from tensorize.compiler.program import Program
from tensorize.graph.ir import Control, Graph, Node, Opaque, Origin
from tensorize.graph.mapping import Decision, Refusal, Roles, Status
from tensorize.intrin.instruction import Instruction
from tensorize.kernels.kernel import Kernel
from tensorize.report.report import Block, Loop, Operator, Reason
from tensorize.report.traffic import Demand, Meter, kind_of
from tensorize.rules.blocks import InBlocks
from tensorize.rules.winograd.choice import Winograd


class Part(NamedTuple):
    """A contraction of the user's in one node. A transposed convolution has one for each phase."""

    origin: Origin
    source: str
    decision: Decision
    # How many merged products share its mapping.
    members: int = 1
    # In fused attention, the other product.
    partner: Origin | None = None
    demand: Demand = Demand()


def parts_of(graph: Graph) -> list[Part]:
    return [part for node in graph.nodes for part in _parts_in(node)]


def _parts_in(node: Node) -> Iterator[Part]:
    if isinstance(node, Control):
        yield from (part for body in node.bodies for part in parts_of(body))
        return
    if isinstance(node, Opaque):
        refusal = Refusal("form", f"Its function is compiled as written, because {node.why}.")
        as_written = Decision(Roles((), (), (), ()), None, Status.UNMATCHED, refusal)
        yield from (Part(x, node.source, node.decisions.get(x, as_written)) for x in node.products)
        return
    sources = [node.softmax.source, node.source] if node.softmax else [node.source]
    for product, source, other in zip(node.products, sources, node.products[::-1], strict=False):
        assert product.origin and product.decision
        members = [(product.origin, source), *product.siblings]
        partner = other.origin if node.softmax else None
        yield from (Part(*member, product.decision, len(members), partner) for member in members)


def launched(
    program: Program, functions: Iterable[Function], meter: Meter
) -> tuple[list[Part], list[Operator]]:
    """The parts with their kernels' instructions and demands, and the kernels that have none.

    There are no functions if their code could not be written.
    """
    parts, others = [], []
    checks = {check.result for part in program.graph.with_bodies for check in part.checks}
    for kernel, function in zip_longest(program.kernels, functions):
        nodes = kernel.stages if isinstance(kernel, Kernel) else [kernel]
        chosen = cycle((function and function.code.instructions) or [None])
        own = [_on_chip(x, next(chosen), program) for node in nodes for x in _parts_in(node)]
        tiles = [(x.decision.mapping, x.members) for x in own if x.decision.mapping]
        demand = meter.demand(kernel, tiles)
        if not own:
            kind = kind_of(kernel, checks)
            others.append(Operator(kernel.source, kind, demand.bytes, demand.cost))
        parts += [x._replace(demand=demand.share(at, len(own))) for at, x in enumerate(own)]
    return parts, others


def _on_chip(part: Part, chosen: Instruction | None, program: Program) -> Part:
    """`chosen` is the configuration's instruction, where that is not the matcher's."""
    mapping = part.decision.mapping
    if not (mapping and mapping.instruction):
        return part
    mapping = replace(mapping, instruction=program.target.as_issued(chosen or mapping.instruction))
    return part._replace(decision=replace(part.decision, mapping=mapping))


def blocks_of(parts: Iterable[Part], meter: Meter) -> list[Block]:
    by_origin: dict[Origin, list[Part]] = defaultdict(list)
    for part in parts:
        by_origin[part.origin].append(part)
    names = {origin: f"{origin.name}{number}" for number, origin in enumerate(by_origin)}
    return [_block(own, names, meter) for own in by_origin.values()]


def _block(parts: list[Part], names: Mapping[Origin, str], meter: Meter) -> Block:
    """The largest part speaks for all."""
    at = meter.at
    main = max(parts, key=lambda part: at(part.decision.roles.macs))
    origin, roles, mapping = main.origin, main.decision.roles, main.decision.mapping
    macs = at(sum(x.decision.roles.macs for x in parts) if origin.macs is None else origin.macs)
    issued = sum(
        at(own.issued_macs) // x.members
        if (own := x.decision.mapping)
        else at(x.decision.roles.macs)
        for x in parts
    )
    record, refusal = mapping.instruction if mapping else None, main.decision.refusal
    padded, utilization = None, None
    if mapping and record:
        steps = zip("mnk", map(at, roles.shape), mapping.steps, strict=True)
        padded = {role: extent + -extent % step for role, extent, step in steps}
        utilization = macs / (issued or 1)
    tiled = [x.decision.mapping for x in parts if isinstance(x.decision.mapping, Winograd)]
    nbytes = sum(x.demand.bytes for x in parts)
    bound = "arithmetic" if sum(x.demand.arithmetic for x in parts) > nbytes else "memory"
    return Block(
        name=names[origin],
        source=main.source,
        macs=macs,
        status=str(main.decision.status),
        instruction=record.name if record else None,
        unit=str(record.unit) if record else None,
        utilization=tiled[0].filled if tiled else utilization,
        loops=[
            Loop(axis.name, at(axis.extent), role)
            for role, axes in roles.classes.items()
            for axis in axes
            if at(axis.extent) != 1
        ],
        reason=Reason(refusal.code, refusal.message, refusal.fix) if refusal else None,
        rewrite="winograd"
        if tiled
        else "blocks"
        if isinstance(mapping, InBlocks)
        else origin.rewrite or None,
        padded=padded,
        bytes=nbytes,
        weight_bytes=sum(x.demand.weight_bytes for x in parts),
        estimated_bound=bound,
        estimated_cost=sum(x.demand.cost for x in parts),
        fused_with=names[main.partner] if main.partner else None,
        issued_macs=issued if mapping or any(roles.classes.values()) else None,
    )
