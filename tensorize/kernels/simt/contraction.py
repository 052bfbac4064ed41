"""A mapped stage as a batch of matrix products, with each class of axes fused to one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.graph.evaluate import evaluate_matrix
from tensorize.graph.ir import Constants
from tensorize.intrin.forms import word_span
from tensorize.intrin.instruction import PLACES, SCALES, Form, Instruction
from tensorize.intrin.lanes import InLanes, InShared, InWarp, operand_of
from tensorize.kernels.kernel import Kernel, Packer
from tensorize.kernels.quantised import IN_ROWS, reading_codes
from tensorize.kernels.simt.codes import LaneCodes
from tensorize.kernels.simt.device import VECTOR_BYTES, Device
from tensorize.kernels.simt.fragments import can_transpose
from tensorize.kernels.simt.joined import joined
from tensorize.kernels.simt.plain import plain_instruction
from tensorize.kernels.simt.program import Program
from tensorize.kernels.simt.promoted import promoted
from tensorize.kernels.simt.results import Destination
from tensorize.kernels.simt.runs import Run, item_bytes
from tensorize.kernels.simt.sparse import halves_of
from tensorize.kernels.simt.windows import Window
from tensorize.kernels.strides import main_address, stride_in
from tensorize.rules.scaled.packing import scale_rows
from tensorize.sizes import is_fixed, typical
from tensorize.support.integers import ceil_div, round_up
from tensorize.tir.dtypes import unpadded
from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Buffer,
    Expr,
    Var,
    constant,
    dtype_of,
    extent_of,
    load,
    loads_in,
    new_buffer,
    ravel,
    size_of,
    sizes_in,
    substitute,
    unravel,
)
from tensorize.tir.indices import fused as fused_axes
from tensorize.tir.storage import stored

# A packed row is a whole number of memory sectors.
SECTOR_BYTES = 32
# A constant that packing would blow up further, as a convolution does its image, is gathered.
MOST_GROWTH = 4


@dataclass(frozen=True, eq=False)
class Matrix:
    """An operand, as carriers at (batch, row, k). Its rows are m or n."""

    instruction: Instruction
    # "a" or "b".
    name: str
    axes: tuple[Axis, Axis, Axis]
    value: Expr
    needs_rounding: bool
    # Whether the lines of its tile in shared memory run along the rows, and not along k.
    across: bool
    # What one access reads, along a line.
    run: Run
    # Whether neighbours in memory belong to neighbouring lines.
    is_strided: bool
    # The load and the conditions on it, if a run can be copied as it is or else filled with zeros.
    verbatim: tuple[Expr, tuple[Expr, ...]] | None
    # What one access could read along the rows, if it is worth transposing in registers; else 1.
    row_width: int
    # What makes it, if it is a constant.
    packer: PackedMatrix | None = None
    # The fewest rows to transpose at once, even if that leaves some threads without work.
    least_turned: int = 1
    # Whether to load the last run again beyond an edge. LLVM awaits a load within its branch.
    is_clamped: bool = False
    # Set if it is verbatim, and its k is several axes.
    window: Window | None = None

    @cached_property
    def operand(self) -> InWarp:
        return operand_of(self.instruction, self.name)

    @property
    def side(self) -> int:
        """0 if its rows are m, and 1 if they are n."""
        return int("n" in self.instruction.steps_of(self.name))

    @property
    def k_step(self) -> int:
        """The product's k that each of its elements stands for."""
        return self.instruction.steps_of(self.name)["k"]

    def staged(self, program: Program, value: Expr, inside: list[Expr]) -> Expr:
        """An element as the instruction takes it, or zero unless the conditions hold."""
        value = program.dialect.round_to_tf32(value) if self.needs_rounding else value
        exists, zero = program.all_of(inside), constant(0, self.operand.carrier)
        return value if exists is None else tirx.if_then_else(exists, value, zero)

    @cached_property
    def vector_reads(self) -> list[Expr]:
        return list(self.run.vector_reads(self.value))

    @cached_property
    def growth(self) -> float:
        """The bytes that are read for each that is staged."""
        return max(1, sum(map(item_bytes, self.vector_reads)) / self.operand.staged_bytes)


class Words(Matrix):
    """A further operand, as [batch, word along k, row]."""

    @staticmethod
    def of(instruction: Instruction, name: str, tensor: Buffer, *extents: Axis) -> Words:
        """For a product with that batch, rows and k."""
        batch, rows, depth = extents
        row = Axis.new("row", scale_rows(rows.extent))
        k = Axis.new("word", ceil_div(depth.extent, word_span(instruction, name)))
        value, axes = load(tensor, [fused_axes([batch, k, row])]), (batch, row, k)
        run = Run.widest(axes, row, VECTOR_BYTES // 4, lambda _: True)
        return Words(instruction, name, axes, value, False, True, run, False, (value, ()), 1)

    @cached_property
    def operand(self) -> InWarp:
        return InShared("uint32", operand_of(self.instruction, "c").lanes)

    @property
    def k_step(self) -> int:
        return word_span(self.instruction, self.name)


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """A constant operand in the instruction's type, as [batch, row, k], with zeros after k."""

    operand: InWarp
    value: Expr
    groups: tuple[tuple[Axis, ...], ...]

    @property
    def shape(self) -> tuple[int, int, int]:
        batches, rows, k = map(extent_of, self.groups)
        sectors = ceil_div(k * self.operand.bits, 8 * SECTOR_BYTES)
        return batches, rows, sectors * SECTOR_BYTES // self.operand.staged_bytes

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * self.operand.staged_bytes

    def pack(self, constants: Constants, into: np.ndarray) -> None:
        values = evaluate_matrix(self.value, self.groups, constants)
        if self.operand.dtype == "tf32":
            values = _rounded_to_tf32(values)
        packed = into.view(self.operand.carrier).reshape(self.shape)
        if self.operand.per_carrier == 1:
            packed[..., : values.shape[-1]] = values
            return
        for half in range(2):
            nibbles = values[..., half::2]
            packed[..., : nibbles.shape[-1]] |= nibbles << 4 * half


@dataclass(frozen=True, eq=False)
class PackedHalf(PackedMatrix):
    """Two of each four k."""

    @property
    def shape(self) -> tuple[int, int, int]:
        batches, rows, k = map(extent_of, self.groups)
        return batches, rows, round_up(k, 2 * SECTOR_BYTES // self.operand.staged_bytes) // 2

    def _halves(self, constants: Constants) -> tuple[np.ndarray, np.ndarray]:
        values = evaluate_matrix(self.value, self.groups, constants)
        values = np.pad(values, [(0, 0), (0, 0), (0, 2 * self.shape[2] - values.shape[2])])
        return halves_of(values, values.view(self.operand.dtype) != 0)

    def pack(self, constants: Constants, into: np.ndarray) -> None:
        into.view(self.operand.carrier).reshape(self.shape)[...] = self._halves(constants)[0]

    def pack_places(self, constants: Constants, into: np.ndarray) -> None:
        words = np.ascontiguousarray(self._halves(constants)[1]).view("<u4").swapaxes(1, 2)
        into.view("<u4").reshape(*words.shape[:2], -1)[..., : words.shape[2]] = words


def _rounded_to_tf32(values: np.ndarray) -> np.ndarray:
    """To nearest, with ties away from zero, as the chip converts."""
    bits = (values.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    return np.where(np.isnan(values), np.float32(np.nan), bits.view(np.float32))


class Contraction:
    def __init__(self, kernel: Kernel, device: Device) -> None:
        with_codes = kernel
        kernel, self.arguments = reading_codes(kernel, IN_ROWS)
        (stage,), mapping = kernel.stages, kernel.mapping
        assert mapping is not None
        term, roles = stage.term, mapping.roles
        if mapping.form is Form.SPARSE:
            term, roles = tirx.Mul(term.b, term.a), roles.swapped()
        self.device, self.total, self.promotes = device, stage.total, mapping.promotes
        # What the chip executes, and what the kernel takes for one step.
        self.record = mapping.instruction or plain_instruction(dtype_of(term), device.lanes)
        self.instruction = self.record
        if device.joins_instructions and self.record.is_plain:
            self.instruction = joined(self.record, typical(extent_of(roles.k)))

        if mapping.promotes and isinstance(self.record.c, InLanes):
            self.instruction = promoted(self.instruction)

        groups = roles.classes
        fused = {name: Axis.new(name, extent_of(group)) for name, group in groups.items()}
        self.batch, self.m, self.n, self.k = fused.values()
        self._bounds = Bounds(fused.values())
        self._point: dict[Var, Expr] = {}
        for name, group in groups.items():
            self._point |= unravel(fused[name].var, group)
        results = self._fuse(stage.written), self._fuse(stage.value)
        self.destination = Destination.of((self.batch, self.m, self.n), *results)

        def matrix(name: str, row: str) -> Matrix:
            operand = operand_of(self.instruction, name)
            if mapping.form is Form.SCALED:
                return self._codes(name, getattr(term, name), fused[row])
            value = stored(getattr(term, name), operand.staged_dtype)
            own = roles.batch, groups[row], roles.k
            if operand.axes:
                return self._halved(PackedHalf(operand, value, own))
            if _is_worth_packing(value, roles.batch + groups[row] + roles.k, kernel):
                return self._packed(name, PackedMatrix(operand, value, own), fused[row])
            whole, value, k = value, self._fuse(value), self.k
            if operand.per_carrier > 1:
                value, k = _paired(value, k)
            axes = self.batch, fused[row], k
            if mapping.side(name) in mapping.padded:
                axes = _with_padding(axes, value)
            made = matrix_of(self.instruction, name, device, value, axes, operand.dtype == "tf32")
            is_copied = made.verbatim and not made.across and operand.per_carrier == 1
            return replace(made, window=self._window(whole, roles.k)) if is_copied else made

        # The further operands, which come with A and B.
        self.words: list[Words] = []
        self.a, self.b = matrix("a", "m"), matrix("b", "n")
        # Another way to B, for a main loop that can take it.
        self.codes = LaneCodes.of(with_codes, self.instruction, self.arguments)

    def _fuse(self, value: Expr) -> Expr:
        return self._bounds.simplify(substitute(value, self._point))

    def _window(self, value: Expr, k: tuple[Axis, ...]) -> Window | None:
        outer = {x: at for x, at in self._point.items() if not any(x.same_as(y.var) for y in k)}
        bounds = Bounds([self.batch, self.m, self.n, *k])
        return Window.of(bounds.simplify(substitute(value, outer)), k)

    def _codes(self, name: str, value: Expr, row: Axis) -> Matrix:
        """As `rules.scaled.packing` left them, with their scales."""
        tensors, record = {dtype_of(x): x.source for x in loads_in(value)}, self.instruction
        scales = SCALES["ab".index(name)]
        self.words.append(Words.of(record, scales, tensors["uint32"], self.batch, row, self.k))
        axes = self.batch, row, Axis.new("k", self.k.extent // operand_of(record, name).per_carrier)
        codes = load(tensors["uint8"], [fused_axes(axes)])
        return matrix_of(record, name, self.device, codes, axes, needs_rounding=False)

    def _halved(self, packer: PackedHalf) -> Matrix:
        batches, rows, kept = packer.shape
        count = batches * scale_rows(rows) * 2 * kept // word_span(self.instruction, PLACES)
        places, k = new_buffer([count], "uint32", PLACES), Axis.new("k", 2 * kept)
        self.arguments[places] = Packer(4 * count, packer.pack_places)
        self.words.append(Words.of(self.instruction, PLACES, places, self.batch, self.m, k))
        return self._packed("a", packer, self.m)

    def _packed(self, name: str, packer: PackedMatrix, row: Axis) -> Matrix:
        buffer = new_buffer([int(np.prod(packer.shape))], packer.operand.carrier, "packed")
        self.arguments[buffer] = Packer(packer.nbytes, packer.pack)
        axes = (self.batch, row, Axis.new("k", packer.shape[-1]))
        value = load(buffer, [ravel([axis.var for axis in axes], packer.shape)])
        matrix = matrix_of(self.instruction, name, self.device, value, axes, needs_rounding=False)
        return replace(matrix, packer=packer)


def matrix_of(
    instruction: Instruction,
    name: str,
    device: Device,
    value: Expr,
    axes: tuple[Axis, Axis, Axis],
    needs_rounding: bool,
) -> Matrix:
    """The operand "a" or "b", with the widest accesses that its value allows."""
    operand = operand_of(instruction, name)
    _, row, k = axes
    most = VECTOR_BYTES // operand.staged_bytes
    along_k, along_rows = (
        Run.widest(axes, axis, most, lambda run: bool(run.vector_reads(value))) for axis in (k, row)
    )
    across = along_rows.width > along_k.width and can_transpose(instruction, name, device)
    run = along_rows if across else along_k
    row_step, k_step = (stride_in(main_address(value), axis) for axis in (row, k))
    is_strided = not across and along_k.width == 1 and 0 < row_step < max(k_step, 3)
    verbatim = None if needs_rounding else _as_copy(value, run)
    turns = device.turns_operands and not across and along_k.width == 1
    row_width = along_rows.width if turns else 1
    return Matrix(
        instruction, name, axes, value, needs_rounding, across, run, is_strided, verbatim, row_width
    )


def _with_padding(axes: tuple[Axis, Axis, Axis], read: Expr) -> tuple[Axis, Axis, Axis]:
    batch, row, k = axes
    along, run = k if stride_in(read.indices[0], k) == 1 else row, VECTOR_BYTES // item_bytes(read)
    row, k = (Axis(x.var, round_up(x.extent, run)) if x is along else x for x in (row, k))
    return batch, row, k


def _is_worth_packing(value: Expr, axes: tuple[Axis, ...], kernel: Kernel) -> bool:
    sources = {read.source for read in loads_in(value)}
    if not is_fixed(extent_of(axes)) or sizes_in(value):
        return False
    most = MOST_GROWTH * sum(map(size_of, sources))
    return sources <= kernel.constants and extent_of(axes) <= most


def _paired(value: Expr, k: Axis) -> tuple[Expr, Axis]:
    """Two 4-bit elements to a byte."""
    pair = Axis.new("k", ceil_div(k.extent, 2))
    low, high = (substitute(value, {k.var: pair.var * 2 + half}) for half in range(2))
    if k.extent % 2:
        high = tirx.if_then_else(pair.var * 2 + 1 < k.extent, high, constant(0, "uint8"))
    return tirx.BitwiseOr(low, tirx.LShift(high, constant(4, "uint8"))), pair


def _as_copy(value: Expr, run: Run) -> tuple[Expr, tuple[Expr, ...]] | None:
    value, conditions = unpadded(value)
    if not isinstance(value, TensorLoad) or run.width * item_bytes(value) < 4:
        return None
    if conditions and not run.is_uniform(reduce(tirx.And, conditions)):
        return None
    return (value, tuple(conditions)) if run.is_vector(value.indices[0]) else None
