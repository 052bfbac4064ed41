"""Multiply quantised weights on a CPU's integer units, where the other operand may be rounded.

Each block of a row of A becomes bytes with a scale of their own. A block's sum is then exact.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.frontend.quantised import Quantised
from tensorize.graph.ir import Graph, Stage
from tensorize.graph.mapping import Decision, Mapping, Refusal, Status
from tensorize.intrin.instruction import GridEmitter, Instruction, Unit
from tensorize.intrin.operands import InVector
from tensorize.rules.chip import Chip
from tensorize.rules.contraction import classify, operands
from tensorize.rules.matcher import forced_records
from tensorize.sizes import is_fixed, largest
from tensorize.support.integers import round_up
from tensorize.tir.expressions import Axis, Expr, dtype_of, uncast

LARGEST_CODE = 127
# So many rows are multiplied as the weights stream past. More share a copy that is unpacked.
FEW_ROWS = 2
# A group of weights of one of these lengths is also A's block, as in ONNX Runtime.
BLOCKS, USUAL_BLOCK = (16, 32, 64, 128, 256), 32
LEAST_COLUMNS = 16
THIN = Refusal(
    "thin",
    "With so few rows, reading the weights takes all the time. Dot products of bytes keep up with "
    "memory; nothing to change.",
)


@dataclass(frozen=True, eq=False, kw_only=True)
class InBlocks(Mapping):
    block: int
    # Of the weights.
    bits: int
    # For a run with few rows.
    dot: Instruction

    @property
    def issued_macs(self) -> int:
        assert self.instruction
        (m, n, k), step = self.roles.shape, self.instruction.shape
        depth = k // self.block * round_up(self.block, step.k)
        return round_up(m, step.m) * round_up(n, step.n) * depth

    def rounded(self, rows: np.ndarray) -> np.ndarray:
        """A, as the kernel sees it."""
        blocks = rows.astype("float32").reshape(-1, self.block)
        peak, top = np.abs(blocks).max(axis=1, keepdims=True), np.float32(LARGEST_CODE)
        codes = np.rint(blocks * np.minimum(top / peak, np.finfo("float32").max))
        return (codes * (peak / top)).reshape(rows.shape)


def takes_codes_in_a(record: Instruction) -> bool:
    """A dot product treats its vectors alike, so the weights may be either: the unsigned one."""
    return record.a.dtype != "int8"


def lowers_codes(mapping: InBlocks) -> bool:
    """Whether codes must lose 128, to fit signed bytes."""
    return mapping.bits == 8 and mapping.dot.a.staged_dtype == mapping.dot.b.staged_dtype == "int8"


def choose_blocks(graph: Graph, chip: Chip) -> None:
    forced = forced_records(chip, graph.policy)

    def chosen(stage: Stage) -> Stage:
        if not stage.is_product or len(stage.reduced) != 1 or dtype_of(stage.total) != "float32":
            return stage
        for a, b in (operands(stage), operands(stage)[::-1]):
            turned = stage.with_reduction(term=tirx.Mul(a, b))
            if mapping := _mapping(turned, graph, chip, forced):
                return turned.with_reduction(decision=_decision(mapping, chip), reads_codes=True)
        return stage

    graph.rewrite(chosen)


def _mapping(
    stage: Stage, graph: Graph, chip: Chip, forced: list[Instruction] | None
) -> InBlocks | None:
    read, roles = uncast(stage.term.b), classify(stage)
    record = graph.constants.get(read.source) if isinstance(read, TensorLoad) else None
    if not isinstance(record, Quantised) or graph.is_constant(stage.term.a):
        return None
    if graph.policy.beside_codes(record.allows, *stage.names) != "int8":
        return None
    if roles.batch or len(roles.n) != 1:
        return None
    block = block_of(record, read.indices, *roles.n, *roles.k)
    dot = _dot(forced or [], record) or _dot(chip.instructions, record)
    if not (block and dot) or forced == []:
        return None
    mapping = InBlocks(roles, dot, block=block, bits=record.bits, dot=dot, is_forced=bool(forced))
    if forced and dot in forced:
        return mapping
    if forced:
        matrix = _matrix(forced, mapping)
        return replace(mapping, instruction=matrix) if matrix else None
    # A unit that must be entered for each block, as SME must, is taken only when it is named.
    grids = [x for x in chip.instructions if isinstance(x.emit, GridEmitter)]
    is_thin = largest(roles.shape.m) <= FEW_ROWS
    return mapping if is_thin else replace(mapping, instruction=_matrix(grids, mapping) or dot)


def block_of(record: Quantised, indices: Sequence[Expr], n: Axis, k: Axis) -> int | None:
    """The length of a block, if these indices read a whole matrix that has such."""
    if len(record.shape) != 2 or not is_fixed(n.extent, k.extent) or n.extent < LEAST_COLUMNS:
        return None
    along = int(indices[1].same_as(k.var))
    for d, axis in ((along, k), (1 - along, n)):
        if not indices[d].same_as(axis.var) or axis.extent != record.shape[d]:
            return None
    if record.codes.dtype.kind not in "iu" or record.offsets is not None or not record.is_compact:
        return None
    shapes, depth = [x.shape or (1, 1) for x in record.tables.values()], record.shape[along]
    if any(shape[1 - along] not in (1, record.shape[1 - along]) for shape in shapes):
        return None
    group = record.group[along] if any(shape[along] > 1 for shape in shapes) else depth
    block = group if group in BLOCKS else USUAL_BLOCK
    return block if group % block == depth % block == 0 else None


def _dot(records: Sequence[Instruction], weights: Quantised) -> Instruction | None:
    kinds = ["int8", "uint8", *["uint4"] * (weights.bits == 4)]
    fitting = [
        x
        for x in records
        if isinstance(x.a, InVector) and hasattr(x.emit, "update") and x.is_plain
        if x.a.dtype in kinds and x.b.dtype == "int8"
    ]

    def rank(x: Instruction) -> tuple[int, ...]:
        return x.shape.n * x.shape.k, x.unit.strength, not takes_codes_in_a(x)

    return max(fitting, key=rank, default=None)


def _matrix(records: Sequence[Instruction], mapping: InBlocks) -> Instruction | None:
    """It must take A and the weights as the dot product does."""
    kinds = ["int8"] if lowers_codes(mapping) else ["uint8", *["int8"] * (mapping.bits == 4)]
    fitting = (
        x
        for x in records
        if x.unit is Unit.MATRIX and x.is_plain and x.a.dtype == "int8" and x.b.dtype in kinds
    )
    return next(fitting, None) if mapping.dot.a.staged_bytes == 1 else None


def _decision(mapping: InBlocks, chip: Chip) -> Decision:
    assert mapping.instruction
    if mapping.instruction.unit is chip.strongest_unit:
        return Decision(mapping.roles, mapping, Status.MATCHED)
    if mapping.is_forced:
        message = f"--instruction keeps it off the {chip.strongest_unit} unit."
        return Decision(mapping.roles, mapping, Status.UNMATCHED, Refusal("instruction", message))
    if largest(mapping.roles.shape.m) <= FEW_ROWS:
        return Decision(mapping.roles, mapping, Status.UNPROFITABLE, THIN)
    message = f"No {chip.strongest_unit} instruction of {chip.name} takes its blocks of bytes."
    return Decision(mapping.roles, mapping, Status.UNMATCHED, Refusal("dtype", message))
