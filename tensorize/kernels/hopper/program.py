"""What Hopper's kernel needs of a program besides what all GPUs' do."""

from collections.abc import Iterator

from tvm import tirx

from tensorize.intrin.lanes_tir import scoped_buffer
from tensorize.kernels.hopper import ptx
from tensorize.kernels.hopper.tiling import CONSUMER_REGISTERS, PRODUCER_REGISTERS
from tensorize.kernels.simt.program import Program, power_of_two_over
from tensorize.kernels.simt.runs import item_bytes
from tensorize.tir.expressions import Axis, Buffer, Expr, bytes_of, cast, index, load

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

    def roles(self, consumers: int) -> Iterator[Expr | None]:
        """The caller's loop body for the producer's first warp, as None, and for each consumer."""
        lanes = self.device.lanes
        warp = self.named("warp", ptx.uniform(self.thread // lanes), self.threads // lanes)
        # Each role must be one side of a single branch, or registers cannot change hands.
        for is_producer in self.either(warp // WARPS < 1):
            if consumers > 1:
                change = ("dec", PRODUCER_REGISTERS) if is_producer else ("inc", CONSUMER_REGISTERS)
                self.emit(ptx.set_registers(*change))
            if is_producer:
                with self.when(warp < 1):
                    yield None
            else:
                yield self.named("consumer", warp // WARPS - 1, consumers)

    def pin(self, registers: Buffer) -> None:
        self.emit(ptx.pin(load(registers, [0, 0, 0]), bytes_of(registers) // 4))
