"""A tile on a CPU: copy A and B to dense matrices, run the target's own kernel, add to C."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tvm
from tvm import s_tir, tirx

from tensorize.graph.ir import Combiner, Origin, Reduction, Stage
from tensorize.graph.mapping import Mapping, Roles
from tensorize.intrin.instruction import Instruction
from tensorize.kernels.code import PARALLEL, SERIAL, Writer
from tensorize.kernels.directive.tile import Tile
from tensorize.kernels.kernel import Code, Kernel
from tensorize.support.host import AMX_PERMISSION
from tensorize.tir.expressions import (
    Axis,
    Buffer,
    Expr,
    bytes_of,
    cast,
    index,
    load,
    new_buffer,
    rewrite,
)
from tensorize.tir.storage import loaded, storage_type
from tensorize.workarounds.view_stores import without_stores_to_views

LARGEST_ON_STACK = 32 << 10


def on_cpu(
    tile: Tile, record: Instruction, generate: Callable[[Kernel], Code], may_fork: bool
) -> tuple[Any, Any]:
    """The statement, and the attributes that the target wants on a function that holds it."""
    orders = [
        "mk" if tile.runs_along_k(tile.a) else "km",
        "nk" if tile.runs_along_k(tile.b) else "kn",
        "mn",
    ]
    code = generate(_dense_kernel(tile, record, orders))
    function = _for_tvm_pipeline(code.function)
    a, b, c = (function.params[code.arguments.index(at)] for at in range(3))
    writer, extents = Writer(), tile.shape._asdict()
    for buffer in function.params:
        pinned = {"disable_lower_builtin": True} if bytes_of(buffer) <= LARGEST_ON_STACK else {}
        writer.emit(_whole(tirx.AllocBuffer(buffer, annotations=pinned)))

    def each(buffer: Buffer, order: str, statement: Callable[[dict[str, Expr], Expr], Any]) -> None:
        rows, columns = (extents[role] for role in order)
        with writer.loop(rows, name=order[0]) as i, writer.loop(columns, name=order[1]) as j:
            place = dict(zip(order, (i, j), strict=True))
            writer.emit(statement(place, load(buffer, [i * columns + j])))

    def copy(value: Expr, dtype: str, at: dict[str, Expr], to: Expr) -> Any:
        element = tile.element(value, at, dtype)
        return tirx.BufferStore(to.source, element, to.indices)

    each(a, orders[0], functools.partial(copy, tile.a, record.a.staged_dtype))
    each(b, orders[1], functools.partial(copy, tile.b, record.b.staged_dtype))
    body = with_permission(function.body, record)
    writer.emit(body if may_fork else rewrite(body, tirx.For, _in_one_thread))
    each(c, orders[2], lambda at, total: tile.store(at, tile.added(at, total)))
    return writer.finish([]).body.block.body, function.attrs


def _dense_kernel(tile: Tile, record: Instruction, orders: list[str]) -> Kernel:
    every = {role: Axis.new(role, extent) for role, extent in tile.shape._asdict().items()}
    axes = {role: (axis,) if axis.extent > 1 else () for role, axis in every.items()}

    def element(name: str, order: str) -> Expr:
        rows, columns = (every[role] for role in order)
        dtype = storage_type(record.operands[name].staged_dtype)
        i, j = (axis.var if axis.extent > 1 else index(0) for axis in (rows, columns))
        buffer = new_buffer([rows.extent * columns.extent], dtype, f"tile_{name}")
        return load(buffer, [i * columns.extent + j])

    a, b, c = map(element, "abc", orders)
    term = tirx.Mul(
        cast(tile.total_type, loaded(a, record.a.staged_dtype)),
        cast(tile.total_type, loaded(b, record.b.staged_dtype)),
    )
    name, total = tile.settings.block, tirx.Var("total", tile.total_type)
    reduction = Reduction(Combiner.SUM, axes["k"], term, total, Origin(name))
    stage = Stage(c.source, tuple(c.indices), axes["m"] + axes["n"], total, name, reduction)
    mapping = Mapping(Roles((), axes["m"], axes["n"], axes["k"]), record)
    return Kernel((stage,), (a.source, b.source, c.source), frozenset(), mapping)


def _for_tvm_pipeline(function: Any) -> Any:
    """One of our kernels without its blocks, in a form that TVM's own passes leave right."""
    module = tvm.IRModule({"main": function})
    for step in (
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
        s_tir.transform.StmtSimplify(),  # TVM can bound a ramp, but not a sum with one
    ):
        module = step(module)
    function = without_stores_to_views(module["main"])
    return function.with_body(rewrite(function.body, tirx.AllocBuffer, _whole))


def with_permission(body: Any, record: Instruction | None) -> Any:
    """Linux wants a process to ask for AMX's tiles, and TVM's runtime does not."""
    if record is None or "amx-tile" not in record.needs:
        return body
    ask = tirx.call_extern("int64", "syscall", *map(index, AMX_PERMISSION))
    return tirx.stmt_seq(tirx.Evaluate(ask), body)


def _whole(allocation: Any) -> Any:
    """TVM shrinks a buffer to the elements that it sees used, unless its address is taken."""
    return tirx.stmt_seq(allocation, tirx.Evaluate(allocation.buffer.data))


def _in_one_thread(loop: Any) -> Any:
    if loop.kind != PARALLEL:
        return loop
    return tirx.For(loop.loop_var, loop.min, loop.extent, SERIAL, loop.body)
