"""`--weights`: quantise the constant matrices of products, in groups along their sums."""

from __future__ import annotations

import numpy as np
from tvm.ir import TensorLoad

from tensorize.frontend.quantised import Quantised
from tensorize.graph.ir import Graph, Stage
from tensorize.graph.policy import WEIGHTS
from tensorize.graph.tables import looked_up
from tensorize.support import host
from tensorize.support.interrupts import Threads
from tensorize.tir.expressions import Buffer, is_float, uncast, vars_in

GROUP = 32
# A smaller matrix saves nothing worth an error.
FEWEST_WEIGHTS = 1 << 10
# Where a group's extreme is tried, beyond the lowest code. Clipping it often helps all the rest.
SHIFTS = {8: (0.0,), 4: (0.0, -0.6, 0.5)}
_PIECE_GROUPS = 1 << 12


def quantise_weights(graph: Graph) -> None:
    """A table that is looked up keeps 8 bits: its errors reach every layer, and every logit."""
    if graph.policy.weights is None:
        return
    tables = looked_up(graph)
    axes = dict.fromkeys(tables, 1)
    kept: set[Buffer] = set()
    for stage in graph.stages:
        if stage.is_product and graph.policy.exempts(*stage.names):
            kept.update(stage.reads)
        elif stage.is_product:
            axes = _summed_axes(stage, graph) | axes
        elif graph.policy.exempts(stage.source):
            kept.update(stage.reads)
    for buffer, axis in axes.items():
        matrix = graph.constants[buffer]
        if buffer in kept or not isinstance(matrix, np.ndarray) or not is_float(matrix.dtype.name):
            continue
        if matrix.ndim == 2 and matrix.size >= FEWEST_WEIGHTS and matrix.shape[axis] >= GROUP // 2:
            bits = 8 if buffer in tables else WEIGHTS[graph.policy.weights]
            rows = quantised(matrix if axis else matrix.T, bits)
            graph.constants[buffer] = matrix if rows is None else rows.transpose([1 - axis, axis])


def _summed_axes(stage: Stage, graph: Graph) -> dict[Buffer, int]:
    reads = (x for x in map(uncast, (stage.term.a, stage.term.b)) if isinstance(x, TensorLoad))
    summed = {axis.var for axis in stage.reduced}
    axes: dict[Buffer, int] = {}
    for read in (x for x in reads if x.source in graph.constants):
        along = [d for d, at in enumerate(read.indices) if vars_in(at) & summed]
        axes |= {read.source: along[0]} if len(along) == 1 else {}
    return axes


def quantised(matrix: np.ndarray, bits: int) -> Quantised | None:
    """By groups along each row. None for a matrix that codes cannot stand for."""
    if matrix.dtype.name not in ("float32", "float16", "bfloat16"):
        return None
    rows, depth = matrix.shape
    count = -(-depth // GROUP)
    codes, scales = np.empty((rows, count * GROUP), "int8"), np.empty((rows, count), "float32")

    def fill(some: slice) -> None:
        padded = np.pad(matrix[some].astype("float32"), [(0, 0), (0, -depth % GROUP)])
        found = _groups(np.ascontiguousarray(padded.reshape(-1, GROUP).T), bits)
        codes[some], scales[some] = (x.T.reshape(len(padded), -1) for x in found)

    step = max(1, _PIECE_GROUPS // count)
    with Threads(host.cores()) as pool:  # NumPy releases the interpreter
        list(pool.map(fill, (slice(at, at + step) for at in range(0, rows, step))))
    if not np.isfinite(scales).all():
        return None
    return Quantised(codes[:, :depth], scales.astype("bfloat16"), None, (1, GROUP), matrix.dtype)


@np.errstate(all="ignore")
def _groups(values: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Each column's codes, and the bfloat16 scale among a few that leaves the least error."""
    low, high = -(1 << bits - 1), (1 << bits - 1) - 1
    most, least = values.max(axis=0), values.min(axis=0)
    extreme = np.where(most > -least, most, least)
    # Near 1, so that no square overflows or vanishes.
    units = values / np.where(extreme == 0, 1, extreme)
    best, gain = np.zeros_like(extreme), np.full_like(extreme, -1)
    for shift in SHIFTS[bits]:
        codes = np.clip(np.rint(units * np.float32(low - shift)), low, high)
        overlap, energy = (np.einsum("ij,ij->j", codes, x) for x in (units, codes))
        scale = overlap / np.maximum(energy, 1)
        best, gain = np.where(scale * overlap > gain, scale, best), np.fmax(scale * overlap, gain)
    scales = (best * extreme + extreme * 0).astype("bfloat16").astype("float32")
    codes = np.clip(np.rint(values / np.where(scales == 0, 1, scales)), low, high)
    return np.nan_to_num(codes), scales
