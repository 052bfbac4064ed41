"""Load A into registers, where it must be converted or turned on its way to the instruction."""

from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.intrin.lanes import InLanes
from tensorize.intrin.nvidia.wgmma_emitters import CHUNK_BYTES, GROUP
from tensorize.kernels.ring.tiling import WIDEST_LINE, RingTiling
from tensorize.kernels.simt.program import Program
from tensorize.tir.expressions import Buffer, Expr, dtype_of, load, rewrite, shape_of


def load_fragments(
    program: Program,
    tiling: RingTiling,
    operand: InLanes,
    held: Buffer,
    view: Buffer,
    start: Expr,
    first_row: Expr,
) -> None:
    """From the tile that begins at `start` in `view`, as TMA left it."""
    layout, access = tiling.layouts[0], tiling.problem.a.access
    size, lane = access.item_bytes, program.thread % GROUP
    count = 1 if layout.across else min(operand.run_along("k"), CHUNK_BYTES // size)
    raw = program.array("raw", count, dtype_of(view))
    rows, steps, registers = shape_of(held)
    with program.nest(step=steps, i=rows, run=registers // count) as (step, i, run):
        row = first_row + i * tiling.record.shape.m + operand.position("m", lane, run * count)
        k = step * tiling.record.shape.k + operand.position("k", lane, run * count)
        plain, chunk = program.simplified(layout.offset(row, k, size)), CHUNK_BYTES // size
        # The swizzle moves a chunk within its line, by the low bits of its 128 bytes' number.
        moved = plain // (WIDEST_LINE // size) % (layout.line_bytes // CHUNK_BYTES) * chunk
        at = program.simplified(start) + tirx.BitwiseXor(plain, program.simplified(moved))
        program.emit(program.dialect.move(load(raw, [0]), load(view, [at]), count * size))
        with program.unrolled("part", count) as part:
            value = rewrite(access.value, TensorLoad, lambda _: load(raw, [part]))
            if tiling.problem.contraction.a.needs_rounding:
                value = program.dialect.round_to_tf32(value)
            program.store(held, [i, step, run * count + part], value)
