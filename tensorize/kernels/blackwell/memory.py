"""A block's tensor memory, and the statements that reach it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm import tirx

from tensorize.intrin.nvidia import tcgen05_emitters as text
from tensorize.intrin.nvidia.emitters import device_call
from tensorize.intrin.nvidia.wgmma_emitters import CHUNK_BYTES, Panels, volatile
from tensorize.kernels.ring.program import WARPS, GroupProgram
from tensorize.tir.expressions import Expr, cast, index, load

# The ways to move a warp's words, with the words of one repeat. SUMS lie as those of `mma` do,
# FACTORS as its 16-bit A, and ROWS one for each lane.
SUMS, FACTORS, ROWS = ("16x256b", 4), ("16x128b", 2), ("32x32b", 1)
# The warp that owns the memory, and issues the products.
ISSUER = 1


class TensorMemory:
    """Of one block or of a pair. `word` is shared memory to tell the address in."""

    def __init__(self, program: GroupProgram, word: Expr, columns: int, blocks: int = 1) -> None:
        self.program, self.word, self.columns, self.blocks = program, word, columns, blocks
        self._start = load(program.array("tensor_memory", 1, "uint32"), [0])

    @contextmanager
    def allocated(self, meet: Callable[[], None]) -> Iterator[Expr]:
        """Yields the warp's number. `meet` is a barrier for all the threads that use it."""
        program, form = self.program, f"{self.columns}_{self.blocks}"
        warp = program.warp()
        if self.blocks > 1:  # the other block must have started
            meet()
        with program.when(tirx.EQ(warp, index(ISSUER))):
            body = text.allocating(self.columns, self.blocks) + "\n"
            body += volatile(
                f"tcgen05.relinquish_alloc_permit.cta_group::{self.blocks}.sync.aligned"
            )
            program.emit(device_call(f"allocate_{form}", body, word=("void*", self.word)))
        self._meet(meet)
        program.emit(program.dialect.move(self._start, self.word, 4))
        yield warp
        self._meet(meet)
        with program.when(tirx.EQ(warp, index(ISSUER))):
            body = text.freeing(self.columns, self.blocks)
            program.emit(device_call(f"free_{form}", body, address=("unsigned", self._start)))

    def _meet(self, meet: Callable[[], None]) -> None:
        self.program.emit(device_call("before_sync", text.BEFORE_SYNC))
        meet()
        self.program.emit(device_call("after_sync", text.AFTER_SYNC))

    def at(self, column: int | Expr, lane: int | Expr = 0) -> Expr:
        return self._start + cast("uint32", self.program.simplified(lane * (1 << 16) + column))

    def quarter(self, warp: Expr) -> Expr:
        """The first of the lanes that a warp can reach."""
        return warp % WARPS * self.program.device.lanes

    def move(self, verb: str, way: tuple[str, int], first: Expr, count: int, address: Expr) -> None:
        """`ld` or `st` so many registers from the first. They are a power of two."""
        form = f"{way[0]}.x{count // way[1]}"
        ends = {"words": ("void*", first), "address": ("unsigned", address)}
        body = text.moving(verb, form, count)
        self.program.emit(device_call(f"{verb}_{form}", body, "void", **ends))

    def copy_scales(self, address: Expr, atom: Expr) -> None:
        """To every quarter of the lanes, in order with the products."""
        opcode = f"tcgen05.cp.cta_group::{self.blocks}.32x128b.warpx4"
        source = text.described("atom", Panels(False, CHUNK_BYTES, 32))
        body = f'  asm volatile("{opcode} [%0], %1;" :: "r"(address), {source} : "memory");'
        ends = {"address": ("unsigned", address), "atom": ("void*", atom)}
        self.program.emit(device_call(f"copy_scales_{self.blocks}", body, "void", **ends))

    def commit(self, barrier: Expr) -> None:
        body = text.committing(self.blocks)
        self.program.emit(device_call(f"commit_{self.blocks}", body, barrier=("void*", barrier)))

    def await_use(self, barrier: Expr, use: Expr, slots: int, earlier: int = 0) -> None:
        self.program.await_use(barrier, use, slots, earlier)
        self.program.emit(device_call("after_sync", text.AFTER_SYNC))

    def signal(self, barrier: Expr) -> None:
        """To the issuer, that this warp's moves are over."""
        self.program.emit(device_call("before_signal", text.BEFORE_SYNC + "\n  __syncwarp();"))
        self.program.signal(barrier, in_leader=self.blocks > 1)
