"""Read quantised weights as codes, scales and zero points, for the kernels of every family.

A stage reads such a constant as if it were its floats. `reading_codes` puts the arithmetic in the
place of that read, over buffers that are packed from the record in the order of the kernel's reads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import StrEnum
from functools import cached_property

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
    Var,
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
    rewrite,
    sizes_in,
    substitute,
    unravel,
    vars_in,
)
from tensorize.tir.indices import fused
from tensorize.tir.narrow_floats import decoded
from tensorize.tir.storage import loaded, storage_type, stored

# In rows, k is padded to a multiple of this, so that every row starts a vector of bytes.
K_MULTIPLE = 16
_INTEGERS = {"int8", "uint8", "int32"}
_OPERATIONS = {"zeros": tirx.Sub, "scales": tirx.Mul, "offsets": tirx.Add}


class Layout(StrEnum):
    # For a CPU: [batch, strip, word of k, row of the strip]. A word's first four codes are the
    # low parts of its bytes, so a mask leaves what a dot product takes. All are unsigned.
    IN_STRIPS = "strips"
    # For a GPU: [batch, row, k]. Two rows of 4 bits share their bytes, the first in the low
    # halves, so that a run along k is still one access.
    IN_ROWS = "rows"


IN_STRIPS, IN_ROWS = Layout.IN_STRIPS, Layout.IN_ROWS
STRIP_ROWS = 16


def read_as_codes(
    stages: Sequence[Stage], rows: tuple[Axis, ...], constants: Constants
) -> dict[Buffer, Quantised]:
    """The quantised constants that a kernel of these stages never needs as floats."""
    narrow, wide = {}, set()
    for stage in stages:
        is_marked = stage.reduction and stage.reduction.reads_codes and not stage.softmax
        terms = loads_in(stage.term) if is_marked else []
        for read in loads_in(stage.expressions):
            record = constants.get(read.source)
            if not isinstance(record, Quantised):
                continue
            if loads_in(read.indices):
                is_narrow = not stage.mapping and _is_table(record)
            else:
                used = vars_in(read)
                points = extent_of(x for x in rows + stage.all_axes if x.var in used)
                # Packing copies each code for each use, and a convolution's windows have many.
                is_narrow = is_fixed(points) and not sizes_in(read) and 0 < points < 2 * record.size
                is_narrow = is_narrow and any(map(read.same_as, terms))
            if is_narrow:
                narrow[read.source] = record
            else:
                wide.add(read.source)
    return {x: record for x, record in narrow.items() if x not in wide and record.is_compact}


def _is_table(record: Quantised) -> bool:
    return len(record.shape) == 2 and min(record.shape) > 1


def reading_codes(kernel: Kernel, layout: Layout) -> tuple[Kernel, dict[Buffer, Argument]]:
    """The kernel with its dequantisations written out, and what to pass for each buffer."""
    arguments: dict[Buffer, Argument] = {
        x: at for at, x in enumerate(kernel.parameters) if x not in kernel.quantised
    }

    def opened(stage: Stage) -> Stage:
        def real(read: Expr) -> Expr:
            if read.source not in kernel.quantised:
                return read
            if loads_in(read.indices):
                return _looked_up(read, kernel, stage, layout, arguments)
            classes: Sequence[Sequence[Axis]] = (), kernel.rows + stage.axes, stage.reduced
            if roles := kernel.mapping and kernel.mapping.roles:
                classes = roles.batch, roles.m + roles.n, roles.k
            return Matrix(read, kernel.quantised[read.source], classes, layout, arguments).value

        return stage.map_reads(real)

    if kernel.quantised:
        kernel = replace(kernel, stages=tuple(map(opened, kernel.stages)), quantised={})
    return kernel, arguments


def _looked_up(
    read: Expr, kernel: Kernel, stage: Stage, layout: Layout, arguments: dict[Buffer, Argument]
) -> Expr:
    """A table is packed as a product with its rows would pack it, so that the two are held once."""
    record, bounds = kernel.quantised[read.source], Bounds(kernel.rows + stage.all_axes)
    row, column = (Axis.new("table", extent) for extent in record.shape)
    whole = load(read.source, [fused([row, column])])
    value = Matrix(whole, record, ((), [row], [column]), layout, arguments).value
    across = rewrite(read.indices[0], tirx.Mul, lambda x: index(0) if loads_in(x) else x)
    if loads_in(across) or not bounds.is_within(across, column.extent):
        across = read.indices[0] % column.extent
    return substitute(value, {row.var: read.indices[0] // column.extent, column.var: across})


class Matrix:
    """One read of a quantised constant, by batch, row and k. It adds its buffers to `arguments`."""

    def __init__(
        self,
        read: Expr,
        record: Quantised,
        classes: Sequence[Sequence[Axis]],
        layout: Layout,
        arguments: dict[Buffer, Argument],
    ) -> None:
        """Only the record's form counts: the same code serves other layers, with their own."""
        self.source, self.record, self.layout, self.arguments = (
            read.source,
            record,
            layout,
            arguments,
        )
        used = vars_in(read)
        self.batch, self.rows, self.k = ([x for x in axes if x.var in used] for axes in classes)
        self.axes = self.batch + self.k + self.rows
        dimensions = [Axis.new("dimension", extent) for extent in self.record.shape]
        place, bounds = unravel(read.indices[0], dimensions), Bounds(self.axes)
        self.indices = [bounds.simplify_index(place[x.var]) for x in dimensions]
        self.strip = min(STRIP_ROWS, extent_of(self.rows))
        # What was added to each code as it was packed.
        is_moved = record.codes.dtype == np.int8 and (layout is IN_STRIPS or record.bits == 4)
        self.moved_by = 1 << record.bits - 1 if is_moved else 0

    @property
    def value(self) -> Expr:
        """In the storage type of the read that it replaces."""
        value = self._code_in_strips() if self.layout is IN_STRIPS else self._code_in_rows()
        value = value - constant(self.moved_by, "int32") if self.moved_by else value
        return self.scaled(value, self.element)

    def scaled(self, value: Expr, element_of: Callable[[str], Expr]) -> Expr:
        """A code, with the tables applied whose elements are given by name."""
        for name, table in self.record.tables.items():
            is_whole = name == "zeros" and {dtype_of(value), table.dtype.name} <= _INTEGERS
            work = "int32" if is_whole else "float32"
            if name == "zeros" and self.record.shared_zero is not None:
                element = constant(self.record.shared_zero, work)
            else:
                element = cast(work, element_of(name))
            value = _OPERATIONS[name](cast(work, value), element)
        return stored(without_float8(value), self.record.dtype.name)

    @cached_property
    def words(self) -> tuple[Buffer, list[int]]:
        """The codes in strips, and their shape."""
        batches, rows, depth = map(extent_of, (self.batch, self.rows, self.k))
        count = ceil_div(depth, 32 // self.record.bits)
        shape = [batches, ceil_div(rows, self.strip), count, self.strip]

        def take(record: Quantised) -> np.ndarray:
            words = self.codes(record, self.strip, 32 // record.bits, self.moved_by).view("<u4")
            words = words[..., ::2] | words[..., 1::2] << 4 if record.bits == 4 else words
            return words.reshape(-1, self.strip, count).swapaxes(1, 2)

        return self.packed("codes", shape, "uint32", take), shape

    def _code_in_strips(self) -> Expr:
        batch, row, k = map(fused, (self.batch, self.rows, self.k))
        bits, dtype = self.record.bits, self.record.codes.dtype.name
        word = self._at(
            *self.words, [batch, row // self.strip, k // (32 // bits), row % self.strip]
        )
        shift = k % 4 * 8 + (k // 4 % 2 * 4 if bits == 4 else 0)
        code = (word >> cast("uint32", shift)) & constant((1 << bits) - 1, "uint32")
        return cast("int32", code) if dtype in _INTEGERS else decoded(code, dtype)

    def _code_in_rows(self) -> Expr:
        dtype, per_byte = self.record.codes.dtype.name, 8 // self.record.bits
        batch, row, k = map(fused, (self.batch, self.rows, self.k))
        batches, rows, depth = map(extent_of, (self.batch, self.rows, self.k))
        shape = [batches, ceil_div(rows, per_byte), round_up(depth, K_MULTIPLE)]

        def take(record: Quantised) -> np.ndarray:
            codes = self.codes(record, per_byte, K_MULTIPLE, self.moved_by)
            return codes if per_byte == 1 else codes[:, ::2] | codes[:, 1::2] << 4

        packed = self.packed(
            "codes", shape, storage_type(dtype) if per_byte == 1 else "uint8", take
        )
        byte = self._at(packed, shape, [batch, row // per_byte, k])
        if per_byte == 1:
            return loaded(byte, dtype)
        code = (cast("int32", byte) >> cast("int32", row % 2 * 4)) & constant(15, "int32")
        return code if dtype in _INTEGERS else decoded(code, dtype)

    def codes(self, record: Quantised, rows: int, depth: int, added: int) -> np.ndarray:
        """A byte each, as [batch, row, k], padded to multiples of so many."""
        codes = _gathered(record.codes, self.indices, [self.batch, self.rows, self.k]).view("uint8")
        codes = codes + np.uint8(added) if added else codes
        missing = [(0, 0), (0, -codes.shape[1] % rows), (0, -codes.shape[2] % depth)]
        return np.ascontiguousarray(np.pad(codes, missing) if np.any(missing) else codes)

    def groups(self, name: str) -> dict[Var, int]:
        """For each axis, how many neighbours read the same element of a table."""
        return {axis.var: self._group(axis, self._in_table(name)) for axis in self.axes}

    def _in_table(self, name: str) -> list[Expr]:
        triples = zip(self.indices, self.record.group, self.record.tables[name].shape, strict=False)
        return [at // size if extent > 1 else index(0) for at, size, extent in triples]

    def element(self, name: str) -> Expr:
        """Of a table that is packed as [batch, k, row], or in strips, with one for each group."""
        groups, dtype = self.groups(name), self.record.tables[name].dtype.name
        starts = {x: x * size for x, size in groups.items()}
        firsts = [substitute(at, starts) for at in self._in_table(name)]
        classes = [
            [Axis(x.var, ceil_div(x.extent, groups[x.var])) for x in axes]
            for axes in (self.batch, self.k, self.rows)
        ]
        point = {
            x.var: x.var // groups[x.var] if x.extent > 1 else index(0) for y in classes for x in y
        }
        batch, k, row = (fused(axes, point) for axes in classes)
        batches, depth, rows = map(extent_of, classes)
        strip = min(STRIP_ROWS, rows) if self.layout is IN_STRIPS else rows
        shape = [batches, ceil_div(rows, strip), depth, strip]

        def take(record: Quantised) -> np.ndarray:
            table = _gathered(record.tables[name], firsts, classes)
            table = np.pad(table, [(0, 0), (0, 0), (0, -rows % strip)])
            return table.reshape(batches, depth, -1, strip).swapaxes(1, 2)

        packed = self.packed(name, shape, storage_type(dtype), take)
        return loaded(self._at(packed, shape, [batch, row // strip, k, row % strip]), dtype)

    def _group(self, axis: Axis, indices: Sequence[Expr]) -> int:
        """How many neighbours along an axis read the same element."""
        values = []
        for at in indices:
            if axis.var in (used := vars_in(at)):
                others = [x for x in self.axes if x.var in used and x is not axis]
                values.append(evaluate(at, [axis, *others], {}))
        return common_group(values, 0) or axis.extent

    def packed(
        self, name: str, shape: list[int], dtype: str, take: Callable[[Quantised], np.ndarray]
    ) -> Buffer:
        def pack(constants: Constants, into: np.ndarray) -> None:
            record = constants[self.source]
            assert isinstance(record, Quantised)
            into[:] = np.ascontiguousarray(take(record)).reshape(-1).view(np.uint8)

        flat = new_buffer([math.prod(shape)], dtype, name)
        self.arguments[flat] = Packer(bytes_of(flat), pack)
        return flat

    def _at(self, packed: Buffer, shape: list[int], place: list[Expr]) -> Expr:
        return load(packed, [Bounds(self.axes).simplify_index(ravel(place, shape))])


def _gathered(array: np.ndarray, indices: Sequence[Expr], axes: list[list[Axis]]) -> np.ndarray:
    buffer = new_buffer(array.shape, array.dtype.name, "part")
    return evaluate_matrix(load(buffer, indices), axes, {buffer: array})
