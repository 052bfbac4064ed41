"""The TensorIR of Arm's matrix instructions, derived from their records."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import tvm
from tvm import tirx

from tensorize.intrin.arm.routine import Arguments, Operation, Routine, Transpose
from tensorize.intrin.arm.streaming import assembly_of
from tensorize.intrin.description import describe, function_over, parameters
from tensorize.intrin.instruction import Instruction, Shape
from tensorize.tir.expressions import Expr, dtype_of, index, load, new_buffer
from tensorize.tir.indices import ramp
from tensorize.workarounds.bfloat_intrinsics import with_wrappers


def _joined(halves: Sequence[Expr]) -> Expr:
    return tirx.Shuffle(halves, list(range(2 * halves[0].ty.dtype.lanes)))


def define_blocks(
    instruction: Instruction, update: Callable[[Expr, Expr, Expr], Expr], repeat: Shape
) -> tuple[Any, Any]:
    """`C[m, n] += A[m, k] * B[k // d, n, k % d]`, where d elements fill 64 bits."""
    (rows, columns, steps), depth = repeat, instruction.shape.k
    m, n = 2 * rows, 2 * columns
    shapes = [[m, steps * depth], [steps, n, depth], [m, n]]

    def indices(i: Expr, j: Expr, *k: Expr) -> Sequence[Sequence[Expr]]:
        r, d = k if steps > 1 else (index(0), *k)  # TVM drops a loop of one pass
        return [i, r * depth + d], [r, j, d], [i, j]

    description = describe(instruction, shapes, [m, n], [steps, depth][steps == 1 :], indices)
    a, b, c = parameters(instruction, shapes, strided=instruction.operands)
    sums, step = new_buffer([m * n], dtype_of(c), "sums"), tirx.Var("step", "int64")
    on_stack = {"disable_lower_builtin": tirx.const(True, "bool")}
    before, body, after = [tirx.AllocBuffer(sums, annotations=on_stack)], [], []
    for number, (i, j) in enumerate(product(range(0, m, 2), range(0, n, 2))):
        block, halves = load(sums, [ramp(4 * number, 4)]), (0, 1)
        in_c = [load(c, [i + x, ramp(j, 2)]) for x in halves]
        in_a = [load(a, [i + x, ramp(step * depth, depth)]) for x in halves]
        total = update(_joined(in_a), load(b, [step, j, ramp(0, 2 * depth)]), block)
        before.append(tirx.BufferStore(sums, _joined(in_c), list(block.indices)))
        body.append(with_wrappers(tirx.BufferStore(sums, total, list(block.indices))))
        after += [
            tirx.BufferStore(c, tirx.Shuffle([block], [2 * x, 2 * x + 1]), list(in_c[x].indices))
            for x in halves
        ]
    main_loop = tirx.For(step, index(0), index(steps), tirx.ForKind.SERIAL, tirx.stmt_seq(*body))
    return description, function_over(a, b, c, body=tirx.stmt_seq(*before, main_loop, *after))


def call_routine(routine: Routine, arguments: Arguments, operands: Sequence[int | Expr]) -> Any:
    """A statement that calls the routine, and brings its code into the module."""
    text = "".join(f'module asm "{line}"\n' for line in assembly_of(routine))
    call = tirx.call_extern("void", routine.symbol, *map(index, [*arguments, *operands]))
    return tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(text), tirx.Evaluate(call))


def define_outer_product(instruction: Instruction, mnemonic: str) -> tuple[Any, Any]:
    """`C[m, n] += A[m, k] * B[n, k]`; where k is 1, `C[m, n] += A[m] * B[n]`."""
    (m, n, k), word_bytes = instruction.shape, instruction.c.staged_bytes
    depth = [k] * (k > 1)
    shapes = [[m, *depth], [n, *depth], [m, n]]
    description = describe(
        instruction, shapes, [m, n], depth, lambda i, j, *r: ([i, *r], [j, *r], [i, j])
    )
    a, b, c = parameters(instruction, shapes, strided=["c"])
    in_a, in_b, in_c = (tirx.address_of(load(x, [0] * len(x.shape))) for x in (a, b, c))
    add = Operation("add" if "int" in dtype_of(c) else "fadd", by_row=True, by_column=True)
    sizes, extensions = (instruction.a.staged_bytes, word_bytes), tuple(sorted(instruction.needs))
    routine = Routine(mnemonic, *sizes, extensions, 1, 1, 1, Transpose.NONE, way_out=(add,))
    stride = c.strides[0] * word_bytes
    arguments = Arguments(in_a, 0, in_b, 0, in_c, stride, m, n, n, 0, 0)
    return description, function_over(
        a, b, c, body=call_routine(routine, arguments, [in_c, stride])
    )
