"""What Hopper's kernel needs of a program besides what all GPUs' do."""

from collections.abc import Mapping

from tvm import tirx

from tensorize.intrin.lanes_tir import scoped_buffer
from tensorize.kernels.kernel import Argument, Code
from tensorize.kernels.simt.device import Device
from tensorize.kernels.simt.program import Program, power_of_two_over
from tensorize.kernels.simt.runs import item_bytes
from tensorize.tir.expressions import Axis, Buffer, Expr, Var, bytes_of, cast, index, substitute


class GroupProgram(Program):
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
