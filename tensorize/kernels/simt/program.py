"""Write the statements that each thread of a launch runs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import reduce

import tvm
from tvm import s_tir, tirx

from tensorize.intrin.lanes_tir import bound_loop, scoped_buffer
from tensorize.kernels.code import UNROLLED, Writer
from tensorize.kernels.kernel import Argument, Code
from tensorize.kernels.simt.device import VECTOR_BYTES, Device
from tensorize.sizes import Extent, is_fixed, largest
from tensorize.tir.expressions import (
    Axis,
    Buffer,
    Expr,
    Var,
    constant,
    dtype_of,
    index,
    is_zero,
    load,
    shape_of,
    substitute,
    vars_in,
)

MOST_BLOCKS = 2**31 - 1
# A loop's annotation, by the name that TVM's CUDA printer knows.
STAYS_ROLLED = "disable_unroll"


def power_of_two_over(count: int) -> int:
    """The least power of two that is no less than `count`."""
    return 1 << max(count - 1, 0).bit_length()


class Program(Writer):
    """A one-dimensional grid of one-dimensional blocks."""

    # Any that multiplies tiles does.
    takes_all_registers = False

    def __init__(self, device: Device, blocks: Extent, threads: int) -> None:
        super().__init__()
        self.device, self.dialect, self.threads = device, device.dialect, threads
        self._launch = {"blockIdx.x": Axis.new("block", blocks)}
        self._launch["threadIdx.x"] = Axis.new("thread", threads)
        self.block, self.thread = (axis.var for axis in self._launch.values())
        for axis in self._launch.values():
            self.bounds.add(axis)
        self._arrays: list[Buffer] = []
        self._named: dict[Var, Expr] = {}

    def assign(self, element: Expr, value: Expr) -> None:
        self.emit(tirx.BufferStore(element.source, value, element.indices))

    def barrier(self) -> None:
        self.emit(self.dialect.barrier())

    def keep_order(self) -> None:
        if fence := self.device.order_fence:
            self.emit(fence())

    def array(self, name: str, size: int, dtype: str, scope: str = "local") -> Buffer:
        # Shared memory starts on a bank boundary, which the swizzle relies on.
        alignment = 128 if scope == "shared.dyn" else VECTOR_BYTES
        return self.declare(scoped_buffer(name, [size], dtype, scope, data_alignment=alignment))

    def declare(self, buffer: Buffer) -> Buffer:
        self._arrays.append(buffer)
        return buffer

    def simplified(self, position: int | Expr) -> Expr:
        return self.bounds.simplify_index(position)

    def assumed(self, value: Expr, extent: int) -> Expr:
        """For a value that is only used where the caller knows it to be under `extent`."""
        if extent <= 1:
            return index(0)
        self.bounds.add(axis := Axis.new("known", extent))
        self._named[axis.var] = value
        return axis.var

    def point(self, axes: Sequence[Axis], *values: int | Expr) -> dict[Var, Expr]:
        return {axis.var: self.simplified(x) for axis, x in zip(axes, values, strict=True)}

    def at(self, value: Expr, point: Mapping[Var, int | Expr]) -> Expr:
        return self.bounds.simplify(substitute(value, point))

    def all_of(self, conditions: Iterable[Expr]) -> Expr | None:
        """The conjunction of conditions on indices; None if it always holds."""
        open_ones = [c for c in conditions if not self.bounds.analyzer.can_prove(c)]
        return reduce(tirx.And, map(self.simplified, open_ones)) if open_ones else None

    def unrolled(self, name: str, extent: int) -> AbstractContextManager[Expr]:
        """A loop that may index registers."""
        return self.loop(extent, UNROLLED, name)

    @contextmanager
    def nest(self, **extents: int) -> Iterator[list[Expr]]:
        """Several such loops, by their names, the outermost first."""
        with self.loops([Axis.new(*x) for x in extents.items()], UNROLLED) as point:
            yield list(point.values())

    def clear(self, sums: Buffer) -> None:
        rows, columns, registers = shape_of(sums)
        with self.nest(i=rows, j=columns, register=registers) as at:
            self.assign(load(sums, at), constant(0, dtype_of(sums)))

    @contextmanager
    def rolled(self, name: str, count: int | Expr, limit: Extent) -> Iterator[Expr]:
        """A loop whose body leaves no registers for a second copy of it."""
        with self.span(0, count, limit, name=name) as position:
            yield position
        if isinstance(position, tirx.Var):
            loop, marks = self._scopes[-1].pop(), {STAYS_ROLLED: tirx.const(True, "bool")}
            self.emit(tirx.For(position, loop.min, loop.extent, loop.kind, loop.body, None, marks))

    @contextmanager
    def when(self, *conditions: Expr) -> Iterator[None]:
        condition = self.all_of(conditions)
        with self._scope() as body:
            yield
        if body and (condition is None or not is_zero(condition)):
            inside = tirx.stmt_seq(*body)
            self.emit(inside if condition is None else tirx.IfThenElse(condition, inside, None))

    def code(self, arguments: Mapping[Buffer, Argument], reads_own_output: bool = False) -> Code:
        """The tensorized function, with those of the arguments that it uses."""
        body = tirx.stmt_seq(*self._scopes[0])
        body = substitute(body, self._named) if self._named else body
        blocks = self._launch["blockIdx.x"].extent
        if not is_fixed(blocks):  # a launch may have more
            body = tirx.IfThenElse(self.block < blocks, body, None)
        body = tirx.stmt_seq(*map(tirx.AllocBuffer, self._arrays), body)
        if self._tiles or self.takes_all_registers:
            body = self.dialect.with_all_registers(body)
        for tag, axis in reversed(self._launch.items()):
            body = bound_loop(axis.var, min(largest(axis.extent), MOST_BLOCKS), tag, body)
        used = vars_in(body)
        parameters = [buffer for buffer in arguments if buffer in used]
        # An expression that is written twice defines its variables twice.
        module = tvm.IRModule({"main": tirx.PrimFunc(parameters, body)})
        self._scopes[0] = [s_tir.transform.ConvertSSA()(module)["main"].body]
        # A compiler may move a load of a restricted pointer across a barrier.
        function = self.finish(parameters).with_attr("tirx.noalias", not reads_own_output)
        taken = tuple(arguments[buffer] for buffer in parameters)
        return Code(function, taken, None if is_fixed(blocks) else blocks)
