"""Quantised weights that stay narrow in memory, for the kernel to scale on their way in."""

from __future__ import annotations

import math
from collections.abc import Mapping as ReadOnlyDict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import tvm_ffi
from tvm import tirx
from tvm.ir import Call, TensorLoad

from tensorize.graph.evaluate import evaluate
from tensorize.graph.expressions import (
    Axis,
    Buffer,
    Expr,
    as_choice,
    cast,
    collect,
    dtype_of,
    extent_of,
    load,
    loads_in,
    new_buffer,
    ravel,
    rewrite,
    size_of,
)
from tensorize.intrin.lanes import InWarp
from tensorize.kernels.kernel import Kernel
from tensorize.kernels.simt.device import VECTOR_BYTES
from tensorize.kernels.simt.runs import item_bytes
from tensorize.sizes import is_fixed
from tensorize.support.integers import ceil_div, round_up

Groups = tuple[tuple[Axis, ...], tuple[Axis, ...], tuple[Axis, ...]]


@dataclass(frozen=True, eq=False)
class PackedCodes:
    """A constant's bytes as [batch, row, k].

    Two rows of 4-bit codes share theirs, so that a run along k is still one access.
    """

    read: Expr
    groups: Groups
    rows_per_byte: int

    @property
    def shape(self) -> tuple[int, int, int]:
        batches, rows, k = map(extent_of, self.groups)
        return batches, ceil_div(rows, self.rows_per_byte), round_up(k, VECTOR_BYTES)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def buffer(self) -> Buffer:
        return new_buffer([self.nbytes], dtype_of(self.read), "codes")

    def pack(self, constants: ReadOnlyDict[Buffer, np.ndarray], into: np.ndarray) -> None:
        axes = [axis for group in self.groups for axis in group]
        codes = evaluate(self.read, axes, constants).reshape([*map(extent_of, self.groups)])
        bits = 8 // self.rows_per_byte
        for part in range(self.rows_per_byte):
            rows = codes[:, part :: self.rows_per_byte].view(np.uint8) & (1 << bits) - 1
            into.reshape(self.shape)[:, : rows.shape[1], : rows.shape[2]] |= rows << bits * part

    def used_in(self, value: Expr, batch: Axis, row: Axis, k: Axis) -> Expr:
        """The value, with its codes read from here."""
        place = ravel([batch.var, row.var // self.rows_per_byte, k.var], self.shape)
        code = load(self.buffer, [place])
        if self.rows_per_byte > 1:
            code = tirx.RShift(code, cast("uint8", row.var % 2 * 4))
        return rewrite(
            value, TensorLoad, lambda x: code if x.source.same_as(self.read.source) else x
        )


def codes_of(value: Expr, operand: InWarp, groups: Groups, kernel: Kernel) -> PackedCodes | None:
    """For a constant operand that is made from narrower codes, one for each of its elements."""
    reads = loads_in(value)
    if not reads or not {x.source for x in reads} <= kernel.constants:
        return None
    if not is_fixed(*map(extent_of, groups)):
        return None
    read = max(reads, key=lambda x: size_of(x.source))
    uses = [x for x in reads if x.source.same_as(read.source)]
    is_padded = any(map(as_choice, collect(value, (Call, tirx.Select))))
    is_spread = math.prod(map(extent_of, groups)) > size_of(read.source)
    if item_bytes(read) > 1 or operand.bits <= 8 or is_padded or is_spread:
        return None
    if not all(tvm_ffi.structural_equal(x, read) for x in uses):
        return None
    return PackedCodes(read, groups, 2 if _uses_low_half(value, read.source) else 1)


def _uses_low_half(value: Expr, codes: Buffer) -> bool:
    """Whether every use of a byte masks or shifts its high four bits away, as a 4-bit type's do."""

    def dropped(node: Expr) -> Expr:
        is_code = isinstance(node.a, TensorLoad) and node.a.source.same_as(codes)
        wanted = 4 if isinstance(node, tirx.LShift) else 15
        return node.b if is_code and getattr(node.b, "value", None) == wanted else node

    rest = rewrite(value, (tirx.BitwiseAnd, tirx.LShift), dropped)
    return dtype_of(codes) == "uint8" and codes not in {x.source for x in loads_in(rest)}
