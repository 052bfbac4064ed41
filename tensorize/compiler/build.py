"""From a program to its artifact: the kernels' code, their memory, and the launch plan."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tensorize.compiler.code import Configs, Function, instructions_in, write
from tensorize.compiler.memory import Need, plan_memory
from tensorize.compiler.program import Program
from tensorize.frontend.quantised import Constant
from tensorize.graph.ir import Graph, Opaque
from tensorize.kernels.kernel import Kernel, Scratch, Sizes
from tensorize.kernels.work import work_of
from tensorize.runtime.arena import laid_out
from tensorize.runtime.artifact import Artifact, Guard, Place, Plan, Step, Variation
from tensorize.tir.expressions import Buffer, bytes_of


def build(
    program: Program, configs: Configs, emit: bool = False
) -> tuple[Artifact, Mapping[str, bytes]]:
    """The artifact, whose steps are the program's kernels, and the files that `--emit` writes."""
    target, graph, sizes = program.target, program.graph, program.symbols
    launches = list(zip(write(program, configs), program.kernels, strict=True))
    functions = {function.symbol: function for function, _ in launches}
    needs = [_needs(function, kernel, graph) for function, kernel in launches]
    fixed: dict[Hashable, Place] = {Sizes(): Place("input", len(graph.inputs), 4 * len(sizes))}
    fixed |= {b: Place("input", at, bytes_of(b)) for at, b in enumerate(graph.inputs.values())}
    fixed |= {b: Place("output", at, bytes_of(b)) for at, b in enumerate(graph.outputs.values())}
    memory = plan_memory(needs, fixed)
    steps = tuple(
        Step(function.symbol, tuple(memory.places[x.name] for x in arguments), kernel.source)
        for (function, kernel), arguments in zip(launches, needs, strict=True)
    )
    built = target.build({name: x.code.function for name, x in functions.items()}, steps, emit)
    work = {name: work_of(x.template, x.code) for name, x in functions.items()}
    plan = Plan(
        target=target.chip.name,
        executor=target.executor,
        inputs=program.inputs,
        outputs=program.outputs,
        arena_bytes=0,
        steps=steps,
        guards=tuple(
            Guard(memory.places[x.result].at, x.source, x.limit, x.inputs) for x in graph.checks
        ),
        instructions=tuple(instructions_in(functions.values())),
        facts={**built.facts, "work": work},
    )
    blocks = {name: x.code.blocks for name, x in functions.items() if x.code.blocks}
    variation = Variation(sizes, program.requirements, blocks)
    plan = replace(plan, variation=variation) if sizes else laid_out(plan)
    artifact = Artifact(plan, memory.weights, built.files)
    return artifact, {**built.listings, **built.exports(artifact)}


def _buffers(kernel: Kernel | Opaque) -> Sequence[Buffer]:
    return kernel.arguments if isinstance(kernel, Opaque) else kernel.parameters


def _needs(function: Function, kernel: Kernel | Opaque, graph: Graph) -> list[Need]:
    """The code was written for its template's buffers, and this step runs it on the kernel's."""
    template, buffers = _buffers(function.template), _buffers(kernel)
    pairs = [(t, b) for t, b in zip(template, buffers, strict=True) if b in graph.constants]
    constants = {theirs: graph.constants[ours] for theirs, ours in pairs}
    needs = []
    for at, argument in enumerate(function.code.arguments):
        if isinstance(argument, Scratch):
            needs.append(Need(object(), argument.nbytes))
        elif isinstance(argument, Sizes):
            needs.append(Need(argument, 0))
        elif isinstance(argument, int):
            buffer = buffers[argument]
            array = graph.constants.get(buffer)
            fill = None if array is None else functools.partial(_copy_bytes, array)
            needs.append(Need(buffer, bytes_of(buffer), fill))
        else:
            name = (function.symbol, at, *(ours for _, ours in pairs))
            needs.append(Need(name, argument.nbytes, functools.partial(argument.pack, constants)))
    return needs


def _copy_bytes(array: Constant, into: np.ndarray) -> None:
    into[:] = np.asarray(array).reshape(-1).view(np.uint8)
