"""Find the rectangle of global memory that an operand reads."""

import math
from dataclasses import dataclass

from tensorize.kernels.simt.contraction import Matrix
from tensorize.kernels.simt.device import Surface
from tensorize.kernels.simt.runs import item_bytes
from tensorize.sizes import is_fixed
from tensorize.tir.expressions import Bounds, linear_form, load, loads_in, size_of, sizes_in

# A surface's measures are 32-bit numbers.
LARGEST = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Footprint:
    # Its first element depends on the matrix's batch.
    surface: Surface
    # Whether its lines run along the matrix's rows, and not along k.
    across: bool
    item_bytes: int


def footprint_of(matrix: Matrix) -> Footprint | None:
    """Of the matrix's largest tensor. None for a gather, or for a window over padding,
    and where the sizes vary.
    """
    batch, row, k = matrix.axes
    if not is_fixed(batch.extent * row.extent * k.extent) or sizes_in(matrix.value):
        return None
    read = max(loads_in(matrix.value), key=lambda x: size_of(x.source), default=None)
    linear = None if read is None else linear_form(read.indices[0], [row, k])
    if read is None or linear is None:
        return None
    (row_step, k_step), start = linear
    across = k_step != 1
    line, along = (k, row) if across else (row, k)
    pitch, step = (k_step, row_step) if across else (row_step, k_step)
    size, analyzer = item_bytes(read), Bounds([batch]).analyzer
    end = start + (line.extent - 1) * pitch + along.extent
    if step != 1 or pitch < along.extent or max(pitch * size, line.extent) > LARGEST:
        return None
    if not (analyzer.can_prove(start >= 0) and analyzer.can_prove(end <= size_of(read.source))):
        return None
    residue = analyzer.modular_set(analyzer.simplify(start))
    alignment = math.gcd(int(residue.coeff), int(residue.base)) * size
    first = load(read.source, [start])
    return Footprint(
        Surface(first, along.extent * size, line.extent, pitch * size, alignment), across, size
    )
