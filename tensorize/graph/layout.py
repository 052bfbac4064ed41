"""Choose which dimension of each tensor is innermost, and flatten every access to match.

A contraction writes vectors along n, so that dimension goes last: a convolution's result is
channels-last, which is also how the next one reads best. Other stages follow their main input.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.frontend.quantised import Constant, Quantised
from tensorize.graph.ir import Control, Graph, Node, Opaque, Stage
from tensorize.graph.tables import looked_up
from tensorize.sizes import typical
from tensorize.tir.expressions import (
    Buffer,
    Expr,
    Var,
    dtype_of,
    extent_of,
    load,
    loads_in,
    new_buffer,
    ravel,
    rewrite,
    shape_of,
    size_of,
    vars_in,
)
from tensorize.tir.functions import with_functions_defined
from tensorize.tir.storage import in_storage_types, storage_type, stored


def lay_out(graph: Graph) -> None:
    flatten(graph, _choose_layouts(graph))


def _choose_layouts(graph: Graph) -> dict[Buffer, int]:
    """The dimension to move last, for each tensor that has one."""
    fixed = graph.results | set(graph.inputs.values())
    fixed.update(b for node in graph.nodes if not isinstance(node, Stage) for b in node.reads)
    fixed.update(looked_up(graph))
    innermost: dict[Buffer, int] = {}

    def placed(stage: Stage) -> list[Stage]:
        if stage.mapping:
            stages = _with_gather_transposed(stage, graph, innermost)
            lanes = {axis.var for axis in stage.mapping.roles.n[-1:]}
        else:
            stages, lanes = [stage], _contiguous_axes(stage, graph, innermost)
        if stage.output not in fixed:
            _move_last(innermost, stage.written, lanes)
        if not stage.mapping and (stage.output in innermost or _has_window(stage)):
            for read in loads_in(stage.expressions):
                if read.source in graph.constants and read.source not in fixed:
                    _move_last(innermost, read, lanes)
                    fixed.add(read.source)
        return stages

    graph.rewrite(placed)
    return innermost


def _move_last(innermost: dict[Buffer, int], access: Expr, lanes: set[Var]) -> None:
    using = [d for d, position in enumerate(access.indices) if vars_in(position) & lanes]
    if using and any(n != 1 for n in shape_of(access.source)[using[-1] + 1 :]):
        innermost[access.source] = using[-1]


def _innermost_index(read: Expr, innermost: Mapping[Buffer, int]) -> Expr | None:
    long = [d for d, n in enumerate(shape_of(read.source)) if n != 1]
    return read.indices[innermost.get(read.source, long[-1])] if long else None


def _contiguous_axes(stage: Stage, graph: Graph, innermost: Mapping[Buffer, int]) -> set[Var]:
    """The axes along which the largest input is contiguous, if its layout was changed.

    A window also follows an input that was written channels-last and is read through a view.
    """
    reads = [x for x in loads_in(stage.expressions) if x.source not in graph.constants]
    if not reads:
        return set()
    main = max(reads, key=lambda x: (typical(size_of(x.source)), x.source in innermost))
    last = set() if (at := _innermost_index(main, innermost)) is None else vars_in(at)
    follows = main.source in innermost or (_has_window(stage) and not last & _reducing(stage))
    return last if follows else set()


def _reducing(stage: Stage) -> set[Var]:
    return {axis.var for axis in stage.reduced}


def _has_window(stage: Stage) -> bool:
    """Whether some index joins a reduced axis to one of the result's."""
    if stage.reduction is None:
        return False
    indices = (at for read in loads_in(stage.term) for at in read.indices)
    kept, reducing = {axis.var for axis in stage.axes}, _reducing(stage)
    return any(used & kept and used & reducing for used in map(vars_in, indices))


def _with_gather_transposed(
    stage: Stage, graph: Graph, innermost: dict[Buffer, int]
) -> list[Stage]:
    """Give a sliding window that would be gathered element by element a channels-last copy."""
    operand = stage.term.a
    reads = loads_in(operand)
    if len(reads) != 1 or reads[0].source in graph.constants:
        return [stage]
    (read,) = reads
    reducing = _reducing(stage)
    gathered = extent_of(axis for axis in stage.all_axes if axis.var in vars_in(operand))
    last = _innermost_index(read, innermost)
    channels = [d for d, used in enumerate(map(vars_in, read.indices)) if used and used <= reducing]
    is_reread = typical(gathered - 2 * size_of(read.source)) >= 0
    if not channels or not is_reread or vars_in(last) <= reducing:
        return [stage]
    copy = Stage.copy(read.source, read.source.name, stage.source)
    innermost[copy.output] = max(channels, key=lambda d: typical(shape_of(read.source)[d]))
    moved = rewrite(operand, TensorLoad, lambda x: load(copy.output, x.indices))
    return [copy, stage.with_reduction(term=tirx.Mul(moved, stage.term.b))]


def flatten(graph: Graph, innermost: Mapping[Buffer, int]) -> None:
    """Make every buffer one-dimensional, and of its storage type."""
    flat: dict[Buffer, Buffer] = {}

    def buffer(old: Buffer) -> Buffer:
        if old not in flat:
            flat[old] = new_buffer([size_of(old)], storage_type(dtype_of(old)), old.name)
        return flat[old]

    def order(old: Buffer) -> list[int]:
        return sorted(range(len(shape_of(old))), key=lambda d: d == innermost.get(old))

    def address(old: Buffer, indices: Sequence[Expr]) -> Expr:
        shape, dimensions = shape_of(old), order(old)
        return ravel([indices[d] for d in dimensions], [shape[d] for d in dimensions])

    def lower(expr: Expr) -> Expr:
        flat = in_storage_types(expr, lambda old, at: load(buffer(old), [address(old, at)]))
        return with_functions_defined(flat)

    def node(old: Node) -> Node:
        if isinstance(old, Control):
            return old.with_buffers(buffer)
        if isinstance(old, Opaque):
            return replace(
                old,
                arguments=tuple(map(buffer, old.arguments)),
                writes=[buffer(x) for x in old.writes],
                initial={buffer(x): buffer(y) for x, y in old.initial.items()},
            )
        stage = old.map(lower)
        return replace(
            stage,
            output=buffer(old.output),
            indices=(address(old.output, old.indices),),
            value=stored(stage.value, dtype_of(old.output)),
        ).simplified()

    def contents(old: Buffer) -> Constant:
        laid_out = graph.constants[old].transpose(order(old))
        if isinstance(laid_out, Quantised):  # its groups need its dimensions
            return laid_out
        return np.ascontiguousarray(laid_out).reshape(-1).view(storage_type(dtype_of(old)))

    graph.inputs = {name: buffer(x) for name, x in graph.inputs.items()}
    graph.outputs = {name: buffer(x) for name, x in graph.outputs.items()}
    graph.constants = {buffer(x): contents(x) for x in graph.constants}
    graph.nodes = [node(x) for x in graph.nodes]
    graph.checks = [replace(check, result=buffer(check.result)) for check in graph.checks]
    graph.recipes = {}
