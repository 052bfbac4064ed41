"""The exact sums of one block, for a tile of rows and columns, on each kind of instruction."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tvm import tirx

from tensorize.intrin.arm.emitters import OuterProduct
from tensorize.intrin.arm.routine import Arguments, Routine, Transpose
from tensorize.intrin.arm.tensorir import call_routine
from tensorize.intrin.instruction import Instruction, Shape, register_with_tvm
from tensorize.intrin.x86.emitters import BytePairCall
from tensorize.kernels.cpu.blocks.rows import Rows
from tensorize.kernels.cpu.whole_vectors import filled, get, named, put, viewed
from tensorize.rules.blocks import takes_codes_in_a
from tensorize.tir.expressions import Buffer, Expr, index, size_of

# A row of the tile, the first of a vector's columns, and their sums.
Sums = Iterator[tuple[int | Expr, int, Expr]]


def in_registers(
    a: Rows,
    first_row: Expr,
    block: Expr,
    rows: int,
    codes: Sequence[Sequence[Expr]],
    starts_from_sums: bool,
) -> Sums:
    """`codes` has, for each step, the vectors of weights."""
    writer, plan, record, lanes = a.writer, a.plan, a.plan.mapping.dot, a.plan.lanes
    emit, columns = record.emit, range(0, len(codes[0]) * lanes, lanes)
    zero = filled(0, "int32", lanes)
    sums = {
        (i, j): a.sum(first_row + i, block) if starts_from_sums else zero
        for i in range(rows)
        for j in columns
    }
    narrow: dict[tuple[int, int], Expr] = {}
    for step in range(plan.steps):
        weights = {j: named(writer, codes[step][j // lanes]) for j in columns}
        for i in range(rows):
            word = named(writer, a.word(first_row + i, block, step))
            for j in columns:
                pair = _operands(record, word, weights[j])
                if not isinstance(emit, BytePairCall):
                    sums[i, j] = named(writer, emit.update(*pair, sums[i, j]))  # type: ignore[attr-defined]
                    continue
                more = emit.narrow_sums(*pair)
                narrow[i, j] = named(writer, narrow[i, j] + more if (i, j) in narrow else more)
                if (step + 1) % emit.most_narrow_sums == 0 or step + 1 == plan.steps:
                    sums[i, j] = named(writer, emit.widened(narrow.pop((i, j)), sums[i, j]))
    return ((i, j, value) for (i, j), value in sums.items())


def _operands(record: Instruction, row: Expr, weights: Expr) -> list[Expr]:
    pair = (weights, row) if takes_codes_in_a(record) else (row, weights)
    count = record.shape.n * record.shape.k
    sides = zip(pair, (record.a, record.b), strict=True)
    return [viewed(words, operand.staged_dtype, count) for words, operand in sides]


def in_memory(a: Rows, first_row: Expr, block: Expr, panel: Buffer, starts_from_sums: bool) -> Sums:
    writer, plan, lanes = a.writer, a.plan, a.plan.lanes
    tile = writer.allocate([plan.rows * plan.columns], "int32", "sums", on_stack=True)
    is_streaming = isinstance(plan.record.emit, OuterProduct)
    (_streaming if is_streaming else _grid)(a, first_row, block, panel, tile)
    with writer.loop(plan.rows, name="row") as i:
        for j in range(0, plan.columns, lanes):
            sums = get(writer, tile, i * plan.columns + j, lanes)
            yield i, j, sums + a.sum(first_row + i, block) if starts_from_sums else sums


def _grid(a: Rows, first_row: Expr, block: Expr, panel: Buffer, tile: Buffer) -> None:
    writer, plan, record = a.writer, a.plan, a.plan.record
    step, depth, length = record.shape, record.b.word_bytes, 4 * plan.padded_steps
    for at in range(0, size_of(tile), plan.lanes):
        put(writer, tile, at, filled(0, "int32", plan.lanes))
    row_bytes = plan.blocks * length
    rows = writer.alias(a.words, [4 * size_of(a.words) // row_bytes, row_bytes], record.a.dtype)
    shape = [4 * size_of(panel) // (plan.columns * depth), plan.columns, depth]
    columns = writer.alias(panel, shape, record.b.dtype)
    sums = writer.alias(tile, [plan.rows, plan.columns], "int32")
    count = Shape(plan.rows // step.m, plan.columns // step.n, length // step.k)
    corners = [
        (rows, [first_row, block * length]),
        (columns, [block * (plan.mapping.block // depth), index(0), index(0)]),
        (sums, [index(0), index(0)]),
    ]
    writer.tile(register_with_tvm(record, count), corners)


def _streaming(a: Rows, first_row: Expr, block: Expr, panel: Buffer, tile: Buffer) -> None:
    writer, plan, record = a.writer, a.plan, a.plan.record
    assert isinstance(record.emit, OuterProduct)
    needs = tuple(sorted(record.needs))
    routine = Routine(record.emit.mnemonic, 1, 4, needs, 2, 2, plan.steps, Transpose.AHEAD)
    workspace = writer.allocate([routine.workspace_bytes_per_step * plan.steps], "uint8", "a", True)

    def address(buffer: Buffer, at: int | Expr) -> Expr:
        return tirx.address_of(get(writer, buffer, at))

    arguments = Arguments(
        a=address(a.words, a.number(first_row, block) * plan.steps),
        a_stride=4 * plan.blocks * plan.steps,
        b=address(panel, block * plan.steps * plan.columns),
        b_stride=4 * plan.columns,
        c=address(tile, 0),
        c_stride=4 * plan.columns,
        m=plan.rows,
        n=plan.columns,
        panel_columns=plan.columns,
        panel_stride=0,
        workspace=address(workspace, 0),
    )
    writer.emit(call_routine(routine, arguments, []))
