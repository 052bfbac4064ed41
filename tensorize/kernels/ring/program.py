"""What a kernel with a ring needs of a program besides what all GPUs' do."""

from tvm import tirx

from tensorize.intrin.lanes_tir import scoped_buffer
from tensorize.kernels.ring import ptx
from tensorize.kernels.simt.program import Program, power_of_two_over
from tensorize.kernels.simt.runs import item_bytes
from tensorize.tir.expressions import Axis, Buffer, Expr, bytes_of, cast, index

# Of a warp group.
WARPS = 4


class GroupProgram(Program):
    takes_all_registers = True

    def shared(self, nbytes: int, alignment: int) -> Buffer:
        return self.declare(
            scoped_buffer("ring", [nbytes], "uint8", "shared.dyn", data_alignment=alignment)
        )

    def view(self, memory: Buffer, dtype: str) -> Buffer:
        """The same bytes as another type."""
        count = bytes_of(memory) // item_bytes(tirx.Var("item", dtype))
        buffer = scoped_buffer("tiles", [count], dtype, "shared.dyn", data_alignment=16)
        self.emit(tirx.DeclBuffer(buffer, data=memory.data))
        return buffer

    def named(self, name: str, value: Expr, extent: int) -> Expr:
        """A value that is computed once, and that the caller knows to be under `extent`."""
        if extent == 1:
            return index(0)
        axis, held = Axis.new(name, extent), tirx.Var(name, "int32")
        self.bounds.add(axis)
        self.emit(tirx.Bind(held, cast("int32", value)))
        # The lowering narrows an index to 32 bits only if each use shows the value's range.
        self._named[axis.var] = cast("int64", held) % power_of_two_over(extent)
        return axis.var

    def warp(self) -> Expr:
        """Its number in the block, such that the compiler knows that its lanes share it."""
        lanes = self.device.lanes
        return self.named("warp", ptx.uniform(self.thread // lanes), self.threads // lanes)

    def signal(self, barrier: Expr, in_leader: bool = False) -> None:
        """One arrival for the warp: in its own block, or in the first of the cluster."""
        with self.when(self.thread % self.device.lanes < 1):
            self.emit(ptx.arrive_in(index(0), barrier) if in_leader else ptx.arrive(barrier))

    def await_use(self, barrier: Expr, use: Expr, slots: int, earlier: int = 0) -> None:
        """For a barrier that completes once in so many uses: that use's phase, or one before."""
        self.emit(ptx.await_phase(barrier, self.simplified((use // slots + earlier) % 2)))
