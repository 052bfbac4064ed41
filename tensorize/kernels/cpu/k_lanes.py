"""Narrow tiles: a vector holds several k of a few columns, where n alone would not fill it.

With two k in the lanes, an accumulator is `[n0k0 n0k1 n1k0 n1k1 ...]`. Each lane sums its own
share of k, and neighbours are added up once, before the epilogue.
"""

from __future__ import annotations

import functools

from tvm import s_tir, tirx

from tensorize.intrin.description import describe, function_over, parameters
from tensorize.intrin.instruction import Instruction
from tensorize.intrin.x86.emitters import Fma
from tensorize.kernels.code import UNROLLED, Writer
from tensorize.support.integers import ceil_div
from tensorize.tir.expressions import Buffer, dtype_of, load, shape_of
from tensorize.tir.indices import ramp


def choices(record: Instruction | None) -> list[int]:
    """Only an instruction that treats all lanes alike can be used so."""
    if record is None or type(record.emit) is not Fma or record.shape.m * record.shape.k != 1:
        return [1]
    lanes = record.shape.n
    return [1 << shift for shift in range(lanes.bit_length()) if lanes % (1 << shift) == 0]


@functools.cache
def intrinsic(record: Instruction, k: int) -> str:
    """Register `C[n * k + r] += A[r] * B[n, r]` on the record's instruction, and give its name."""
    lanes, n = record.shape.n, record.shape.n // k
    shapes = [[k], [n, k] if n > 1 else [k], [lanes]]
    if n > 1:
        description = describe(record, shapes, [n, k], [], lambda j, r: ([r], [j, r], [j * k + r]))
    else:
        description = describe(record, shapes, [k], [], lambda r: ([r], [r], [r]))
    a, b, c = parameters(record, shapes)
    row = tirx.Shuffle([load(a, [ramp(0, k)])] * n, list(range(k)) * n)
    columns, total = load(b, [*[0] * (n > 1), ramp(0, lanes)]), load(c, [ramp(0, lanes)])
    assert isinstance(record.emit, Fma)
    store = tirx.BufferStore(c, record.emit.update(row, columns, total), list(total.indices))
    name = f"tensorize.{record.name}/k{k}"
    s_tir.TensorIntrin.register(
        name, description, function_over(a, b, c, body=store), override=True
    )
    return name


def added_up(writer: Writer, totals: Buffer, k: int, lanes: int) -> Buffer:
    """One lane for each column. Each round adds the even lanes of two vectors to the odd ones."""
    for _ in range(k.bit_length() - 1):
        rows, width = shape_of(totals)
        count = ceil_div(width, 2 * lanes)
        halved = writer.allocate([rows, count * lanes], dtype_of(totals), "sums", on_stack=True)
        with writer.loop(rows, UNROLLED, "row") as i:
            for at in range(count):
                starts = (min((2 * at + x) * lanes, width - lanes) for x in (0, 1))
                pair = [load(totals, [i, ramp(start, lanes)]) for start in starts]
                even, odd = (tirx.Shuffle(pair, list(range(x, 2 * lanes, 2))) for x in (0, 1))
                writer.emit(tirx.BufferStore(halved, even + odd, [i, ramp(at * lanes, lanes)]))
        totals = halved
    return totals
