"""The TensorIR description and implementation of a warp's instruction, from its record."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul
from typing import Any

import tvm
from tvm import tirx
from tvm.ir import Range

from tensorize.intrin.description import for_any_index, function_over, loops, summing
from tensorize.intrin.instruction import Instruction, Shape
from tensorize.intrin.lanes import InLanes, InWarp, operand_of
from tensorize.sizes.tensors import FLOAT4
from tensorize.tir.expressions import Buffer, Expr, Var, index, load
from tensorize.tir.narrow_floats import decoded

ONE = Shape(1, 1, 1)


def scoped_buffer(
    name: str, shape: Sequence[int], dtype: str, scope: str, **options: Any
) -> Buffer:
    extents = [index(n) for n in shape]
    return tirx.decl_buffer(extents, dtype, name, scope=scope, layout=None, **options)


def bound_loop(var: Var, extent: int | Expr, tag: str, body: Any) -> Any:
    thread = tirx.IterVar(None, tirx.Var(tag, var.ty), tirx.IterVar.ThreadIndex, tag)
    start, count = (tirx.const(n, str(var.ty.dtype)) for n in (0, int(extent)))
    return tirx.For(var, start, count, tirx.ForKind.THREAD_BINDING, body, thread)


def _element(operand: InWarp, dtype: str, buffer: Any, *indices: Any) -> Any:
    """An element's value as `dtype`. The last index counts elements, not carriers."""
    *outer, last = map(index, indices)
    value = load(buffer, [*outer, last // operand.per_carrier])
    if operand.per_carrier > 1:
        value = value >> tirx.Cast("uint8", last % operand.per_carrier * operand.bits)
        is_float = operand.dtype == FLOAT4
        value = decoded(value, FLOAT4) if is_float else tirx.Cast(operand.dtype, value)
    elif operand.carrier != operand.staged_dtype:
        value = tirx.reinterpret(operand.staged_dtype, value)
    return value if operand.staged_dtype == dtype else tirx.Cast(dtype, value)


def _description(
    instruction: Instruction,
    buffers: Mapping[str, Any],
    shape: Sequence[int],
    place: Callable[[str, dict[str, Any]], Sequence[Any]],
) -> Any:
    """The loops of `C += term`, where `place` finds an operand's element in its buffer."""

    def update(*iterators: Any) -> tuple[Any, Any]:
        point, analyzer = dict(zip("mnk", iterators, strict=True)), tvm.sym.Analyzer()
        for iterator, extent in zip(iterators, shape, strict=True):
            analyzer.bind(iterator, Range(index(0), index(extent)))

        def read(name: str, **moved: Any) -> Any:
            at = {x: (point | moved)[x] // n for x, n in instruction.steps_of(name).items()}
            operand, dtype = operand_of(instruction, name), instruction.c.dtype
            # `tensorize` simplifies the description, but not the block that it is compared with.
            return analyzer.simplify(_element(operand, dtype, buffers[name], *place(name, at)))

        factors = (read(name) for name in buffers if name != "c")
        term = instruction.term(read, **point) if instruction.term else reduce(mul, factors)
        return read("c"), term

    return function_over(*buffers.values(), body=summing(shape[:2], shape[2:], update))


def _for_each(instruction: Instruction, make: Callable[[str], Any]) -> list[dict[str, Any]]:
    """Each operand's parameter, for the description and again for the implementation."""
    return [{name: make(name) for name in instruction.operands} for _ in range(2)]


def _first(buffer: Any) -> Any:
    return load(buffer, [0] * len(buffer.ty.shape))


def register_after(first: Expr, distance: int | Expr) -> Expr:
    """In the same fragment."""
    *fragment, register = first.indices
    return load(first.source, [*fragment, register + distance])


def fragments(instruction: Instruction, name: str, repeat: Shape, offset_factor: int = 0) -> Any:
    """A lane's registers for one operand of a grid of instructions."""
    operand = operand_of(instruction, name)
    shape = [*(getattr(repeat, axis) for axis in instruction.steps_of(name)), operand.carriers]
    return scoped_buffer(
        name, shape, operand.carrier, "local", data_alignment=16, offset_factor=offset_factor
    )


def on_fragments(
    instruction: Instruction, multiply: Callable[..., Any], repeat: Shape
) -> tuple[Any, Any]:
    """A grid of instructions on fragments that the caller loads, and keeps across k.

    The description leaves the lane out of each index, since its registers are its own. So it only
    names the work for `Schedule.tensorize`: one thread alone cannot run it.
    """
    described, given = _for_each(instruction, lambda x: fragments(instruction, x, repeat, 1))

    def place(name: str, at: dict[str, Any]) -> list[Any]:
        extents = instruction.extents_of(name).items()
        register = operand_of(instruction, name).register_of({x: at[x] % n for x, n in extents})
        return [*(at[x] // n for x, n in extents), register]

    def one(k: Any, m: Any, n: Any) -> Any:
        at = {"m": m, "n": n, "k": k}
        firsts = {x: load(given[x], [*(at[y] for y in instruction.steps_of(x)), 0]) for x in given}
        return multiply(instruction, **firsts)

    shape = [count * step for count, step in zip(repeat, instruction.shape, strict=True)]
    body = loops((repeat.k, repeat.m, repeat.n), tirx.ForKind.UNROLLED, one)
    description = _description(instruction, described, shape, place)
    return description, function_over(*given.values(), body=body)


def in_place(
    instruction: Instruction,
    multiply: Callable[..., Any],
    offsets: Mapping[str, Callable[..., Any]],
) -> tuple[Any, Any]:
    """One instruction that reads some operands where they lie, in a flat shared array.

    For each of those, `offsets` gives an element's index from its row, its k and its size.
    """

    def place(name: str, at: Mapping[str, Any]) -> list[Any]:
        operand = operand_of(instruction, name)
        if name in offsets:
            return [offsets[name](*at.values(), operand.staged_bytes)]
        return [*[0] * len(at), operand.register_of(at)]

    def parameter(name: str) -> Any:
        if name not in offsets:
            return fragments(instruction, name, ONE, 1)
        (last,) = place(name, {x: n - 1 for x, n in instruction.extents_of(name).items()})
        carrier = operand_of(instruction, name).carrier
        return scoped_buffer(
            name, [last + 1], carrier, "shared.dyn", data_alignment=16, offset_factor=1
        )

    described, given = _for_each(instruction, parameter)
    body = multiply(instruction, **{name: _first(buffer) for name, buffer in given.items()})
    description = _description(instruction, described, instruction.shape, place)
    return description, function_over(*given.values(), body=body)


@dataclass(frozen=True)
class Copy:
    """One operand's tile in shared memory, and a lane's fragment of it."""

    name: str
    operand: InWarp
    axes: Sequence[str]
    tile: Any
    fragment: Any
    lane: Any

    @property
    def first(self) -> Any:
        return _first(self.fragment)

    @property
    def allocation(self) -> Any:
        return tirx.AllocBuffer(self.fragment)

    @property
    def pitch(self) -> Any:
        return self.tile.ty.strides[0] * self.operand.per_carrier

    def by_layout(self, is_store: bool) -> Any:
        operand = self.operand
        assert isinstance(operand, InLanes)

        def one(carrier: Any) -> Any:
            register = carrier * operand.per_carrier
            *rows, column = (index(operand.position(x, self.lane, register)) for x in self.axes)
            held = load(self.fragment, [*[0] * len(self.axes), carrier])
            lying = load(self.tile, [*rows, column // operand.per_carrier])
            to, source = (lying, held) if is_store else (held, lying)
            return tirx.BufferStore(to.source, source, to.indices)

        return loops([operand.carriers], tirx.ForKind.UNROLLED, one)


def _tile(instruction: Instruction, name: str) -> Any:
    operand, (*rows, columns) = operand_of(instruction, name), instruction.extents_of(name).values()
    return scoped_buffer(
        name.upper(),
        (*rows, columns // operand.per_carrier),
        operand.carrier,
        "shared",
        strides=[*(tirx.Var(f"{name}_pitch", "int64") for _ in rows), index(1)],
        offset_factor=1,
    )


def on_tiles(
    instruction: Instruction, statements: Callable[[Instruction, Mapping[str, Copy]], list[Any]]
) -> tuple[Any, Any]:
    """One instruction on A[m, k], B[n, k] and C[m, n] in shared memory, for a warp along x."""
    described, tiles = _for_each(instruction, lambda name: _tile(instruction, name))
    lane, copies = tirx.Var("lane", "int64"), {}
    for name, tile in tiles.items():
        operand, axes = operand_of(instruction, name), list(instruction.steps_of(name))
        copies[name] = Copy(name, operand, axes, tile, fragments(instruction, name, ONE), lane)
    steps = tirx.stmt_seq(*statements(instruction, copies))
    body = bound_loop(lane, copies["c"].operand.lanes, "threadIdx.x", steps)
    description = _description(
        instruction, described, instruction.shape, lambda _, at: list(at.values())
    )
    return for_any_index(description, function_over(*tiles.values(), body=body))
