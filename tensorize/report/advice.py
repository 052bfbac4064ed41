"""Which flags to suggest. They act on every block, so each is tried on the whole model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tensorize.compiler.passes import DECIDE, run
from tensorize.graph.ir import Graph
from tensorize.graph.policy import PRECISIONS, SPLIT
from tensorize.report.collect import blocks_of, parts_of
from tensorize.report.report import Block, Change, Reason, Report
from tensorize.report.traffic import Meter
from tensorize.targets.target import Target

# Trying a fix takes one more pass of the matcher.
_MOST_FIXES = 3
_EXACT_FIX = f"--precision {SPLIT}"


def with_advice(
    report: Report, found: Sequence[Graph], decided: Sequence[Graph], target: Target, meter: Meter
) -> Report:
    """`found` are the graphs before the matcher's passes, and `decided` those after them."""
    if not (fixes := _fixes(report, target)):
        return report
    effort = sum(map(meter.effort, decided))
    changes, slower, exact = [], set(), set()
    for fix in fixes:
        flag, value = fix.removeprefix("--").split()
        policy = replace(decided[0].policy, **{flag: value})  # type: ignore[arg-type]
        graphs = [run(DECIDE, replace(x, policy=policy), target) for x in found]
        parts = [part for graph in graphs for part in parts_of(graph)]
        coverage = replace(report, blocks=(blocks := blocks_of(parts, meter))).coverage
        if sum(map(meter.effort, graphs)) > effort:
            slower.add(fix)
        elif coverage > report.coverage:
            changes.append(Change(fix, coverage))
            exact |= {x.source for x in blocks if x.rewrite == SPLIT}
    return replace(
        report,
        blocks=[_offered(exact, _without(slower, block)) for block in report.blocks],
        changes=sorted(changes, key=lambda change: -change.coverage),
    )


def _fixes(report: Report, target: Target) -> list[str]:
    promised: Counter[str] = Counter()
    for block in report.blocks:
        if block.status == "unmatched" and block.reason and block.reason.fix:
            promised[block.reason.fix] += block.macs
    fixes = [fix for fix, _ in promised.most_common(_MOST_FIXES)]
    if any(fix.startswith("--precision") for fix in fixes):  # the types differ in range
        taken = {x.a.dtype for x in target.chip.instructions if x.unit == report.unit}
        fixes += [f"--precision {name}" for name, dtype in PRECISIONS.items() if dtype in taken]
        fixes += [_EXACT_FIX] * ("bfloat16" in taken)
    return list(dict.fromkeys(fixes))


def _without(fixes: set[str], block: Block) -> Block:
    if not (block.reason and block.reason.fix in fixes):
        return block
    why = f"With {block.reason.fix} it would match, but the model is estimated to be slower."
    return replace(block, reason=Reason(block.reason.code, f"{block.reason.message} {why}", None))


def _offered(sources: set[str], block: Block) -> Block:
    if not (block.reason and block.source in sources):
        return block
    message = f"{block.reason.message} {_EXACT_FIX} matches it at no cost in accuracy."
    return replace(block, reason=replace(block.reason, message=message))
