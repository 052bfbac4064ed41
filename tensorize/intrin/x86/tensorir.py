"""The TensorIR of x86 instructions, derived from their records."""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from typing import Any

from tvm import tirx

from tensorize.intrin.description import describe, function_over, parameters
from tensorize.intrin.instruction import Instruction, Shape
from tensorize.support.host import AMX_PERMISSION
from tensorize.tir.expressions import Buffer, Expr, index, load, new_buffer
from tensorize.tir.indices import ramp
from tensorize.workarounds.bfloat_intrinsics import with_wrappers

AMX_TILES, AMX_ROWS, AMX_ROW_BYTES = 8, 16, 64


def define_vector(
    instruction: Instruction,
    update: Callable[[Expr, Expr, Expr], Expr],
    sums_in: str = "global",
    is_turned: bool = False,
) -> tuple[Any, Any]:
    """`C[n] += A[k] * B[n, k]`; where k is 1, `C[n] += A[0] * B[n]`."""
    _, n, k = instruction.shape
    shapes = [[k], [n, k] if k > 1 else [n], [n]]
    form = sums_in, is_turned
    if k > 1:
        description = describe(
            instruction, shapes, [n], [k], lambda j, r: ([r], [j, r], [j]), *form
        )
    else:
        description = describe(
            instruction, shapes, [n], [], lambda j: ([index(0)], [j], [j]), *form
        )
    a, b, c = parameters(instruction, shapes, sums_in=sums_in)

    def vector(buffer: Buffer, lanes: int) -> Expr:
        outer = [0] * (len(buffer.shape) - 1)
        return load(buffer, [*outer, ramp(0, lanes) if lanes > 1 else 0])

    columns, row = vector(b, n * k), vector(a, k)
    if k > 1:
        rows = tirx.reinterpret(columns.ty, tirx.Broadcast(tirx.reinterpret("int32", row), n))
    else:
        rows = tirx.Broadcast(row, n)
    total = vector(c, n)
    store = tirx.BufferStore(c, update(rows, columns, total), list(total.indices))
    return description, function_over(
        *((b, a) if is_turned else (a, b)), c, body=with_wrappers(store)
    )


def _amx(name: str, *arguments: Expr) -> Any:
    return tirx.Evaluate(tirx.call_llvm_intrin("void", name, *arguments))


def amx_session() -> tuple[Any, Any]:
    """What a thread does before its first tile instruction, and after its last."""
    settings = {0: 1}  # palette 1
    for tile in range(AMX_TILES):
        settings |= {16 + 2 * tile: AMX_ROW_BYTES, 48 + tile: AMX_ROWS}
    config = new_buffer([64], "uint8", "tile_config")
    before = tirx.stmt_seq(
        tirx.AllocBuffer(config, annotations={"disable_lower_builtin": tirx.const(True, "bool")}),
        *(
            tirx.BufferStore(config, tirx.const(settings.get(at, 0), "uint8"), [index(at)])
            for at in range(64)
        ),
        _amx("llvm.x86.ldtilecfg", tirx.address_of(load(config, [0]))),
    )
    return before, _amx("llvm.x86.tilerelease")


def define_amx(instruction: Instruction, intrinsic: str, repeat: Shape | None) -> tuple[Any, Any]:
    """`C[m, n] += A[m, k] * B[k // d, n, k % d]`, where d elements fill 32 bits."""
    rows, columns, steps = repeat or Shape(1, 1, 1)
    assert rows * columns + rows + columns <= AMX_TILES
    one, depth = instruction.shape, 4 // instruction.b.staged_bytes
    m, n, k = rows * one.m, columns * one.n, steps * one.k
    shapes = [[m, k], [k // depth, n, depth], [m, n]]
    description = describe(
        instruction,
        shapes,
        [m, n],
        [k // depth, depth],
        lambda i, j, r, d: ([i, r * depth + d], [r, j, d], [i, j]),
    )
    a, b, c = parameters(instruction, shapes, strided=instruction.operands)
    numbers = (tirx.const(number, "uint8") for number in range(AMX_TILES))
    totals = {at: next(numbers) for at in product(range(rows), range(columns))}
    a_tiles, b_tiles = ([next(numbers) for _ in range(count)] for count in (rows, columns))

    def move(name: str, tile: Expr, buffer: Buffer, *corner: int | Expr) -> Any:
        stride = buffer.strides[0] * (4 if buffer.same_as(c) else 4 // depth)
        return _amx(f"llvm.x86.{name}", tile, tirx.address_of(load(buffer, corner)), stride)

    def move_totals(name: str) -> list[Any]:
        return [move(name, tile, c, i * one.m, j * one.n) for (i, j), tile in totals.items()]

    step = tirx.Var("step", "int64")
    body = []
    for (i, j), tile in totals.items():
        if j == 0:
            body.append(move("tileloadd64", a_tiles[i], a, i * one.m, step * one.k))
        if i == 0:
            body.append(move("tileloadd64", b_tiles[j], b, step * AMX_ROWS, j * one.n, 0))
        body.append(_amx(intrinsic, tile, a_tiles[i], b_tiles[j]))
    main_loop = tirx.For(step, index(0), index(steps), tirx.ForKind.SERIAL, tirx.stmt_seq(*body))
    statements = [*move_totals("tileloadd64"), main_loop, *move_totals("tilestored64")]
    if repeat is None:
        ask = tirx.call_extern("int64", "syscall", *map(index, AMX_PERMISSION))
        before, after = amx_session()
        statements = [tirx.Evaluate(ask), before, *statements, after]
    return description, function_over(a, b, c, body=tirx.stmt_seq(*statements))
