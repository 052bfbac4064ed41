"""One way to cut a contraction into blocks, warps and instructions, and what it costs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from tensorize.intrin.instruction import Shape
from tensorize.intrin.lanes import InLanes
from tensorize.intrin.operands import AXES
from tensorize.intrin.warp_emitters import FragmentEmitter
from tensorize.kernels.simt.codes import LaneCodes
from tensorize.kernels.simt.contraction import Contraction, Matrix
from tensorize.kernels.simt.device import VECTOR_BYTES, Device
from tensorize.kernels.simt.fragments import block_word_bytes
from tensorize.kernels.simt.staging import is_asynchronous
from tensorize.kernels.simt.tiles import BANK_BYTES, Layout, Padded, Panels, Swizzled
from tensorize.kernels.simt.turning import rows_turned
from tensorize.sizes import largest
from tensorize.support.integers import ceil_div

# Extra sums at the end of each row in shared memory, so that rows start in different banks.
SUMS_PADDING = 8
# Round figures for the estimate, in cycles of one processor.
BARRIER, PLAIN_RATE, SCHEDULERS = 40, 64, 4
# Less work is over before more blocks, or a second launch, could help.
LEAST_BYTES, LEAST_MACS = 1 << 20, 1 << 26
# The instructions that make one operand of its code, and those that a warp spends on each tile.
UNPACKING_STEPS, LOOP_STEPS = 4, 30


def layout_for(matrix: Matrix, tile: tuple[int, int], device: Device, threads: int) -> Layout:
    """For a tile of so many rows and k, which `threads` stage."""
    lines, along = tile[::-1] if matrix.across else tile
    bits, shape = matrix.operand.bits, matrix.instruction.shape
    line_bytes = along * bits // 8
    if device.warp_loads and block_word_bytes(matrix.operand) and not matrix.across:
        return Panels(lines, line_bytes, shape.k * bits // 8)
    if not isinstance(matrix.instruction.emit, FragmentEmitter):
        return Swizzled(lines, line_bytes, rows_turned(matrix, lines, line_bytes, threads))
    step = getattr(shape, AXES[matrix.name][0]) if matrix.across else shape.k
    return Padded(lines, line_bytes, step * bits // 8)


def loads_for(matrix: Matrix, layout: Layout, threads: int) -> int:
    """The loads from global memory that fetch a tile."""
    rows = rows_turned(matrix, layout.lines, layout.line_bytes, threads)
    width = matrix.run.width * rows
    return layout.lines * layout.line_bytes // (width * matrix.operand.staged_bytes)


def staging_registers(matrix: Matrix, layout: Layout, device: Device, threads: int) -> int:
    """For each thread: the addresses, and what waits to be delivered."""
    words = ceil_div(loads_for(matrix, layout, threads), threads)
    words *= 2 if matrix.window and matrix.window.taps else 1
    if is_asynchronous(matrix, device):
        return words
    pieces = ceil_div(layout.lines * layout.line_bytes, threads * VECTOR_BYTES)
    pieces = max(pieces, rows_turned(matrix, layout.lines, layout.line_bytes, threads))
    words = max(words, pieces * device.address_words)
    return words + int(pieces * matrix.growth * VECTOR_BYTES / 4)


@dataclass(frozen=True, eq=False)
class Tiling:
    problem: Contraction
    # A warp's sums, in elements.
    tile_m: int
    tile_n: int
    # A block's warps. Those along k each sum a share of every tile, and add up at the end.
    warps_m: int
    warps_n: int
    warps_k: int
    # A warp's instructions along k for each tile.
    steps: int
    # The tiles that shared memory holds at once.
    stages: int

    @cached_property
    def repeat(self) -> Shape:
        shape = self.problem.instruction.shape
        return Shape(self.tile_m // shape.m, self.tile_n // shape.n, 1)

    @cached_property
    def block(self) -> Shape:
        depth = self.warps_k * self.steps * self.problem.instruction.shape.k
        return Shape(self.warps_m * self.tile_m, self.warps_n * self.tile_n, depth)

    @cached_property
    def counts(self) -> Shape:
        axes = self.problem.m, self.problem.n, self.problem.k
        return Shape(*(ceil_div(x.extent, n) for x, n in zip(axes, self.block, strict=True)))

    @property
    def blocks(self) -> int:
        return self.problem.batch.extent * self.counts.m * self.counts.n

    @property
    def leaves_idle(self) -> bool:
        """Whether it has too few blocks, for a product that takes longer than its launch."""
        problem = self.problem
        rows = problem.batch.extent * (problem.m.extent + problem.n.extent)
        is_large = rows * problem.k.extent * problem.a.operand.bits >= 8 * LEAST_BYTES
        is_large |= problem.batch.extent * problem.m.extent * problem.n.extent * 4 >= LEAST_BYTES
        return is_large and not problem.device.is_filled_by(self.blocks)

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n * self.warps_k

    @property
    def threads(self) -> int:
        return self.warps * self.problem.device.lanes

    @property
    def staging_threads(self) -> int:
        return self.threads

    @property
    def slots(self) -> int:
        return min(self.stages, largest(self.counts.k))

    @property
    def codes(self) -> LaneCodes | None:
        """Set if B goes straight to registers."""
        return self.problem.codes

    @property
    def staged(self) -> tuple[Matrix, ...]:
        problem = self.problem
        return (problem.a,) if self.codes else (problem.a, problem.b, *problem.words)

    @cached_property
    def layouts(self) -> tuple[Layout, ...]:
        device, threads = self.problem.device, self.staging_threads
        tiles = ((x, (self.block[x.side], self.block.k // x.k_step)) for x in self.staged)
        return tuple(layout_for(x, tile, device, threads) for x, tile in tiles)

    @property
    def ends_in_registers(self) -> bool:
        return self.warps_k == 1 and isinstance(self.problem.instruction.c, InLanes)

    @property
    def trades_sums(self) -> bool:
        """Plain tiles take long enough anyway, and run where only whole blocks can shuffle."""
        return self.problem.instruction.family != "plain"

    @property
    def sums_pitch(self) -> int:
        return self.block.n + SUMS_PADDING

    @cached_property
    def shared_bytes(self) -> int:
        """The sums reuse the tiles' memory."""
        sums = (self.warps_k - 1) * self.block.m * self.block.n
        if not isinstance(self.problem.instruction.c, InLanes):
            sums = self.warps_k * self.block.m * self.sums_pitch
        tiles = self.slots * sum(layout.nbytes for layout in self.layouts)
        return max(tiles, sums * self.problem.instruction.c.staged_bytes)

    @cached_property
    def _fragment_bytes(self) -> int:
        """What a warp's registers take from shared memory in one step."""
        problem, total = self.problem, 0
        sides = (problem.a, self.tile_m, self.repeat.m), (problem.b, self.tile_n, self.repeat.n)
        for matrix, rows, count in sides:
            operand = matrix.operand
            if isinstance(operand, InLanes):
                total += count * operand.lanes * operand.registers * operand.bits // 8
            else:
                total += rows * problem.instruction.shape.k * operand.bits // 8
        return total

    @cached_property
    def _accesses(self) -> list[tuple[Matrix, int, int]]:
        """For each operand, a tile's bytes and the loads that fetch them."""
        return [
            (matrix, x.lines * x.line_bytes, loads_for(matrix, x, self.staging_threads))
            for matrix, x in zip(self.staged, self.layouts, strict=True)
        ]

    @cached_property
    def registers(self) -> int:
        """An estimate, for each thread."""
        device = self.problem.device
        sums = self.tile_m * self.tile_n * self.problem.instruction.c.staged_bytes
        words = (sums + 2 * self._fragment_bytes) // (4 * device.lanes) + device.spare_registers
        for matrix, layout in zip(self.staged, self.layouts, strict=True):
            words += staging_registers(matrix, layout, device, self.staging_threads)
        words += self.codes.registers(self.repeat.n, self.steps) if self.codes else 0
        words += sum(3 * self.repeat[x.side] for x in self.problem.words)
        # Few lanes that gather bytes can overflow even the smallest tile. It must do, and spills.
        shape = self.problem.instruction.shape
        is_smallest = self.warps == 1 and self.block[:2] == (shape.m, shape.n) and self.steps <= 2
        return min(words, device.thread_registers) if is_smallest else words

    @cached_property
    def resident(self) -> int:
        return self.problem.device.resident(self.threads, self.registers, self.shared_bytes)

    @cached_property
    def tile_cycles(self) -> tuple[float, float, float]:
        """What one tile of one block takes of the multipliers, shared memory and global memory."""
        problem, device = self.problem, self.problem.device
        bits = problem.a.operand.bits
        is_plain = problem.instruction.family == "plain" or bits > 32
        rate = PLAIN_RATE if is_plain else device.matrix_rate * 16 / bits * problem.a.k_step
        size = sum(size for _, size, _ in self._accesses)
        fragments = self.warps * self.steps * self._fragment_bytes
        # A line shorter than a cache line uses global memory badly.
        narrow = sum(
            size * max(matrix.growth, 64 / layout.line_bytes)
            for (matrix, size, _), layout in zip(self._accesses, self.layouts, strict=True)
        )
        issue = sum(loads for _, _, loads in self._accesses) * SCHEDULERS / device.lanes
        unpacking = 0.0
        if self.codes:  # each row of warps does it again
            count = self.warps_m * self.block.n * self.block.k
            narrow += self.block.n * self.block.k * self.codes.bits / 8
            unpacking = count * UNPACKING_STEPS / PLAIN_RATE
        return (
            max(self.block.m * self.block.n * self.block.k / rate, unpacking),
            (fragments + size) / BANK_BYTES,
            max(narrow / device.pace.bytes_per_cycle, issue),
        )

    @cached_property
    def cycles(self) -> float:
        """An estimate that serves to rank tilings. It is no prediction of time."""
        device = self.problem.device
        each = ceil_div(self.blocks, device.processors)
        together = min(each, self.resident)
        math, shared, memory = self.tile_cycles
        # A lone warp cannot keep its scheduler busy.
        warps = together * self.warps
        math *= max(1, SCHEDULERS / warps) * (1 + 0.5 / max(warps, SCHEDULERS))
        busy = max(math, shared, memory) + 0.25 * (math + shared + memory)
        busy += LOOP_STEPS * self.warps / SCHEDULERS
        is_ahead = all(is_asynchronous(matrix, device) for matrix, _, _ in self._accesses)
        wait = device.pace.latency / (self.stages - 1 if is_ahead and not self.codes else 1)
        # Some loads take much longer than most, so a deeper pipeline always helps a little.
        tile = max(together * busy, wait) + wait / 8 + BARRIER
        if self.stages == 1 and self.slots:  # nothing is multiplied while the tile is replaced
            tile += BARRIER + self.shared_bytes / BANK_BYTES / together
        sums = self.warps_k * self.block.m * self.block.n * 4
        finish = together * sums / device.pace.bytes_per_cycle + BARRIER * (
            not self.ends_in_registers
        )
        return each / together * (self.counts.k * tile + device.pace.latency + finish)
