"""The TensorIR that every emitter needs: an instruction's meaning as a plain loop nest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tvm import s_tir, tirx
from tvm.ir import Range

from tensorize.graph.expressions import (
    Buffer,
    Expr,
    cast,
    dtype_of,
    index,
    load,
    loads_in,
    shape_of,
)
from tensorize.graph.storage import loaded, storage_type
from tensorize.intrin.operands import Operand


def operand_buffer(name: str, operand: Operand, shape: Sequence[int], strided: bool = False) -> Any:
    """A parameter that matches a region anywhere in a larger buffer."""
    strides = None
    if strided:
        strides = [tirx.Var("stride", "int64"), *([index(n) for n in shape[2:]]), index(1)]
    return tirx.decl_buffer(
        [index(n) for n in shape],
        storage_type(operand.staged_dtype),
        name,
        strides=strides,
        elem_offset=tirx.Var(f"{name}_offset", "int64"),
        data_alignment=1,
        offset_factor=1,
        layout=None,
    )


def function_over(*operands: Buffer, body: Any) -> Any:
    """The third operand is the sums, as in `Instruction.operands`."""
    a, b, c, *further = (
        tirx.BufferRegion(x, [Range(index(0), index(n)) for n in shape_of(x)]) for x in operands
    )
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [c, a, b, *further], [c], "root", body))
    return tirx.PrimFunc(list(operands), root).with_attr("s_tir", True)


def regions_read(value: Expr) -> list[Any]:
    return [
        tirx.BufferRegion(x.source, [Range.from_min_extent(i, index(1)) for i in x.indices])
        for x in loads_in(value)
    ]


def describe(
    operands: Sequence[tuple[Buffer, Operand]],
    spatial: Sequence[int],
    reducing: Sequence[int],
    indices: Callable[..., Sequence[Sequence[Expr]]],
) -> Any:
    """`C += A * B` over a grid, where `indices(*iterators)` says which element of each is meant."""
    kinds = [(n, tirx.IterVar.DataPar) for n in spatial]
    kinds += [(n, tirx.IterVar.CommReduce) for n in reducing]
    iterators = [
        tirx.IterVar(Range(index(0), index(n)), tirx.Var(f"v{at}", "int64"), kind)
        for at, (n, kind) in enumerate(kinds)
    ]
    places = indices(*(iterator.var for iterator in iterators))
    c = operands[2][0]
    a, b, total = (
        cast(dtype_of(c), loaded(load(buffer, at), operand.staged_dtype))
        for (buffer, operand), at in zip(operands, places, strict=True)
    )
    update = tirx.BufferStore(c, total + a * b, list(total.indices))
    regions = regions_read(update.value)
    loops = [tirx.Var(f"i{at}", "int64") for at in range(len(kinds))]
    block = s_tir.SBlock(iterators, regions, regions[:1], "update", update)
    body = s_tir.SBlockRealize(loops, True, block)
    for loop, (extent, _) in reversed(list(zip(loops, kinds, strict=True))):
        body = tirx.For(loop, index(0), index(extent), tirx.ForKind.SERIAL, body)
    return function_over(*(buffer for buffer, _ in operands), body=body)
