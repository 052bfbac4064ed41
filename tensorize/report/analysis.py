"""Take a workload through the compiler's own passes, as far as its kernels, and report on them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tensorize.compiler import driver
from tensorize.compiler.requests import settle, with_outcomes
from tensorize.frontend.load import load_workloads
from tensorize.frontend.workload import Workload
from tensorize.graph.ir import Graph, Opaque, Origin
from tensorize.report.collect import blocks_of
from tensorize.report.report import Block, Change, Operator, Report
from tensorize.report.roofline import Roofline, as_issued, roofline_of
from tensorize.report.traffic import Demand, demand_of, kind_of
from tensorize.rules.policy import PRECISIONS, Policy
from tensorize.targets.parse import parse_target
from tensorize.targets.target import Target

# Trying a fix takes one more pass of the matcher.
_MOST_FIXES = 3


def check_targets(
    workload: Any, targets: Sequence[Any], policy: Policy, **options: Any
) -> list[Report]:
    """A report for each target. The workload is read once; a suite's members share a report."""
    chosen = [parse_target(target) for target in targets]
    if isinstance(workload, Workload):
        members = [workload]
    else:
        members = load_workloads(workload, assume=True, **options)
    graphs = [driver.graph_of(member) for member in members]
    return [_report(members, graphs, target, policy) for target in chosen]


def _report(members: list[Workload], graphs: list[Graph], target: Target, policy: Policy) -> Report:
    roofline = roofline_of(target)
    blocks: list[Block] = []
    others: list[Operator] = []
    for member, graph in zip(members, graphs, strict=True):
        for part in _parts(graph, target, policy, roofline):
            part = replace(part, source=member.name) if len(members) > 1 else part
            blocks.append(part) if isinstance(part, Block) else others.append(part)
    total = sum(x.estimated_cost or 0 for x in blocks) + sum(x.estimated_cost or 0 for x in others)

    def share(cost: float | None) -> float | None:
        return (cost or 0) / (total or 1) if roofline else None

    report = Report(
        target=target.chip.name,
        precision=policy.precision,
        unit=target.chip.strongest_unit and str(target.chip.strongest_unit),
        blocks=[replace(x, estimated_cost=share(x.estimated_cost)) for x in blocks],
        not_imported=[node for member in members for node in member.not_imported],
        assumed={name: size for member in members for name, size in member.assumed.items()},
        estimated_for=roofline.product if roofline else None,
        other_operators=[replace(x, estimated_cost=share(x.estimated_cost)) for x in others],
    )
    return replace(report, changes=_changes(report, graphs, target, policy))


def _parts(
    graph: Graph, target: Target, policy: Policy, roofline: Roofline | None
) -> Iterator[Block | Operator]:
    """With costs that are not yet shares."""
    graph, decisions = driver.decide(graph, target, policy)
    records = {x.name: as_issued(x, target) for x in target.chip.instructions}
    for key, decision in decisions.items():
        if (mapping := decision.mapping) and mapping.instruction:
            mapping = replace(mapping, instruction=records[mapping.instruction.name])
            decisions[key] = replace(decision, mapping=mapping)
    whole = replace(graph, nodes=list(graph.nodes))
    graph, kernels = driver.cut(graph, decisions)
    kernels = settle(kernels, target)
    decisions = with_outcomes(decisions, kernels, whole)
    blocks = blocks_of(whole, decisions)
    checks = {check.result for check in graph.checks}
    demands: dict[Origin, list[Demand]] = defaultdict(list)
    for kernel in kernels:
        demand = demand_of(kernel, decisions, roofline)
        if isinstance(kernel, Opaque):
            source, origins = kernel.source, list(kernel.products)
        else:
            source = kernel.stages[-1].source
            products = [x.softmax.product for x in kernel.stages if x.softmax]
            products += [x.reduction for x in kernel.stages if x.reduction]
            origins = [x.origin for x in products if x.origin]
            origins += [y for x in kernel.stages if x.reduction for y in x.reduction.siblings]
        if not origins:
            yield Operator(source, kind_of(kernel, checks), demand.bytes, demand.cost)
        for at, origin in enumerate(origins):  # plain loops may hold several
            nbytes, weights = (
                (n + at) // len(origins) for n in (demand.bytes, demand.weight_bytes)
            )
            demands[origin].append(Demand(nbytes, weights, demand.arithmetic / len(origins)))
    for origin, block in blocks.items():
        own, bound = demands[origin], None
        nbytes = sum(x.bytes for x in own)
        if own and roofline:
            bound = "arithmetic" if sum(x.arithmetic for x in own) > nbytes else "memory"
        yield replace(
            block,
            bytes=nbytes,
            weight_bytes=sum(x.weight_bytes for x in own),
            estimated_bound=bound,
            estimated_cost=sum(x.cost for x in own),
        )


def _changes(report: Report, graphs: list[Graph], target: Target, policy: Policy) -> list[Change]:
    """Flags act on every block, so what they reach is found by matching again with them."""
    promised: Counter[str] = Counter()
    for block in report.blocks:
        if block.status == "unmatched" and block.reason and block.reason.fix:
            promised[block.reason.fix] += block.macs
    fixes = [fix for fix, _ in promised.most_common(_MOST_FIXES)]
    if any(fix.startswith("--precision") for fix in fixes):  # the types differ in range
        taken = {
            record.a.dtype for record in target.chip.instructions if record.unit == report.unit
        }
        fixes += [f"--precision {name}" for name, dtype in PRECISIONS.items() if dtype in taken]
    changes = []
    for fix in dict.fromkeys(fixes):
        decided = (driver.decide(graph, target, _with_flags(policy, fix)) for graph in graphs)
        blocks = [block for pair in decided for block in blocks_of(*pair).values()]
        changes.append(Change(fix, replace(report, blocks=blocks).coverage))
    gains = [change for change in changes if change.coverage > report.coverage]
    return sorted(gains, key=lambda change: -change.coverage)


def _with_flags(policy: Policy, fix: str) -> Policy:
    words = fix.split()
    values: dict[str, Any] = dict(zip((x[2:] for x in words[::2]), words[1::2], strict=True))
    return replace(policy, **values)
