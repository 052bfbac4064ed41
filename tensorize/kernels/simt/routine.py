"""A routine on a GPU: a thread for each of its rows."""

from typing import Any

from tensorize.kernels.kernel import Code
from tensorize.kernels.simt.device import Device
from tensorize.kernels.simt.program import Program
from tensorize.sizes import Extent
from tensorize.sizes.tir import to_extent
from tensorize.support.integers import ceil_div
from tensorize.tir.expressions import substitute


def routine_kernel(function: Any, device: Device) -> Code:
    """Rows are long and unequal, so a block is one warp, and they spread over the chip."""
    loop, threads = function.body, device.lanes
    rows: Extent = to_extent(loop.extent)
    program = Program(device, ceil_div(rows, threads), threads)
    row = program.block * threads + program.thread
    with program.when(row < rows):
        program.emit(substitute(loop.body, {loop.loop_var: row}))
    return program.code({x: at for at, x in enumerate(function.params)}, reads_own_output=True)
