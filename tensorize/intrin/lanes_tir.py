"""The TensorIR description and implementation of a warp's instruction, from its record."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import Range, TensorLoad

from tensorize.intrin.instruction import Instruction, Shape
from tensorize.intrin.lanes import (
    AXES,
    FragmentEmitter,
    InLanes,
    InWarp,
    SharedEmitter,
    WarpEmitter,
    operand_of,
)


def _index(value: Any) -> Any:
    return tirx.IntImm("int64", value) if isinstance(value, int) else value


def _at(buffer: Any, *indices: Any) -> Any:
    return tirx.BufferLoad(buffer, [_index(i) for i in indices])


def _buffer(name: str, shape: Sequence[int], dtype: str, scope: str, **options: Any) -> Any:
    extents = [_index(n) for n in shape]
    return tirx.decl_buffer(extents, dtype, name, scope=scope, layout=None, **options)


def _loops(extents: Sequence[int], kind: Any, body: Callable[..., Any]) -> Any:
    counters = [tirx.Var(f"i{depth}", "int64") for depth in range(len(extents))]
    nest = body(*counters)
    for counter, extent in reversed(list(zip(counters, extents, strict=True))):
        nest = tirx.For(counter, _index(0), _index(extent), kind, nest)
    return nest


def _region(buffer: Any) -> Any:
    return tirx.BufferRegion(buffer, [Range(_index(0), n) for n in buffer.ty.shape])


def _function(buffers: Sequence[Any], body: Any) -> Any:
    a, b, c = map(_region, buffers)
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [c, a, b], [c], "root", body))
    return tirx.PrimFunc(list(buffers), root).with_attr("s_tir", True)


def _element(operand: InWarp, dtype: str, buffer: Any, *indices: Any) -> Any:
    """An element's value as `dtype`. The last index counts elements, not carriers."""
    *outer, last = map(_index, indices)
    value = _at(buffer, *outer, last // operand.per_carrier)
    if operand.per_carrier > 1:
        value = tirx.Cast(operand.dtype, value >> tirx.Cast("uint8", last % 2 * 4))
    elif operand.carrier != operand.staged_dtype:
        value = tirx.reinterpret(operand.staged_dtype, value)
    return value if operand.staged_dtype == dtype else tirx.Cast(dtype, value)


def _product(
    instruction: Instruction,
    buffers: Sequence[Any],
    shape: Sequence[int],
    place: Callable[[str, dict[str, Any]], Sequence[Any]],
) -> Any:
    """The loops of `C += A * B`, where `place` finds an operand's element in its buffer."""

    def update(*counters: Any) -> Any:
        kinds = (tirx.IterVar.DataPar, tirx.IterVar.DataPar, tirx.IterVar.CommReduce)
        axes = [
            tirx.IterVar(Range(_index(0), _index(extent)), tirx.Var(name, "int64"), kind)
            for name, extent, kind in zip("mnk", shape, kinds, strict=True)
        ]
        point = {name: axis.var for name, axis in zip("mnk", axes, strict=True)}
        analyzer = tvm.sym.Analyzer()
        for axis in axes:
            analyzer.bind(axis.var, axis.dom)
        elements = (
            _element(operand_of(instruction, x), instruction.c.dtype, buffer, *place(x, point))
            for x, buffer in zip("abc", buffers, strict=True)
        )
        # `tensorize` simplifies the description, but not the block that it is compared with.
        a, b, c = map(analyzer.simplify, elements)
        regions = [_touched(x) for x in (c, a, b)]
        store = tirx.BufferStore(c.source, c + a * b, c.indices)
        block = s_tir.SBlock(axes, regions, regions[:1], "update", store)
        return s_tir.SBlockRealize(list(counters), True, block)

    return _loops(shape, tirx.ForKind.SERIAL, update)


def _touched(value: Any) -> Any:
    reads: list[Any] = []
    tvm_ffi.structural_walk(value, (TensorLoad, reads.append))
    spans = [Range.from_min_extent(i, _index(1)) for i in reads[0].indices]
    return tirx.BufferRegion(reads[0].source, spans)


def fragments(instruction: Instruction, name: str, repeat: Shape, offset_factor: int = 0) -> Any:
    """A lane's registers for one operand of a grid of instructions."""
    operand = operand_of(instruction, name)
    shape = [*(getattr(repeat, axis) for axis in AXES[name]), operand.carriers]
    return _buffer(
        name, shape, operand.carrier, "local", data_alignment=16, offset_factor=offset_factor
    )


def _fragment_product(instruction: Instruction, buffers: Sequence[Any], repeat: Shape) -> Any:
    """The product over fragments, with the lane left out of each index: its registers are its own.

    These loops name the work for `Schedule.tensorize`. One thread alone cannot run them.
    """
    steps = instruction.shape._asdict()

    def place(name: str, point: dict[str, Any]) -> list[Any]:
        inside = {axis: point[axis] % steps[axis] for axis in AXES[name]}
        register = operand_of(instruction, name).register_of(inside)
        return [*(point[axis] // steps[axis] for axis in AXES[name]), register]

    shape = [count * step for count, step in zip(repeat, instruction.shape, strict=True)]
    return _product(instruction, buffers, shape, place)


def on_fragments(instruction: Instruction, emitter: WarpEmitter, repeat: Shape) -> tuple[Any, Any]:
    """A grid of instructions on fragments that the caller loads, and keeps across k."""
    described, (a, b, c) = ([fragments(instruction, x, repeat, 1) for x in "abc"] for _ in range(2))

    def one(k: Any, m: Any, n: Any) -> Any:
        return emitter.multiply(instruction, _at(a, m, k, 0), _at(b, n, k, 0), _at(c, m, n, 0))

    return (
        _function(described, _fragment_product(instruction, described, repeat)),
        _function((a, b, c), _loops((repeat.k, repeat.m, repeat.n), tirx.ForKind.UNROLLED, one)),
    )


def in_place(
    instruction: Instruction, emitter: WarpEmitter, offsets: Mapping[str, Callable[..., Any]]
) -> tuple[Any, Any]:
    """One instruction that reads some operands where they lie, in a flat shared array.

    For each of those, `offsets` gives an element's index from its row, its k and its size.
    """

    def place(name: str, point: Mapping[str, Any]) -> list[Any]:
        operand, inside = operand_of(instruction, name), {x: point[x] for x in AXES[name]}
        if name in offsets:
            return [offsets[name](*inside.values(), operand.staged_bytes)]
        return [0, 0, operand.register_of(inside)]

    def parameter(name: str) -> Any:
        if name not in offsets:
            return fragments(instruction, name, Shape(1, 1, 1), 1)
        (last,) = place(name, {x: n - 1 for x, n in instruction.shape._asdict().items()})
        carrier = operand_of(instruction, name).carrier
        return _buffer(name, [last + 1], carrier, "shared.dyn", data_alignment=16, offset_factor=1)

    described, given = ([parameter(x) for x in "abc"] for _ in range(2))
    firsts = (_at(buffer, *[0] * len(buffer.ty.shape)) for buffer in given)
    return (
        _function(described, _product(instruction, described, instruction.shape, place)),
        _function(given, emitter.multiply(instruction, *firsts)),
    )


def _tile(instruction: Instruction, name: str) -> Any:
    operand = operand_of(instruction, name)
    rows, columns = (getattr(instruction.shape, axis) for axis in AXES[name])
    return _buffer(
        name.upper(),
        (rows, columns // operand.per_carrier),
        operand.carrier,
        "shared",
        strides=[tirx.Var(f"{name}_pitch", "int64"), _index(1)],
        offset_factor=1,
    )


def on_tiles(instruction: Instruction, emitter: WarpEmitter) -> tuple[Any, Any]:
    """One instruction on A[m, k], B[n, k] and C[m, n] in shared memory, for a warp along x."""
    described, tiles = ([_tile(instruction, x) for x in "abc"] for _ in range(2))
    product = _product(
        instruction, described, instruction.shape, lambda x, point: [point[i] for i in AXES[x]]
    )
    held = [fragments(instruction, x, Shape(1, 1, 1)) for x in "abc"]
    lane = tirx.Var("lane", "int64")

    def copy(name: str, is_store: bool = False) -> Any:
        operand, tile, fragment = (
            operand_of(instruction, name),
            *(buffers["abc".index(name)] for buffers in (tiles, held)),
        )
        if isinstance(emitter, FragmentEmitter):
            # TVM takes an `address_of` for no access, so it would leave out the barriers, and for
            # one element, so it would shrink the fragment.
            first, start = fragment.access_ptr("rw"), tile.access_ptr("w" if is_store else "r")
            pitch = tile.ty.strides[0] * operand.per_carrier
            if is_store:
                return emitter.store(instruction, start, pitch, first)
            return emitter.load(instruction, name, first, start, pitch)

        def one(carrier: Any) -> Any:
            assert isinstance(operand, InLanes)
            register = carrier * operand.per_carrier
            row, column = (_index(operand.position(x, lane, register)) for x in AXES[name])
            ends = _at(fragment, 0, 0, carrier), _at(tile, row, column // operand.per_carrier)
            to, source = ends[::-1] if is_store else ends
            return tirx.BufferStore(to.source, source, to.indices)

        return _loops([operand.carriers], tirx.ForKind.UNROLLED, one)

    a, b, c = (_at(fragment, 0, 0, 0) for fragment in held)
    if isinstance(emitter, SharedEmitter):
        start, pitch = tiles[1].access_ptr("r"), tiles[1].ty.strides[0]
        names, multiply = "ac", emitter.multiply_tile(instruction, a, start, pitch, c)
    else:
        names, multiply = "abc", emitter.multiply(instruction, a, b, c)
    steps = [tirx.AllocBuffer(held["abc".index(name)]) for name in names]
    steps += [*map(copy, names), multiply, copy("c", is_store=True)]
    lanes = _index(operand_of(instruction, "c").lanes)
    thread = tirx.IterVar(None, tirx.Var("x", "int64"), tirx.IterVar.ThreadIndex, "threadIdx.x")
    body = tirx.For(
        lane, _index(0), lanes, tirx.ForKind.THREAD_BINDING, tirx.SeqStmt(steps), thread
    )
    # TVM matches 32-bit indices in an intrinsic with a schedule of either width, but not 64-bit.
    both = {"description": _function(described, product), "implementation": _function(tiles, body)}
    narrowed = tirx.transform.ForceNarrowIndexToInt32()(tvm.IRModule(both))
    return narrowed["description"], narrowed["implementation"]
