"""An attention as the kernel sees it: its instructions, and one axis for each class."""

from __future__ import annotations

import math
from dataclasses import replace

from tvm import tirx

from tensorize.intrin.instruction import Instruction
from tensorize.intrin.lanes import operand_of
from tensorize.kernels.attention import Attention
from tensorize.kernels.simt.attention.handover import Handover
from tensorize.kernels.simt.contraction import Matrix, matrix_of
from tensorize.kernels.simt.device import Device
from tensorize.kernels.simt.joined import joined
from tensorize.kernels.simt.plain import plain_instruction
from tensorize.kernels.simt.runs import item_bytes
from tensorize.sizes import LARGEST
from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Expr,
    constant,
    dtype_of,
    extent_of,
    is_float,
    load,
    loads_in,
    rewrite,
    substitute,
    unravel,
    vars_in,
)
from tensorize.tir.storage import stored

OPERAND_TYPES = ("float16", "bfloat16", "tf32", "float32")


def handover_for(attention: Attention, device: Device) -> Handover | None:
    """None if the instructions do not suit."""
    first, second = (
        x or plain_instruction("float32", device.lanes) for x in attention.instructions
    )
    if any(x.dtype not in OPERAND_TYPES for y in (first, second) for x in (y.a, y.b)):
        return None
    if device.joins_instructions:
        # Unlike a tile of a plain product, a head may be a single step.
        first, second = joined(first, 2 * attention.depth.extent), joined(second, LARGEST)
    return Handover.smallest(first, second)


class Problem:
    """Heads that share K and V become further rows of Q, so that they share its tiles too."""

    def __init__(self, attention: Attention, device: Device, handover: Handover) -> None:
        self.attention, self.device, self.handover = attention, device, handover
        used = vars_in([attention.k, attention.v])
        batch = tuple(x for x in attention.batch if x.var in used)
        members = tuple(x for x in attention.batch if x.var not in used)
        self.heads, self.members = batch, extent_of(members)
        # The blocks that share a head's keys count as further heads.
        self.parts = attention.part.extent if attention.part else 1
        batch += (attention.part,) if attention.part else ()
        self.batch = Axis.new("batch", extent_of(batch))
        self.row = Axis.new("row", attention.query.extent * self.members)
        self.key, self.depth, self.value = attention.key, attention.depth, attention.value
        self._bounds = Bounds([self.batch, self.row, self.key, self.depth, self.value])
        self._point = unravel(self.batch.var, batch)
        self._point |= unravel(self.row.var, (attention.query, *members))

        first, second, sides = handover.first, handover.second, handover.sides
        self.q = self._matrix(first, sides.own, attention.q, self.row, self.depth, device)
        # Lines that are out of order must be whole keys.
        for_k = replace(device, has_matrix_loads=False) if handover.lines else device
        self.k = self._matrix(first, sides.streamed, attention.k, self.key, self.depth, for_k)
        self.v = self._matrix(second, sides.streamed, attention.v, self.value, self.key, device)
        self.element = self._fuse(load(attention.output, [attention.address]))
        self.result = self._fuse(attention.result)

        # The softmax is of `scale` times the score. `open_score` is for where all keys are seen.
        causal = attention.causal
        score, open_score = (
            rewrite(x, tirx.Div, _as_product)
            for x in (attention.score, (causal or attention).score)
        )
        self.scale, self.floor = 1.0, self._fuse(causal.floor) if causal else None
        scale = _factor(open_score, attention.product)
        if scale and (causal is None or causal.fill == -math.inf):
            self.scale, score, open_score = scale, attention.product, attention.product
            if causal:
                is_seen = self.key.var <= attention.query.var + causal.offset
                fill = constant(-math.inf, "float32")
                score = tirx.Select(is_seen, score, score + fill if causal.is_added else fill)
        self.score, self.open_score = self._fuse(score), self._fuse(open_score)
        # For each load in it: whether it moves with the row and with the key, and its bytes.
        self.score_reads = [
            (self.row.var in vars_in(x), self.key.var in vars_in(x), item_bytes(x))
            for x in dict.fromkeys(loads_in(self.score))
        ]

    def _fuse(self, value: Expr) -> Expr:
        return self._bounds.simplify(substitute(value, self._point))

    def _matrix(
        self, instruction: Instruction, name: str, value: Expr, row: Axis, k: Axis, device: Device
    ) -> Matrix:
        operand = operand_of(instruction, name)
        value, axes = self._fuse(stored(value, operand.staged_dtype)), (self.batch, row, k)
        matrix = matrix_of(instruction, name, device, value, axes, operand.dtype == "tf32")
        # Tiles are small beside their blocks, and a load of less than a word wastes a register.
        return replace(matrix, least_turned=4 // operand.staged_bytes, is_clamped=True)


def _is_moderate(number: Expr) -> bool:
    """Whether it is a positive constant, such that a few of them stay far from float32's ends."""
    return isinstance(number, tirx.FloatImm) and 1e-6 < number.value < 1e6


def _as_product(quotient: Expr) -> Expr:
    """A division would take longer than all the rest of a score's softmax."""
    if not _is_moderate(quotient.b):
        return quotient
    return tirx.Mul(quotient.a, constant(1 / quotient.b.value, dtype_of(quotient)))


def _factor(score: Expr, product: Expr) -> float | None:
    """The positive number by which the score multiplies the product, if it only does that.

    Roundings on the way are left out.
    """
    while isinstance(score, tirx.Cast) and is_float(dtype_of(score)):
        score = score.value
    if score.same_as(product):
        return 1.0
    if not isinstance(score, tirx.Mul):
        return None
    number, rest = (score.a, score.b) if _is_moderate(score.a) else (score.b, score.a)
    factor = _factor(rest, product) if _is_moderate(number) else None
    return factor and factor * float(number.value)
