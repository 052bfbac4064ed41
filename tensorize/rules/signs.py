"""Give 8-bit operands the signs that the chip multiplies fastest.

VNNI takes unsigned by signed bytes, and Arm's dot product equal signs. A code moved by 128 has the
other sign, and `sum(a * b)` is `sum((a + 128) * b) - 128 * sum(b)` exactly.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.graph.fold import can_fold, fold_stage
from tensorize.graph.ir import Graph, Node, Stage
from tensorize.intrin.instruction import Instruction, Unit
from tensorize.rules.contraction import operands
from tensorize.sizes import typical
from tensorize.tir.dtypes import converted, exact_type, holds
from tensorize.tir.expressions import (
    Buffer,
    Expr,
    as_choice,
    cast,
    constant,
    dtype_of,
    extent_of,
    load,
    loads_in,
    new_buffer,
    rebuild,
    shape_of,
    vars_in,
)

OTHER = {"int8": "uint8", "uint8": "int8"}
# What is added to a code of this type to give it the other.
SHIFT = {"int8": 128, "uint8": -128}
# With fewer filters than this, a faster instruction does not pay for further passes.
FEWEST_COLUMNS = 16


def align_signs(graph: Graph, records: Sequence[Instruction]) -> None:
    """For products of a constant and a computed tensor, whose producer moves it at no cost."""
    made = {stage.output for stage in graph.stages}
    chosen = {x: sides for x in graph.stages if (sides := _sides_to_move(x, graph, made, records))}
    moves: dict[Buffer, Stage] = {}
    for stage, sides in chosen.items():
        for side in sides:
            (read,) = loads_in(operands(stage)[side])
            if read.source not in moves:
                moves[read.source] = move = _move(read.source, stage.source)
                if read.source in graph.constants:
                    fold_stage(move, graph)

    def moved_back(read: Expr) -> Expr:
        if read.source not in moves or read.source not in made:
            return read
        return _shifted(load(moves[read.source].output, read.indices))

    nodes: list[Node] = []
    for node in graph.nodes:
        if isinstance(node, Stage) and node in chosen:
            for side in chosen[node]:
                node = _with_side_moved(node, side, moves, graph, nodes)
        elif isinstance(node, Stage) and not node.origin and moves.keys() & set(node.reads):
            node = node.map_reads(moved_back)
        nodes.append(node)
        nodes += [replace(moves[x], source=node.source) for x in node.writes if x in moves]
    graph.nodes = nodes


def _sides_to_move(
    stage: Stage, graph: Graph, made: set[Buffer], records: Sequence[Instruction]
) -> list[int]:
    if not stage.is_product:
        return []
    pair = operands(stage)
    if dtype_of(pair[0]) != "int32" or not all(map(_is_codes, pair)):
        return []
    sources = [loads_in(x)[0].source for x in pair]
    data, weight = (1, 0) if sources[0] in graph.constants else (0, 1)
    if sources[data] not in made or sources[weight] not in graph.constants:
        return []
    columns = vars_in(pair[weight]) - vars_in(pair[data])
    if typical(extent_of(x for x in stage.axes if x.var in columns)) < FEWEST_COLUMNS:
        return []

    def speed(sides: list[int]) -> tuple[int, int]:
        types = [exact_type(x) for x in pair]
        a, b = (OTHER[types[x]] if x in sides else types[x] for x in (data, weight))
        fitting = [
            (x.unit.strength, 0 if x.unit is Unit.MATRIX else x.shape.n * x.shape.k)
            for x in records
            if x.c.dtype == "int32" and holds(x.a.dtype, a) and holds(x.b.dtype, b)
        ]
        return max(fitting, default=(-1, 0))

    # Of equals the first wins. Moving the constant costs sums of the data at run time.
    return max(([], [data], [weight], [data, weight]), key=speed)


def _is_codes(value: Expr) -> bool:
    """Whether it is one tensor of bytes, widened and perhaps padded with a byte."""
    reads = loads_in(value)
    if len(reads) != 1 or (dtype := dtype_of(reads[0])) not in OTHER:
        return False

    def is_plain(part: Expr) -> bool:
        if isinstance(part, tirx.Cast):
            return holds(dtype_of(part), dtype) and is_plain(part.value)
        if choice := as_choice(part):
            return all(map(is_plain, choice[1:]))
        return isinstance(part, TensorLoad | tirx.IntImm)

    return exact_type(value) == dtype and is_plain(value)


def _shifted(code: Expr) -> Expr:
    dtype = dtype_of(code)
    return cast(OTHER[dtype], cast("int32", code) + constant(SHIFT[dtype], "int32"))


def _move(buffer: Buffer, source: str) -> Stage:
    output = new_buffer(shape_of(buffer), OTHER[dtype_of(buffer)], buffer.name)
    return Stage.over(output, lambda at: _shifted(load(buffer, at)), source)


def _with_side_moved(
    stage: Stage, side: int, moves: dict[Buffer, Stage], graph: Graph, nodes: list[Node]
) -> Stage:
    """Appends the sums of the other operand to `nodes`, unless they are constant."""
    pair = list(operands(stage))
    dtype, other = exact_type(pair[side]), pair[1 - side]

    def moved(part: Expr) -> Expr:
        if isinstance(part, tirx.Cast):
            return moved(part.value)
        if choice := as_choice(part):
            return rebuild(part, [choice[0], *map(moved, choice[1:])])
        if isinstance(part, tirx.IntImm):
            return constant(int(part) + SHIFT[dtype], OTHER[dtype])
        return load(moves[part.source].output, part.indices)

    pair[side] = converted(moved(pair[side]), "int32")
    kept = [axis for axis in stage.axes if axis.var in vars_in(other)]
    sums = Stage.summing(other, kept, stage.reduced, "sums", stage.source)
    sums = replace(sums, value=sums.value * constant(SHIFT[dtype], "int32"))
    if can_fold(sums, graph):
        fold_stage(sums, graph)
    else:
        nodes.append(sums)
    return stage.with_total(stage.total - sums.written).with_reduction(term=tirx.Mul(*pair))
