"""The TensorIR that every emitter needs: an instruction's meaning as a plain loop nest."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import reduce
from operator import mul
from typing import Any

from tvm import IRModule, s_tir, tirx
from tvm.ir import Range

from tensorize.intrin.instruction import Instruction
from tensorize.intrin.operands import Operand
from tensorize.tir.expressions import (
    Buffer,
    Expr,
    cast,
    dtype_of,
    index,
    load,
    loads_in,
    shape_of,
)
from tensorize.tir.storage import loaded, storage_type

Shapes = Sequence[Sequence[int]]


def operand_buffer(
    name: str, operand: Operand, shape: Sequence[int], strided: bool = False, scope: str = "global"
) -> Any:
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
        scope=scope,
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


def for_any_index(description: Any, implementation: Any) -> tuple[Any, Any]:
    """TVM matches 32-bit indices in an intrinsic with a schedule of either width, but not 64."""
    both = IRModule({"description": description, "implementation": implementation})
    narrowed = tirx.transform.ForceNarrowIndexToInt32()(both)
    return narrowed["description"], narrowed["implementation"]


def parameters(
    instruction: Instruction, shapes: Shapes, strided: Container[str] = (), sums_in: str = "global"
) -> list[Any]:
    """One for each operand. `strided` names those whose rows may lie any distance apart."""
    pairs = zip(instruction.operands.items(), shapes, strict=True)
    return [
        operand_buffer(
            name.upper(), x, shape, name in strided, sums_in if name == "c" else "global"
        )
        for (name, x), shape in pairs
    ]


def loops(extents: Sequence[int], kind: Any, body: Callable[..., Any]) -> Any:
    counters = [tirx.Var(f"i{depth}", "int64") for depth in range(len(extents))]
    nest = body(*counters)
    for counter, extent in reversed(list(zip(counters, extents, strict=True))):
        nest = tirx.For(counter, index(0), index(extent), kind, nest)
    return nest


def summing(spatial: Sequence[int], reducing: Sequence[int], update: Callable[..., Any]) -> Any:
    """The loops of `total += term`, where `update(*iterators)` gives the two."""
    kinds = [(n, tirx.IterVar.DataPar) for n in spatial]
    kinds += [(n, tirx.IterVar.CommReduce) for n in reducing]
    iterators = [
        tirx.IterVar(Range(index(0), index(n)), tirx.Var(f"v{at}", "int64"), kind)
        for at, (n, kind) in enumerate(kinds)
    ]
    total, term = update(*(iterator.var for iterator in iterators))
    store = tirx.BufferStore(total.source, total + term, list(total.indices))
    regions = [
        tirx.BufferRegion(x.source, [Range.from_min_extent(i, index(1)) for i in x.indices])
        for x in loads_in(store.value)
    ]
    block = s_tir.SBlock(iterators, regions, regions[:1], "update", store)
    extents, serial = [*spatial, *reducing], tirx.ForKind.SERIAL
    return loops(extents, serial, lambda *at: s_tir.SBlockRealize(list(at), True, block))


def describe(
    instruction: Instruction,
    shapes: Shapes,
    spatial: Sequence[int],
    reducing: Sequence[int],
    indices: Callable[..., Sequence[Sequence[Expr]]],
    sums_in: str = "global",
    is_turned: bool = False,
) -> Any:
    """A CPU's product over a grid. `indices(*iterators)` says which element of each is meant.

    If it is turned, B comes first, in the product and among the parameters.
    """
    buffers = parameters(instruction, shapes, sums_in=sums_in)

    def update(*iterators: Expr) -> tuple[Expr, Expr]:
        places = zip(buffers, instruction.operands.values(), indices(*iterators), strict=True)
        a, b, total, *further = (
            cast(dtype_of(buffers[2]), loaded(load(buffer, at), operand.staged_dtype))
            for buffer, operand, at in places
        )
        return total, reduce(mul, further, b * a if is_turned else a * b)

    ordered = [buffers[1], buffers[0], *buffers[2:]] if is_turned else buffers
    return function_over(*ordered, body=summing(spatial, reducing, update))
