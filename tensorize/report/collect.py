"""Make the report's blocks from the matcher's decisions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from tensorize.graph.expressions import Var
from tensorize.graph.ir import Graph, Node, Opaque, Origin
from tensorize.report.report import Block, Loop, Reason
from tensorize.rules.mapping import Decision, Status
from tensorize.rules.winograd.choice import Winograd


def blocks_of(graph: Graph, decisions: Mapping[Var, Decision]) -> dict[Origin, Block]:
    parts: dict[Origin, list[Decision]] = defaultdict(list)
    nodes: dict[Origin, Node] = {}
    sources: dict[Origin, str] = {}
    partners: dict[Origin, Origin] = {}
    for node in graph.nodes:
        if isinstance(node, Opaque):
            nodes |= dict.fromkeys(node.products, node)
            parts |= {x: [decisions[x]] for x in node.products if x in decisions}  # by tensor_core
        elif node.reduction and node.origin:
            if node.softmax and (first := node.softmax.product.origin):
                nodes[first], sources[first] = node, node.softmax.source
                parts[first].append(decisions[node.softmax.product.total])
                partners |= {first: node.origin, node.origin: first}
            nodes[node.origin] = node
            parts[node.origin].append(decisions[node.reduction.total])
    blocks = {}
    for number, (origin, node) in enumerate(nodes.items()):
        name = f"{origin.name}{number}"
        if isinstance(node, Opaque) and origin not in parts:
            reason = Reason(
                "form", f"Its function is compiled as written, because {node.why}.", None
            )
            macs, status = origin.macs or 0, str(Status.UNMATCHED)
            blocks[origin] = Block(name, node.source, macs, status, None, None, None, [], reason)
        else:
            blocks[origin] = _block(name, sources.get(origin, node.source), origin, parts[origin])
    return blocks | {x: replace(blocks[x], fused_with=blocks[y].name) for x, y in partners.items()}


def _block(name: str, source: str, origin: Origin, parts: list[Decision]) -> Block:
    """The phases of a transposed convolution make one block, which the largest speaks for."""
    main = max(parts, key=lambda part: part.roles.macs)
    macs = origin.macs if origin.macs is not None else sum(part.roles.macs for part in parts)
    record = main.mapping.instruction if main.mapping else None
    issued = sum(part.mapping.issued_macs if part.mapping else part.roles.macs for part in parts)
    padded = None
    if record:
        steps = zip("mnk", main.roles.shape, record.shape, strict=True)
        padded = {role: extent + -extent % step for role, extent, step in steps}
    refusal, rewrite = main.refusal, origin.rewrite or None
    utilization = macs / issued if record else None
    if tiled := [part.mapping for part in parts if isinstance(part.mapping, Winograd)]:
        rewrite, utilization = "winograd", tiled[0].filled
    return Block(
        name=name,
        source=source,
        macs=macs,
        status=str(main.status),
        instruction=record.name if record else None,
        unit=str(record.unit) if record else None,
        utilization=utilization,
        loops=[
            Loop(axis.name, axis.extent, role)
            for role in ("batch", "m", "n", "k")
            for axis in getattr(main.roles, role)
        ],
        reason=Reason(refusal.code, refusal.message, refusal.fix) if refusal else None,
        rewrite=rewrite,
        padded=padded,
        issued_macs=issued,
    )
