"""Read quantised weights as codes, scales and zero points, for the kernels of every family.

A stage reads such a constant as if it were its floats. `reading_codes` puts the arithmetic in the
place of that read, over buffers that are packed from the record in the order of the kernel's reads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from tvm import tirx

from tensorize.frontend.quantised import Quantised, common_group
from tensorize.graph.evaluate import evaluate, evaluate_matrix
from tensorize.graph.ir import Constants, Stage
from tensorize.kernels.float8 import without_float8
from tensorize.kernels.kernel import Argument, Kernel, Packer
from tensorize.sizes import is_fixed
from tensorize.support.integers import ceil_div, round_up
from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Buffer,
    Expr,
    bytes_of,
    cast,
    constant,
    dtype_of,
    extent_of,
    index,
    load,
    loads_in,
    new_buffer,
    ravel,
    sizes_in,
    substitute,
    unravel,
    vars_in,
)
from tensorize.tir.indices import fused
from tensorize.tir.storage import loaded, storage_type, stored

# k is padded to a multiple of this, so that every row starts a vector of bytes.
K_MULTIPLE = 16
_INTEGERS = {"int8", "uint8", "int32"}
_OPERATIONS = {"zeros": tirx.Sub, "scales": tirx.Mul, "offsets": tirx.Add}


class Layout(NamedTuple):
    """Codes lie as [batch, strip, k, row of the strip]."""

    strip_rows: int
    # The dimension along which two codes of 4 bits share a byte, the first in its low half.
    paired: int


# For a CPU: a vector of columns is read as one stream along k.
IN_STRIPS = Layout(strip_rows=16, paired=2)
# For a GPU: two rows share their bytes, so that a run along k is still one access.
IN_ROWS = Layout(strip_rows=1, paired=1)


def read_as_codes(
    stages: Sequence[Stage], rows: tuple[Axis, ...], constants: Constants
) -> dict[Buffer, Quantised]:
    """The quantised constants that a kernel of these stages never needs as floats."""
    narrow, wide = {}, set()
    for stage in stages:
        if not (stage.reduction and stage.reduction.reads_codes) or stage.softmax:
            wide.update(stage.reads)
            continue
        wide.update(read.source for read in loads_in(stage.value))
        for read in loads_in(stage.term):
            record, used = constants.get(read.source), vars_in(read)
            points = extent_of(x for x in rows + stage.all_axes if x.var in used)
            is_known = is_fixed(points) and not sizes_in(read) and not loads_in(read.indices)
            # Packing copies each code for each use, and a convolution's windows have many.
            if isinstance(record, Quantised) and is_known and 0 < points < 2 * record.size:
                narrow[read.source] = record
            else:
                wide.add(read.source)
    return {x: record for x, record in narrow.items() if x not in wide and record.is_compact}


def reading_codes(kernel: Kernel, layout: Layout) -> tuple[Kernel, dict[Buffer, Argument]]:
    """The kernel with its dequantisations written out, and what to pass for each buffer."""
    arguments: dict[Buffer, Argument] = {
        x: at for at, x in enumerate(kernel.parameters) if x not in kernel.quantised
    }

    def opened(stage: Stage) -> Stage:
        def real(read: Expr) -> Expr:
            is_codes = read.source in kernel.quantised
            return _Matrix(read, kernel, stage, arguments).value(layout) if is_codes else read

        return stage.map_reads(real)

    if kernel.quantised:
        kernel = replace(kernel, stages=tuple(map(opened, kernel.stages)), quantised={})
    return kernel, arguments


class _Matrix:
    """One read of a quantised constant, by batch, row and k. It adds its buffers to `arguments`."""

    def __init__(
        self, read: Expr, kernel: Kernel, stage: Stage, arguments: dict[Buffer, Argument]
    ) -> None:
        self.source, self.arguments = read.source, arguments
        # Only its form counts: the same code serves other layers, with their own records.
        self.record = kernel.quantised[read.source]
        classes: Sequence[Sequence[Axis]] = (), kernel.rows + stage.axes, stage.reduced
        if roles := kernel.mapping and kernel.mapping.roles:
            classes = roles.batch, roles.m + roles.n, roles.k
        used = vars_in(read)
        self.batch, self.rows, self.k = ([x for x in axes if x.var in used] for axes in classes)
        self.axes = self.batch + self.k + self.rows
        dimensions = [Axis.new("dimension", extent) for extent in self.record.shape]
        place, bounds = unravel(read.indices[0], dimensions), Bounds(self.axes)
        self.indices = [bounds.simplify_index(place[x.var]) for x in dimensions]

    def value(self, layout: Layout) -> Expr:
        """In the storage type of the read that it replaces."""
        value, zero = self._code(layout), self.record.shared_zero
        for name, table in self.record.tables.items():
            is_whole = name == "zeros" and {dtype_of(value), table.dtype.name} <= _INTEGERS
            work = "int32" if is_whole else "float32"
            if name == "zeros" and zero is not None:
                element = constant(zero, work)
            else:
                element = cast(work, self._element(name))
            value = _OPERATIONS[name](cast(work, value), element)
        return stored(without_float8(value), self.record.dtype.name)

    def _code(self, layout: Layout) -> Expr:
        dtype, per_byte = self.record.codes.dtype.name, 8 // self.record.bits
        batch, row, k = map(fused, (self.batch, self.rows, self.k))
        batches, rows, depth = map(extent_of, (self.batch, self.rows, self.k))
        strip = min(layout.strip_rows, rows)
        place = [batch, row // strip, k, row % strip]
        shape = [batches, ceil_div(rows, strip), round_up(depth, K_MULTIPLE), strip]
        half = place[layout.paired] % per_byte
        place[layout.paired] //= per_byte
        shape[layout.paired] = round_up(shape[layout.paired], per_byte)
        take = partial(self._packed_codes, layout, tuple(shape))
        shape[layout.paired] //= per_byte
        if per_byte == 1:
            return self._load("codes", shape, dtype, place, take)
        byte = cast("int32", self._load("codes", shape, "uint8", place, take))
        nibble = (byte >> cast("int32", half * 4)) & constant(15, "int32")
        return nibble - constant(8, "int32") if dtype == "int8" else nibble

    def _packed_codes(self, layout: Layout, shape: Sequence[int], record: Quantised) -> np.ndarray:
        codes = _gathered(record.codes, self.indices, [self.batch, self.rows, self.k]).view("uint8")
        _, strips, depth, strip_rows = shape
        missing = strips * strip_rows - codes.shape[1], depth - codes.shape[2]
        codes = np.pad(codes, [(0, 0), *((0, n) for n in missing)])
        codes = codes.reshape(-1, strips, strip_rows, depth).swapaxes(2, 3)
        if self.record.bits == 8:
            return codes
        if record.codes.dtype == np.int8:  # moved by 8, so that no sign has to be extended
            codes = codes + np.uint8(8)
        codes = codes.swapaxes(0, layout.paired)
        return (codes[::2] | codes[1::2] << 4).swapaxes(0, layout.paired)

    def _element(self, name: str) -> Expr:
        """Of a table that is packed as [batch, k, row], with one element for each group."""
        table = self.record.tables[name]
        triples = zip(self.indices, self.record.group, table.shape, strict=False)
        indices = [at // size if extent > 1 else index(0) for at, size, extent in triples]
        groups = {axis.var: self._group(axis, indices) for axis in self.axes}
        axes = [Axis(x.var, ceil_div(x.extent, groups[x.var])) for x in self.axes]
        firsts = [substitute(at, {x: x * size for x, size in groups.items()}) for at in indices]
        shape = [x.extent for x in axes]
        place = [x.var // groups[x.var] if x.extent > 1 else index(0) for x in axes]
        dtype = table.dtype.name
        return self._load(
            name, shape, dtype, place, lambda x: _gathered(x.tables[name], firsts, [axes])
        )

    def _group(self, axis: Axis, indices: Sequence[Expr]) -> int:
        """How many neighbours along an axis read the same element."""
        values = []
        for at in indices:
            if axis.var in (used := vars_in(at)):
                others = [x for x in self.axes if x.var in used and x is not axis]
                values.append(evaluate(at, [axis, *others], {}))
        return common_group(values, 0) or axis.extent

    def _load(
        self,
        name: str,
        shape: list[int],
        dtype: str,
        place: list[Expr],
        take: Callable[[Quantised], np.ndarray],
    ) -> Expr:
        def pack(constants: Constants, into: np.ndarray) -> None:
            record = constants[self.source]
            assert isinstance(record, Quantised)
            into[:] = np.ascontiguousarray(take(record)).reshape(-1).view(np.uint8)

        flat = new_buffer([math.prod(shape)], storage_type(dtype), name)
        self.arguments[flat] = Packer(bytes_of(flat), pack)
        address = Bounds(self.axes).simplify_index(ravel(place, shape))
        return loaded(load(flat, [address]), dtype)


def _gathered(array: np.ndarray, indices: Sequence[Expr], axes: list[list[Axis]]) -> np.ndarray:
    buffer = new_buffer(array.shape, array.dtype.name, "part")
    return evaluate_matrix(load(buffer, indices), axes, {buffer: array})
