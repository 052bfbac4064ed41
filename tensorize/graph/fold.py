"""Fold constants, and move every view into the stages that read it.

A view only moves, pads or converts elements: a reshape, a transposition, a slice, a cast.
"""

from collections import ChainMap
from dataclasses import replace

import numpy as np
from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.frontend.limits import MOST_COMPUTED_BYTES
from tensorize.graph.evaluate import evaluate_stage
from tensorize.graph.ir import Control, Graph, Node, Recipe, Stage
from tensorize.graph.quantised.recognise import as_quantised
from tensorize.graph.reads import inline
from tensorize.sizes import is_fixed
from tensorize.support.integers import NO_FAULT
from tensorize.tir.dtypes import is_quantised, literal
from tensorize.tir.expressions import (
    Buffer,
    Expr,
    as_choice,
    bytes_of,
    dtype_of,
    is_float,
    is_index_condition,
    is_zero,
    loads_in,
    node_count,
    size_of,
    sizes_in,
    vars_in,
)

# NumPy holds every term of a reduction at once, so larger ones are left for run time.
LARGEST_FOLDED_REDUCTION = 1 << 24
# Reshapes between transpositions do not cancel, and each multiplies the size of an index.
LONGEST_VIEW = 400


def fold(graph: Graph) -> None:
    views: dict[Buffer, Stage] = {}
    results, checks = graph.results, {check.result: check for check in graph.checks}
    passed = {x for node in graph.nodes if isinstance(node, Control) for x in node.reads}
    nodes: list[Node] = []
    for node in graph.nodes:
        if isinstance(node, Control):
            node = _with_constants_inside(node, graph)
        elif isinstance(node, Stage):
            node = with_scalars_in_place(inline(node, views), graph).simplified()
            if node.output not in results:
                is_view = not node.reduction and _is_view(node.value) and _is_short(node.value)
                is_view &= not (node.output in passed and can_fold(node, graph))
                if is_view and not _quantises(node, graph):
                    views[node.output] = node
                elif can_fold(node, graph):
                    fold_stage(node, graph)
                    continue
            elif node.output in checks and _always_passes(node, graph):
                graph.checks.remove(checks[node.output])
                continue
        nodes.append(node)
    graph.nodes = nodes
    graph.remove_unused()


def _with_constants_inside(node: Control, graph: Graph) -> Control:
    """A body's kernels can then pack them."""
    read = {name for body in node.bodies for name in body.inputs}
    known = {
        name: graph.constants[x]
        for name, x in node.arguments.items()
        if name in read and x in graph.constants
    }

    def knowing(body: Graph) -> Graph:
        constants = {x: known[name] for name, x in body.inputs.items() if name in known}
        inputs = {name: x for name, x in body.inputs.items() if name not in known}
        return replace(body, inputs=inputs, constants=body.constants | constants)

    arguments = {name: x for name, x in node.arguments.items() if name not in known}
    return replace(node, arguments=arguments).with_bodies(knowing)


def fold_stage(stage: Stage, graph: Graph) -> None:
    """Make its result a constant. Note how, since a formula may serve a kernel better."""
    graph.constants[stage.output] = values = evaluate_stage(stage, graph.constants)
    earlier = [graph.recipes[x] for x in stage.reads if x in graph.recipes]
    if stage.reduction or not all(isinstance(at, tirx.Var | tirx.IntImm) for at in stage.indices):
        return
    opened = inline(stage, {x.stage.output: x.stage for x in earlier})
    if not is_quantised(dtype_of(stage.output)) and _is_short(opened.value):
        known = ChainMap(graph.constants, *(x.constants for x in earlier))
        graph.recipes[stage.output] = recipe = Recipe(opened, {x: known[x] for x in opened.reads})
        graph.constants[stage.output] = as_quantised(recipe, values)


def with_scalars_in_place(stage: Stage, graph: Graph) -> Stage:
    def place(read: Expr) -> Expr:
        array, dtype = graph.constants.get(read.source), dtype_of(read)
        if array is None or array.size != 1 or dtype == "uint64":
            return read
        return literal(np.asarray(array), dtype)

    has_any = any(graph.constants[x].size == 1 for x in stage.reads if x in graph.constants)
    return stage.map_reads(place) if has_any else stage


def _is_short(value: Expr) -> bool:
    return node_count(value) <= LONGEST_VIEW


def _is_view(value: Expr) -> bool:
    if isinstance(value, tirx.Cast):
        return _is_view(value.value)
    if choice := as_choice(value):
        condition, *branches = choice
        fills = [branch for branch in branches if not vars_in(branch)]
        # Kernels read zeros for nothing. Codes that are padded with a zero point are worth a copy,
        # whose windows can be read where they lie; nvcc 13.0 also crashes on the other form.
        is_codes = dtype_of(value) in ("int8", "uint8")
        pads = bool(fills) and (not is_codes or all(map(is_zero, fills)))
        return pads and is_index_condition(condition) and all(map(_is_view, branches))
    if isinstance(value, TensorLoad):
        return not loads_in(value.indices)
    return isinstance(value, tirx.IntImm | tirx.FloatImm)


def _quantises(stage: Stage, graph: Graph) -> bool:
    """Whether it makes bytes of computed floats. As a view, it would leave those in memory."""
    computed = (x for x in stage.reads if x not in graph.inputs.values())
    is_bytes = dtype_of(stage.output) in ("int8", "uint8")
    return is_bytes and any(is_float(dtype_of(x)) for x in computed)


def can_fold(stage: Stage, graph: Graph) -> bool:
    if not all(buffer in graph.constants for buffer in stage.reads):
        return False
    if not is_fixed(stage.points) or sizes_in(stage.expressions):
        return False
    small = stage.reduction is None or stage.points <= LARGEST_FOLDED_REDUCTION
    # The sums that zero points need are no larger than the weights, however large those are.
    small |= any(is_quantised(dtype_of(x)) and stage.points <= size_of(x) for x in stage.reads)
    return small and bytes_of(stage.output) <= MOST_COMPUTED_BYTES


def _always_passes(check: Stage, graph: Graph) -> bool:
    return can_fold(check, graph) and int(evaluate_stage(check, graph.constants)) == NO_FAULT
