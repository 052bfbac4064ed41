"""Fill a warp's fragments from shared memory. Every address comes from the operand's layout."""

import math
from collections.abc import Callable

from tensorize.intrin.instruction import Instruction
from tensorize.intrin.lanes import InLanes, InWarp, operand_of
from tensorize.intrin.operands import AXES
from tensorize.intrin.warp_emitters import FragmentEmitter
from tensorize.kernels.simt.device import VECTOR_BYTES, Device
from tensorize.kernels.simt.program import Program
from tensorize.kernels.simt.tiles import Padded, Panels, SharedTile
from tensorize.tir.expressions import Buffer, Expr, cast, constant, index, load, shape_of


def _suits_matrix_loads(instruction: Instruction, name: str, device: Device) -> bool:
    """Whether each register holds a word of a row, four lanes a row, and the warp eight rows."""
    operand, row = operand_of(instruction, name), AXES[name][0]
    if not device.has_matrix_loads or not isinstance(operand, InLanes) or operand.bits > 32:
        return False
    packed = 32 // operand.bits
    expected = [("k", packed), ("k", 2 * packed), (row, 1), (row, 2), (row, 4)]
    return operand.lane_steps == expected and operand.run_along("k") >= packed


def block_word_bytes(operand: InWarp) -> int:
    """The word in which lanes take turns through a fragment that lies row by row; else 0."""
    if not isinstance(operand, InLanes):
        return 0
    run = operand.run_along("k")
    own, registers = run.bit_length() - 1, operand.register_steps
    steps = [*registers[:own], *operand.lane_steps, *registers[own:]]
    in_order = steps == sorted(steps, key=lambda step: (step[0] != "k", step[1]))
    is_held_once = all(distance for _, distance in steps)
    return run * operand.bits // 8 if in_order and is_held_once and run * operand.bits <= 32 else 0


def can_transpose(instruction: Instruction, name: str, device: Device) -> bool:
    """Whether this operand's fragments load well from a tile whose lines run across k."""
    if isinstance(instruction.emit, FragmentEmitter):
        return instruction.emit.can_transpose(instruction, name)
    is_halves = operand_of(instruction, name).bits == 16
    return is_halves and _suits_matrix_loads(instruction, name, device)


def load_fragments(
    program: Program,
    instruction: Instruction,
    name: str,
    fragments: Buffer,
    tile: SharedTile,
    origin: tuple[Expr, Expr, Expr],
    column: int | Expr = 0,
) -> None:
    """Fill a column of fragments from the tile at `origin`: a slot, a row and a k."""
    operand, axis = operand_of(instruction, name), AXES[name][0]
    count, rows = shape_of(fragments)[0], getattr(instruction.shape, axis)
    lane = program.thread % operand.lanes
    slot, first_row, first_k = origin

    def source(number: Expr, row: int | Expr, k: int | Expr) -> Expr:
        return tile.element(slot, first_row + number * rows + row, first_k + k, operand.bits)

    def target(number: Expr, register: int | Expr) -> Expr:
        carrier = program.simplified(index(register) // operand.per_carrier)
        return load(fragments, [program.simplified(number), column, carrier])

    if isinstance(instruction.emit, FragmentEmitter):
        assert isinstance(tile.layout, Padded)
        pitch = tile.layout.pitch * 8 // operand.bits
        with program.unrolled("fragment", count) as number:
            ends = target(number, 0), source(number, 0, 0)
            program.emit(instruction.emit.load(instruction, name, *ends, pitch))
        return

    assert isinstance(operand, InLanes)
    if isinstance(tile.layout, Panels):
        assert program.device.warp_loads is not None
        word = block_word_bytes(operand)
        words = operand.registers * operand.bits // 8 // word
        with program.unrolled("fragment", count) as number:
            ends = target(number, 0), source(number, 0, 0)
            program.emit(program.device.warp_loads.load_block(*ends, word, words))
        return

    if _suits_matrix_loads(instruction, name, program.device):
        packed = 32 // operand.bits
        words = operand.registers // packed
        at_once = math.gcd(4, count * words)
        with program.unrolled("matrices", count * words // at_once) as group:
            matrix = group * at_once + lane // 8 % at_once
            row, k = (operand.position(x, 0, matrix % words * packed) for x in (axis, "k"))
            row, k = (row, k + lane % 8) if tile.across else (row + lane % 8, k)
            first = target(group * at_once // words, group * at_once % words * packed)
            line = source(matrix // words, row, k)
            program.emit(program.dialect.load_matrices(first, line, at_once, tile.across))
        return

    width = min(operand.run_along("k"), 8 * VECTOR_BYTES // operand.bits)
    with program.nest(fragment=count, run=operand.registers // width) as (number, run):
        row, k = (operand.position(x, lane, run * width) for x in (axis, "k"))
        ends = target(number, run * width), source(number, row, k)
        program.emit(program.dialect.move(*ends, width * operand.bits // 8))


def load_words(
    program: Program,
    instruction: Instruction,
    name: str,
    fragments: Buffer,
    tile: SharedTile,
    origin: tuple[Expr, Expr, Expr],
    change: Callable[[Expr], Expr],
) -> None:
    """The same for a further operand, whose tile holds words. `change` is applied to a lane's."""
    operand = operand_of(instruction, name)
    assert isinstance(operand, InLanes)
    (axis, rows), run = next(iter(instruction.extents_of(name).items())), operand.run_along("k")
    (slot, first_row, first_k), lane = origin, program.thread % operand.lanes
    part, word = (load(program.array(x, 1, "uint32"), [0]) for x in ("part", "word"))
    with program.unrolled("fragment", shape_of(fragments)[0]) as number:
        for register in range(0, operand.registers, run):
            row, k = (operand.position(x, lane, register) for x in (axis, "k"))
            bit = (first_k + k) * operand.bits
            source = tile.element(slot, first_row + number * rows + row, index(bit // 32), 32)
            program.emit(program.dialect.move(part, source, 4))
            bits = part >> cast("uint32", program.simplified(bit % 32))
            bits &= constant((1 << run * operand.bits) - 1, "uint32")
            bits <<= constant(register * operand.bits, "uint32")
            program.assign(word, word | bits if register else bits)
        program.assign(word, change(word))
        for byte in range(operand.carriers):
            value = cast("uint8", word >> constant(8 * byte, "uint32"))
            program.store(fragments, [number, 0, byte], value)
