"""What the SIMT kernels need to know of a GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from tensorize.intrin.lanes import InLanes
from tensorize.tir.expressions import Expr

Statement: TypeAlias = Any

# The widest access, in bytes. Every argument of a kernel is aligned to it.
VECTOR_BYTES = 16
# A launch should have blocks for this share of the processors.
FILLED_SHARE = 0.8


class Dialect(Protocol):
    """A vendor's spelling of what TensorIR cannot say. An address is a load of its element."""

    def barrier(self) -> Statement:
        """Wait for the block's threads, and see what they wrote."""

    def move(self, to: Expr, source: Expr, nbytes: int) -> Statement:
        """Copy up to `VECTOR_BYTES`, aligned to their own size, in one access."""

    def exchange(self, value: Expr, distance: int) -> Expr:
        """The value of the lane whose number differs from this one's by the bit `distance`."""

    def sealed(self, position: Expr) -> Expr:
        """The same index of 32 bits, which the compiler cannot mix with what is added to it."""

    def with_all_registers(self, body: Statement) -> Statement:
        """Tell the compiler not to spill registers in order to fit more blocks."""

    def round_to_tf32(self, value: Expr) -> Expr: ...

    def larger(self, a: Expr, b: Expr) -> Expr:
        """The larger float32, in one instruction. It passes over a NaN."""

    def rough_exp2(self, value: Expr) -> Expr:
        """The chip's own float32 instruction: a few units off, and 0 for a subnormal result."""

    def paired(self, low: Expr, high: Expr, dtype: str) -> Expr:
        """Two float32 from 0 to 1, each rounded to a nearest 16-bit float, in one uint32."""

    def copy_async(self, to: Expr, source: Expr, nbytes: int, is_valid: Expr | None) -> Statement:
        """Start a copy of 4, 8 or 16 bytes to shared memory, or of zeros if it is not valid.

        Nothing is read then, so the address may lie outside its tensor.
        """

    def commit_copies(self) -> Statement:
        """Close a group of copies."""

    def await_copies(self, pending: int) -> Statement:
        """Wait until only the last `pending` groups are under way."""

    def load_matrices(self, to: Expr, line: Expr, count: int, transposed: bool) -> Statement:
        """Load `count` matrices of 8 lines of 16 bytes, a register each.

        Lane `8 * i + j` names line j of matrix i. Lane `4 * j + w` gets word w of line j.
        """


@dataclass(frozen=True, eq=False)
class Surface:
    """Lines of global memory at equal distances. Its width and pitch are in bytes."""

    first: Expr
    width: int
    lines: int
    pitch: int
    # What the address of the first element is known to be a multiple of, in its tensor.
    alignment: int


class WarpLoads(Protocol):
    """Loads that a whole warp makes together, from one address."""

    def load_block(self, to: Expr, source: Expr, word_bytes: int, words: int) -> Statement:
        """Word i of lane l is word `i * lanes + l` from `source`, in shared or global memory."""

    def window_steps(self, operand: InLanes, surface: Surface, across: bool) -> int:
        """How many fragments along k one `load_window` fills; 0 if it cannot serve."""

    def load_window(
        self, to: Expr, operand: InLanes, surface: Surface, across: bool, line: Expr, byte: Expr
    ) -> Statement:
        """Fill fragments from a place in a surface, with zeros beyond its edges."""

    def prefetch(self, surface: Surface, line: Expr, byte: Expr) -> Statement:
        """Bring a cache line of as many lines as there are lanes nearer, where they exist."""


class Pace(NamedTuple):
    """The constants of the estimates. These are round figures, for chips with no fitted ones."""

    # In cycles: from asking global memory to its answer, and what a launch adds.
    latency: float = 600
    launch: float = 3500
    # What one processor takes from global memory, through the last cache.
    bytes_per_cycle: float = 32
    # These two turn cycles into times, and change no choice.
    cycles_per_nanosecond: float = 1.5
    bandwidth_share: float = 0.8


@dataclass(frozen=True)
class Device:
    dialect: Dialect
    lanes: int
    processors: int
    # The most for one block, and what the blocks on a processor share.
    shared_bytes: int
    processor_shared_bytes: int
    # The most for a kernel that declares its arrays one by one.
    static_shared_bytes: int
    threads: int
    processor_threads: int
    # In 32-bit words.
    thread_registers: int
    processor_registers: int
    # Multiply-accumulates of 16-bit floats that a processor does in a cycle.
    matrix_rate: int
    has_async_copy: bool
    has_matrix_loads: bool
    warp_loads: WarpLoads | None = None
    # Those that `loops.py` may choose from.
    main_loops: tuple[str, ...] = ("pipeline",)
    # The fewest tiles that the pipeline may keep in shared memory. One takes a second barrier.
    least_stages: int = 2
    # Whether to use `joined.py`, `turning.py` and `copying.py`.
    joins_instructions: bool = False
    turns_operands: bool = False
    copies_runs: bool = False
    # A statement that the compiler moves no instruction across, where it would undo the pipeline.
    order_fence: Callable[[], Statement] | None = None
    # Whether attention has one after each few products too, so that no loads pile up.
    fences_products: bool = False
    # The most in a block of the tiled kernel.
    most_warps: int = 16
    # Registers for addresses and counters.
    spare_registers: int = 40
    # The least that the compiler holds to address 16 bytes that are staged through registers.
    address_words: int = 0
    # Those for the results of fp8 products, where they wait to be added to the sums.
    fp8_registers: int = 0
    pace: Pace = Pace()  # noqa: RUF009

    def is_filled_by(self, blocks: int) -> bool:
        return blocks >= FILLED_SHARE * self.processors

    def resident(self, threads: int, registers: int, shared_bytes: int) -> int:
        """The blocks that a processor holds at once; 0 if one is too large."""
        fits = threads <= self.threads and registers <= self.thread_registers
        if not fits or shared_bytes > self.shared_bytes:
            return 0
        return min(
            self.processor_threads // threads,
            self.processor_registers // (threads * registers),
            self.processor_shared_bytes // max(shared_bytes, 1),
        )
