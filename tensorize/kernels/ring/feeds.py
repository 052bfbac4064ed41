"""Describe a contraction's operands as tensors that TMA can copy boxes of, or say why not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.graph.evaluate import evaluate
from tensorize.kernels.simt.runs import item_bytes
from tensorize.tir.expressions import (
    Axis,
    Buffer,
    Expr,
    Var,
    as_choice,
    conjuncts,
    dtype_of,
    extent_of,
    index,
    is_index_condition,
    is_zero,
    linear_form,
    load,
    loads_in,
    rewrite,
    size_of,
    vars_in,
)
from tensorize.tir.indices import fused

# Of a tensor's address and of its strides.
ALIGNMENT = 16
MOST_DIMENSIONS, LONGEST = 5, 2**31 - 1
# What a map calls an element of each size, which it only copies.
MAP_TYPES = {1: "uint8", 2: "uint16", 4: "float32"}


class UnfedError(Exception):
    """Its text completes a sentence that starts with an operand's name."""


class Dimension(NamedTuple):
    """Axes that lie one within the next, as one. The stride is in elements."""

    axes: tuple[Axis, ...]
    stride: int

    @property
    def extent(self) -> int:
        return extent_of(self.axes)

    def at(self, point: Mapping[Var, Expr]) -> Expr:
        return fused(self.axes, point)


@dataclass(frozen=True, eq=False)
class Access:
    """An operand that is a function of one tensor's elements, or else zero."""

    # Of `read`, which is its only load. It is 0 where that is.
    value: Expr
    read: Expr
    start: int
    strides: Mapping[Var, int]
    # Where one fails, the operand is zero.
    conditions: tuple[Expr, ...]

    @staticmethod
    def of(value: Expr, axes: Sequence[Axis]) -> Access:
        conditions: list[Expr] = []
        while (choice := as_choice(value)) and is_index_condition(choice[0]):
            if not any(map(is_zero, choice[1:])):
                raise UnfedError("is joined from several parts, or padded with other than zeros")
            conditions += conjuncts(choice[0]) if is_zero(choice[2]) else [tirx.Not(choice[0])]
            value = choice[1] if is_zero(choice[2]) else choice[2]
        reads = loads_in(value)
        if not reads or not all(tvm_ffi.structural_equal(x, reads[0]) for x in reads):
            raise UnfedError("is not read from one place in one tensor")
        if item_bytes(reads[0]) not in MAP_TYPES:
            raise UnfedError(f"is stored as {dtype_of(reads[0])}")
        read, used = reads[0], {axis.var for axis in axes}
        linear = linear_form(read.indices[0], axes)
        if linear is None or not isinstance(linear[1], tirx.IntImm):
            raise UnfedError("is gathered, and has no fixed strides")
        of_first = rewrite(value, TensorLoad, lambda x: load(x.source, [0]))
        zeros = {read.source: np.zeros(1, dtype_of(read))}
        if vars_in(of_first) & used or evaluate(of_first, [], zeros) != 0:
            raise UnfedError("is computed in a way that does not keep TMA's padding zero")
        strides = {axis.var: step for axis, step in zip(axes, linear[0], strict=True)}
        return Access(value, read, int(linear[1]), strides, tuple(conditions))

    @property
    def tensor(self) -> Buffer:
        return self.read.source

    @cached_property
    def item_bytes(self) -> int:
        return item_bytes(self.read)

    def merged(self, axes: Sequence[Axis]) -> list[Dimension]:
        """Outermost first. An axis that a condition tests stays apart."""
        tested, dimensions = vars_in(list(self.conditions)), list[Dimension]()
        for axis in axes:
            stride = self.strides[axis.var]
            outer = dimensions[-1] if dimensions else None
            is_free = outer and not {axis.var, outer.axes[-1].var} & tested
            if outer and is_free and outer.stride == stride * axis.extent:
                dimensions[-1] = Dimension((*outer.axes, axis), stride)
            else:
                dimensions.append(Dimension((axis,), stride))
        return dimensions

    def geometry(
        self, start: int, extents: Sequence[int], strides: Sequence[int]
    ) -> dict[str, Any]:
        """What every tensor map says, innermost first, if TMA can take it."""
        size = self.item_bytes
        if len(extents) > MOST_DIMENSIONS or max(extents) > LONGEST:
            raise UnfedError("has more dimensions, or longer ones, than TMA counts")
        if min(strides) < 1:
            raise UnfedError("is reversed or broadcast")
        if strides[0] != 1:
            raise UnfedError("has no axis along which its elements are neighbours")
        spans = (stride * extent for stride, extent in zip(strides, extents, strict=True))
        if any(outer < inner for inner, outer in zip(spans, strides[1:], strict=False)):
            raise UnfedError("is read in windows that overlap")
        if odd := [x * size for x in strides[1:] if x * size % ALIGNMENT]:
            raise UnfedError(f"has rows {odd[0]} bytes apart, and TMA needs a multiple of 16")
        if start * size % ALIGNMENT:
            raise UnfedError("does not start on a multiple of 16 bytes, as TMA needs")
        last = start + sum(x * (n - 1) for x, n in zip(strides, extents, strict=True))
        if start < 0 or last >= size_of(self.tensor):
            raise UnfedError("reaches outside its tensor")
        return {
            "offset": start * size,
            "extents": list(extents),
            "strides": [x * size for x in strides[1:]],
        }


@dataclass(frozen=True, eq=False)
class Feed:
    """A tensor of up to five dimensions, whose boxes are `rows` by `depth` and 1 in the others."""

    access: Access
    dimensions: Sequence[Dimension]
    rows: Dimension
    depth: Dimension
    geometry: Mapping[str, Any]
    # What a box's rows must divide, where further dimensions continue them; else 0.
    period: int = 0

    @property
    def across(self) -> bool:
        return self.dimensions[0] is self.rows

    def can_cut(self, rows: int) -> bool:
        """Whether no tile of so many rows straddles two of its runs."""
        return self.period % rows == 0

    def fields(self, rows: int, depth: int) -> dict[str, Any]:
        box = [rows if x is self.rows else depth if x is self.depth else 1 for x in self.dimensions]
        return {**self.geometry, "steps": [1] * len(box), "box": box}

    def corner(self, point: Mapping[Var, Expr]) -> tuple[list[Expr], list[Expr]]:
        """A box's coordinates and its filter offsets, from the axes at its first element."""
        return [index(dimension.at(point)) for dimension in self.dimensions], []


def box_feed(
    access: Access, batch: Sequence[Axis], rows: Sequence[Axis], k: Sequence[Sequence[Axis]]
) -> Feed:
    """`k` is in two parts. A tile lies within the inner one."""
    if access.conditions:
        raise UnfedError("is padded, and is no convolution's image with its channels last")
    *outer_rows, inner_rows = access.merged(rows) or [Dimension((), 0)]
    (depth,) = access.merged(k[1]) or [Dimension((), 0)]
    others = [*outer_rows, *access.merged(k[0]), *access.merged(batch)]
    # An axis that does not move the address needs no coordinate.
    dimensions = [x for x in (inner_rows, depth) if x.axes] + [x for x in others if x.stride]
    dimensions.sort(key=lambda x: x.stride)
    if not (inner_rows.axes and depth.axes):
        raise UnfedError("is a single row or column")
    # The box must have the same order in shared memory whatever the strides are.
    if not any(dimensions[0] is x for x in (inner_rows, depth)):
        raise UnfedError("has neighbouring elements in neither its rows nor its columns")
    extents, strides = [x.extent for x in dimensions], [x.stride for x in dimensions]
    geometry = access.geometry(access.start, extents, strides)
    period = inner_rows.extent if outer_rows else 0
    return Feed(access, dimensions, inner_rows, depth, geometry, period)


def split_k(accesses: Sequence[Access], k: Sequence[Axis]) -> tuple[list[Axis], list[Axis]]:
    """The outer axes, and the most inner ones that are one dimension in every operand."""
    inner = min((len(x.merged(k)[-1].axes) for x in accesses), default=0) if k else 0
    return list(k[: len(k) - inner]), list(k[len(k) - inner :])
