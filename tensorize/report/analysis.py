"""`check`: the compiler's own passes and code, stopped before anything is built, as a report."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensorize.compiler.code import Configs, instructions_in, write
from tensorize.compiler.passes import ARRANGE, DECIDE, FIND, program_of, run
from tensorize.frontend.load import load_workloads
from tensorize.frontend.options import parse_shapes
from tensorize.frontend.workload import NotImported, Workload
from tensorize.graph.choices import Choices
from tensorize.graph.ir import Graph
from tensorize.graph.lift import lift
from tensorize.graph.policy import Policy
from tensorize.kernels.kernel import Kernel
from tensorize.kernels.key import Signature, contraction_key
from tensorize.kernels.sized import symbols_of
from tensorize.report.advice import with_advice
from tensorize.report.collect import blocks_of, launched, parts_of
from tensorize.report.report import Block, Operator, Report
from tensorize.report.traffic import Meter
from tensorize.sizes.tensors import symbols_in_shapes
from tensorize.support.errors import TensorizeError, UnboundError
from tensorize.targets.parse import parse_target
from tensorize.targets.target import Target
from tensorize.tir.dtypes import types_in


def check_targets(
    workload: Any,
    targets: Sequence[Any],
    policy: Policy,
    records: Callable[[str], Configs],
    **options: Any,
) -> list[Report]:
    """A report for each target. A suite's members share one.

    `records` gives a chip's tuned configurations, which may name another instruction.
    """
    ranges = parse_shapes(options.get("shapes"))[1]
    ends = {name: high for name, (_, high) in ranges.items() if high is not None}
    chosen = [parse_target(target) for target in targets]

    @functools.cache
    def found(assume: bool) -> list[tuple[Workload, Graph]]:
        members = load_workloads(workload, assume=assume, **options)
        return [(x, run(FIND, replace(lift(x), policy=policy), chosen[0])) for x in members]

    def report(target: Target) -> Report:
        configs = records(target.chip.identity)
        try:
            return _report(found(False), target, configs, ends)
        except UnboundError as error:  # say so, and report on assumed sizes
            try:
                fixed = _report(found(True), target, configs, {})
            except TensorizeError:
                raise error from None
            refusal = _refusal(found(True)[0][0], error)
            return replace(fixed, not_imported=fixed.not_imported or [refusal])

    return [report(target) for target in chosen]


def _likeness(kernel: Kernel, configs: Configs, target: Target) -> Hashable:
    """Writing takes long, and fixed extents decide neither a refusal nor an instruction. So one
    kernel answers for all that have its instructions and types, unless the chip has a choice.
    """
    types = types_in([stage.expressions for stage in kernel.stages])
    is_configured = kernel.mapping and configs.get(contraction_key(kernel))
    has_choice = kernel.mappings and target.chip.on_request
    if is_configured or has_choice or symbols_of(kernel) or any("float8" in x for x in types):
        return Signature(kernel)
    records = tuple(x.instruction and x.instruction.name for x in kernel.mappings)
    return kernel.kind, records, frozenset(types)


def _refusal(workload: Workload, error: TensorizeError) -> NotImported:
    return NotImported(workload.name, "", str(error), str(error))


def _report(
    members: list[tuple[Workload, Graph]], target: Target, configs: Configs, ends: Mapping[str, int]
) -> Report:
    workloads = [workload for workload, _ in members]
    symbols = symbols_in_shapes(spec for x in workloads for spec in x.inputs)
    sizes = {x: ends.get(x.name, x.typical) for x in symbols}
    meter = Meter(target.roofline, sizes)
    records: list[Configs] = [ChainMap(x.configs, configs) for x in workloads]  # type: ignore[arg-type]
    decided = [
        run(DECIDE, replace(graph, choices=Choices(tuned)), target)
        for (_, graph), tuned in zip(members, records, strict=True)
    ]
    blocks: list[Block] = []
    others: list[Operator] = []
    functions, refusals = [], [node for x in workloads for node in x.not_imported]
    for workload, graph, tuned in zip(workloads, decided, records, strict=True):
        program = program_of(workload, graph, target, ARRANGE)
        try:
            own = write(program, tuned, functools.partial(_likeness, configs=tuned, target=target))
        except TensorizeError as error:  # the decisions still say what there is to mend
            own, refusals = [], [*refusals, _refusal(workload, error)]
        functions += own
        parts, kernels = launched(program, own, meter)
        order = {x.origin: at for at, x in enumerate(parts_of(graph))}  # fusion moves them
        parts.sort(key=lambda part: order[part.origin])
        name: dict[str, Any] = {"source": workload.name} if len(members) > 1 else {}
        blocks += [replace(x, **name) for x in blocks_of(parts, meter)]
        others += [replace(x, **name) for x in kernels]
    total = sum(x.estimated_cost for x in blocks) + sum(x.estimated_cost for x in others) or 1
    assumed = {name: size for x in workloads for name, size in x.assumed.items()}
    report = Report(
        target=target.chip.name,
        precision=decided[0].policy.precision,
        unit=target.chip.strongest_unit and str(target.chip.strongest_unit),
        blocks=[replace(x, estimated_cost=x.estimated_cost / total) for x in blocks],
        not_imported=refusals,
        assumed=assumed | {x.name: size for x, size in sizes.items()},
        estimated_for=meter.roofline.product,
        other_operators=[replace(x, estimated_cost=x.estimated_cost / total) for x in others],
        instructions=instructions_in(functions),
    )
    return with_advice(report, [graph for _, graph in members], decided, target, meter)
