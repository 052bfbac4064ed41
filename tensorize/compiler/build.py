"""From a program to its artifact: the kernels' code, their memory, and the launch plan."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import tirx

from tensorize.compiler.code import Configs, Function, instructions_in, write
from tensorize.compiler.memory import Need, plan_memory
from tensorize.compiler.program import Program
from tensorize.frontend.quantised import Constant
from tensorize.graph.ir import Check, Opaque
from tensorize.kernels.grouping import buffers_of
from tensorize.kernels.kernel import Kernel, Scratch, Sizes
from tensorize.kernels.work import work_of
from tensorize.runtime.artifact import Artifact, Plan, Variation
from tensorize.runtime.flow import STOP_WORDS, Flow
from tensorize.runtime.layout import laid_out
from tensorize.runtime.steps import Guard, Let, Place, Step, items_in
from tensorize.sizes.tensors import symbols_in_shapes
from tensorize.tir.expressions import Buffer, bytes_of


def build(
    program: Program, configs: Configs, emit: bool = False
) -> tuple[Artifact, Mapping[str, bytes]]:
    """The artifact, whose steps are the program's kernels, and the files that `--emit` writes."""
    target, graph, schedule = program.target, program.graph, program.schedule
    launches = list(zip(write(program, configs), program.kernels, strict=True))
    functions = {function.symbol: function for function, _ in launches}
    needs = [_needs(function, kernel, program) for function, kernel in launches]
    values: list[Any] = [x.value for x in items_in(schedule.block) if isinstance(x, Let)]
    read = [_need(x, program) for x in values if tirx.is_buffer_var(x)]
    fixed = _fixed_places(program)
    memory = plan_memory([*needs, read], fixed)
    steps = tuple(
        Step(function.symbol, tuple(map(memory.place_of, arguments)), kernel.source)
        for (function, kernel), arguments in zip(launches, needs, strict=True)
    )

    def placed(item: Any) -> Any:
        if isinstance(item, Check):
            return Guard(memory.places[item.result].at, item.source, item.limit, item.inputs)
        is_read = isinstance(item, Let) and tirx.is_buffer_var(item.value)
        return item._replace(value=memory.place_of(_need(item.value, program))) if is_read else item

    flow = None
    if not schedule.is_straight:
        flow = Flow(program.symbols, schedule.block, fixed[Sizes()]).with_checks(placed)
    built = target.build({n: x.code.function for n, x in functions.items()}, steps, emit)
    facts = {**built.facts, "work": {n: work_of(x.template, x.code) for n, x in functions.items()}}
    plan = Plan(
        target=target.chip.name,
        executor=target.executor,
        inputs=program.inputs,
        outputs=program.outputs,
        arena_bytes=0,
        steps=steps,
        guards=tuple(map(placed, graph.checks)),
        instructions=tuple(instructions_in(functions.values())),
        facts=facts | ({"loops_on_data": True} if schedule.is_open_ended else {}),
        flow=flow,
    )
    blocks = {name: x.code.blocks for name, x in functions.items() if x.code.blocks}
    variation = Variation(tuple(symbols_in_shapes(program.inputs)), program.requirements, blocks)
    plan = replace(plan, variation=variation) if program.symbols or flow else laid_out(plan)
    artifact = Artifact(plan, memory.weights, {**built.files, **program.attachments})
    return artifact, {**built.listings, **built.exports(artifact)}


def _fixed_places(program: Program) -> dict[Hashable, Place]:
    """Those of the inputs, the outputs, the table of sizes and the state."""
    graph, count = program.graph, len(program.symbols)
    words = count if program.schedule.is_straight else 2 * count + STOP_WORDS
    fixed: dict[Hashable, Place] = {Sizes(): Place("input", len(graph.inputs), 4 * words)}
    fixed |= {b: Place("input", at, bytes_of(b)) for at, b in enumerate(graph.inputs.values())}
    fixed |= {b: Place("output", at, bytes_of(b)) for at, b in enumerate(graph.outputs.values())}
    state = enumerate(program.schedule.state.values())
    return fixed | {b: Place("state", at, bytes_of(b)) for at, b in state}


def _need(buffer: Buffer, program: Program) -> Need:
    array = program.graph.constants.get(home := program.schedule.home_of(buffer))
    fill = None if array is None else functools.partial(_copy_bytes, array)
    return Need(home, bytes_of(buffer), fill)


def _needs(function: Function, kernel: Kernel | Opaque, program: Program) -> list[Need]:
    """The code was written for its template's buffers, and this step runs it on the kernel's."""
    template, buffers, graph = buffers_of(function.template), buffers_of(kernel), program.graph
    pairs = [(t, b) for t, b in zip(template, buffers, strict=True) if b in graph.constants]
    constants = {theirs: graph.constants[ours] for theirs, ours in pairs}
    needs = []
    for at, argument in enumerate(function.code.arguments):
        if isinstance(argument, Scratch):
            needs.append(Need(object(), argument.nbytes))
        elif isinstance(argument, Sizes):
            needs.append(Need(argument))
        elif isinstance(argument, int):
            needs.append(_need(buffers[argument], program))
        else:
            name = (function.symbol, at, *(ours for _, ours in pairs))
            needs.append(Need(name, argument.nbytes, functools.partial(argument.pack, constants)))
    return needs


def _copy_bytes(array: Constant, into: np.ndarray) -> None:
    into[:] = np.asarray(array).reshape(-1).view(np.uint8)
