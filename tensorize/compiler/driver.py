"""The stages in order. `check` and `compile` share the first, so they cannot disagree."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorize.compiler.attention import decide_attention
from tensorize.compiler.memory import Need, plan_memory
from tensorize.compiler.requests import settle
from tensorize.frontend.workload import Workload
from tensorize.graph.checks import add_checks
from tensorize.graph.crop import crop
from tensorize.graph.expressions import Buffer, Var, bytes_of, dtype_of, shape_of
from tensorize.graph.fold import fold
from tensorize.graph.fuse import fuse
from tensorize.graph.heads import join_heads
from tensorize.graph.ir import Graph, Opaque
from tensorize.graph.layout import choose_layouts, flatten
from tensorize.graph.lift import lift
from tensorize.graph.narrow import narrow
from tensorize.graph.quantised.scales import scale_on_load
from tensorize.graph.results import drop_final_copies
from tensorize.kernels.grouping import group
from tensorize.kernels.kernel import Code, Config, FusesAttention, Kernel, Scratch, Sizes
from tensorize.kernels.key import Signature, contraction_key
from tensorize.kernels.sized import at_typical_sizes, with_sizes
from tensorize.kernels.work import work_of
from tensorize.rules.contraction import normalise
from tensorize.rules.denormals import guard_denormals
from tensorize.rules.long_sums import split_long_sums
from tensorize.rules.mapping import Decision
from tensorize.rules.matcher import match
from tensorize.rules.policy import Policy
from tensorize.rules.siblings import merge_siblings
from tensorize.rules.winograd.choice import with_winograd
from tensorize.runtime.arena import laid_out
from tensorize.runtime.artifact import Artifact, Guard, Place, Plan, Step, Variation
from tensorize.sizes import NotFixedError, is_fixed, symbols_in
from tensorize.sizes.requirement import Requirement
from tensorize.sizes.tensors import TensorSpec
from tensorize.support import notes
from tensorize.support.errors import TensorizeError
from tensorize.targets.directives import decide_directives, with_directives_built
from tensorize.targets.target import Target

# Configurations by contraction key, best first.
Configs = Mapping[str, Sequence[Config]]


@dataclass(frozen=True, eq=False)
class Program:
    """A model cut into kernels for a target, with no configuration chosen yet."""

    target: Target
    # Flattened.
    graph: Graph
    kernels: Sequence[Kernel | Opaque]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    requirements: tuple[Requirement, ...] = ()


def analyse(
    workload: Workload, target: Target, policy: Policy
) -> tuple[Graph, dict[Var, Decision]]:
    return decide(graph_of(workload), target, policy)


def graph_of(workload: Workload) -> Graph:
    """The passes that depend on neither the target nor the policy."""
    graph = lift(workload)
    if not workload.not_imported:  # otherwise what feeds only those nodes would go unreported
        graph.remove_unused()
    add_checks(graph)
    fold(graph, keep_unused=bool(workload.not_imported))
    if not workload.not_imported:
        crop(graph)
    normalise(graph)
    return graph


def decide(graph: Graph, target: Target, policy: Policy) -> tuple[Graph, dict[Var, Decision]]:
    """Match on a copy, so that one graph serves several targets and policies."""
    graph = replace(
        graph, nodes=list(graph.nodes), constants=dict(graph.constants), checks=list(graph.checks)
    )
    decisions = with_winograd(graph, match(graph, target.chip, policy), policy)
    if target.chip.scales_on_load:
        scale_on_load(graph, {total for total, x in decisions.items() if x.mapping})
    decisions |= decide_attention(graph, decisions, target, policy)
    if target.chip.flushes_bfloat16:
        guard_denormals(graph, decisions, policy)
    decisions |= split_long_sums(graph, decisions)
    return graph, decisions | decide_directives(graph, target.chip, policy)


def prepare(workload: Workload, target: Target, policy: Policy) -> Program:
    if workload.not_imported:
        first, *others = workload.not_imported
        more = f" `tensorize check` lists the {len(others)} other such nodes." if others else ""
        raise TensorizeError(first.message + more)
    graph, decisions = analyse(workload, target, policy)
    outputs = tuple(TensorSpec(name, shape_of(b), dtype_of(b)) for name, b in graph.outputs.items())
    inputs = tuple(replace(x, index_limit=_index_limit(x, graph)) for x in workload.inputs)
    graph, kernels = cut(graph, decisions)
    return Program(target, graph, settle(kernels, target), inputs, outputs, workload.requirements)


def cut(graph: Graph, decisions: Mapping[Var, Decision]) -> tuple[Graph, list[Kernel | Opaque]]:
    """The flattened graph, and its kernels in the order of their launches."""
    fuse(graph)
    join_heads(graph)
    decisions = merge_siblings(graph, decisions)
    tiles = {total: x.mapping.instruction for total, x in decisions.items() if x.mapping}
    narrow(graph, {total: (x.a.dtype, x.b.dtype) for total, x in tiles.items() if x})
    columns = {total: x.mapping.roles.n for total, x in decisions.items() if x.mapping}
    graph = flatten(graph, choose_layouts(graph, columns))
    drop_final_copies(graph)
    return graph, group(graph, decisions)


def _index_limit(spec: TensorSpec, graph: Graph) -> int | None:
    limits = [x.limit for x in graph.checks if x.limit and spec.name in x.inputs]
    limits = [x if is_fixed(x) else 1 for x in limits]
    return min(limits) if limits and "int" in spec.dtype else spec.index_limit


def choose_config(target: Target, kernel: Kernel, configs: Configs) -> Config | None:
    """The best record that is valid for this kernel, or else the default."""
    if kernel.mapping is None:
        return None
    space = target.space(at_typical_sizes(kernel))
    key = contraction_key(kernel)
    for config in configs.get(key, ()):
        with suppress(KeyError, TypeError, ValueError):
            if valid := space.normalise(config):
                return valid
        notes.warn(
            f"Skipped the tuning record {dict(config)} for {key}: it does not apply to "
            f"{kernel.stages[-1].source}. Tune again to replace it."
        )
    return space.default


def generate(target: Target, kernel: Kernel, configs: Configs) -> Code:
    if kernel.attention:
        assert isinstance(target, FusesAttention)
        return target.generate_attention(kernel.attention)
    return target.generate(kernel, choose_config(target, kernel, configs))


def build(
    program: Program, configs: Configs, emit: bool = False
) -> tuple[Artifact, Mapping[str, bytes]]:
    """The artifact, whose steps are the program's kernels, and the files that `--emit` writes."""
    target, graph = program.target, program.graph
    functions: dict[str, Any] = {}
    made: dict[Hashable, tuple[str, Code, Kernel | Opaque]] = {}
    symbols, needs, records = [], [], []
    sizes = tuple(sorted(symbols_in(n for x in program.inputs for n in x.shape), key=str))
    for kernel in program.kernels:
        signature = kernel if isinstance(kernel, Opaque) else Signature(kernel)
        if signature not in made:
            if isinstance(kernel, Opaque):
                node, directed = with_directives_built(kernel, target)
                code, kind = target.generate_opaque(node), "function"
                records += directed
            else:
                try:
                    code = generate(target, kernel, configs)
                except NotFixedError as error:
                    what = f"On {target.chip.name}, {_source(kernel)}"
                    raise NotFixedError(error.size, what) from error
                code = with_sizes(code, sizes) if sizes else code
                kind = kernel.kind
            symbol = f"{kind}_{len(functions)}"
            functions[symbol], made[signature] = code.function, (symbol, code, kernel)
        symbol, code, template = made[signature]
        symbols.append(symbol)
        needs.append(_needs(symbol, code, _buffers(template), _buffers(kernel), graph))
    fixed = {b: Place("input", at, bytes_of(b)) for at, b in enumerate(graph.inputs.values())}
    fixed |= {b: Place("output", at, bytes_of(b)) for at, b in enumerate(graph.outputs.values())}
    fixed[Sizes()] = Place("input", len(graph.inputs), 4 * len(sizes))
    memory = plan_memory(needs, fixed)
    steps = tuple(
        Step(symbol, tuple(memory.places[need.name] for need in arguments), _source(kernel))
        for symbol, arguments, kernel in zip(symbols, needs, program.kernels, strict=True)
    )
    built = target.build(functions, steps, emit)
    for _, code, kernel in made.values():
        mappings = kernel.mappings if isinstance(kernel, Kernel) else ()
        records += [code.instruction or x.instruction for x in mappings if x.instruction]
    work = {symbol: work_of(kernel, code) for symbol, code, kernel in made.values()}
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
        instructions=tuple(sorted({record.name for record in records})),
        facts={**built.facts, "work": work},
    )
    blocks = {symbol: code.blocks for symbol, code, _ in made.values() if code.blocks}
    variation = Variation(sizes, program.requirements, blocks)
    plan = replace(plan, variation=variation) if sizes else laid_out(plan)
    artifact = Artifact(plan, memory.weights, built.files)
    return artifact, {**built.listings, **built.exports(artifact)}


def _buffers(kernel: Kernel | Opaque) -> Sequence[Buffer]:
    return kernel.arguments if isinstance(kernel, Opaque) else kernel.parameters


def _source(kernel: Kernel | Opaque) -> str:
    return kernel.source if isinstance(kernel, Opaque) else kernel.stages[-1].source


def _needs(
    symbol: str, code: Code, template: Sequence[Buffer], buffers: Sequence[Buffer], graph: Graph
) -> list[Need]:
    """The code was made for the `template` buffers, and this step runs it on `buffers`."""
    pairs = [(t, b) for t, b in zip(template, buffers, strict=True) if b in graph.constants]
    constants = {theirs: graph.constants[ours] for theirs, ours in pairs}
    needs = []
    for at, argument in enumerate(code.arguments):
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
            name = (symbol, at, *(ours for _, ours in pairs))
            needs.append(Need(name, argument.nbytes, functools.partial(argument.pack, constants)))
    return needs


def _copy_bytes(array: np.ndarray, into: np.ndarray) -> None:
    into[:] = array.view(np.uint8)
