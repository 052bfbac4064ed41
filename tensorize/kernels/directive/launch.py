"""Make one launch of a function whose directives bring in a warp that its user never bound."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tvm import s_tir, tirx

from tensorize.frontend.tvm_ir.marks import is_directive
from tensorize.intrin.lanes_tir import bound_loop
from tensorize.kernels.directive.warp import WarpTile
from tensorize.kernels.simt.device import Device
from tensorize.support.errors import TensorizeError
from tensorize.tir.expressions import collect, constant, rewrite

LANES = "threadIdx.x"


def tag_of(loop: Any) -> str:
    return "" if loop.thread_binding is None else str(loop.thread_binding.thread_tag)


def _without_virtual_threads(loop: Any) -> Any:
    """TVM would give each its own fragments, but repeat no call that takes their address."""
    if not tag_of(loop).startswith("vthread"):
        return loop
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)


def launched(function: Any, tiles: Mapping[Any, WarpTile], device: Device) -> Any:
    """`tiles` are by the variable of each directive's outermost loop."""
    function = function.with_body(rewrite(function.body, tirx.For, _without_virtual_threads))
    loops = collect(function.body, tirx.For)
    threads = {tag_of(x): x.extent for x in loops if tag_of(x).startswith("threadIdx")}
    lanes = next(iter(tiles.values())).lane.extent
    if int(threads.setdefault(LANES, lanes)) != lanes:
        raise TensorizeError(
            f"The schedule binds {threads[LANES]} threads to {LANES}, which tensor_core needs for "
            f"the {lanes} lanes of a warp. Bind {lanes} there, and warps to threadIdx.y."
        )

    def tags_over(statement: Any) -> set[str]:
        over = (x for x in loops if tag_of(x) and statement in collect(x.body, type(statement)))
        return set(map(tag_of, over))

    directives = list(filter(is_directive, loops))
    if any(LANES in tags_over(x) for x in directives):
        raise TensorizeError(
            f"A loop around a tensor_core is bound to {LANES}, which the directive needs for the "
            "lanes of a warp. Bind it to threadIdx.y."
        )
    ours = set(collect(directives, tirx.BufferStore))
    others = {x for x in collect(function.body, tirx.BufferStore) if x not in ours}
    unbound = {x: set(threads) - tags_over(x) for x in others if x.buffer.scope() != "local"}
    is_alone = not others and len(directives) == 1
    has_grid = any(tag_of(x).startswith("blockIdx") for x in loops)
    block = tirx.Var("block", "int64")

    def by_one_thread(store: Any) -> Any:
        """Every thread would run it, and an update would then count several times."""
        for tag in sorted(unbound.get(store, ())):
            thread = tirx.Var("thread", "int64")
            first = tirx.IfThenElse(tirx.EQ(thread, constant(0, "int64")), store, None)
            store = bound_loop(thread, threads[tag], tag, first)
        return store

    def implemented(loop: Any) -> Any:
        if not is_directive(loop):
            return loop
        if is_alone:
            return tiles[loop.loop_var].statement(None if has_grid else block)
        barrier = device.dialect.barrier
        return tirx.stmt_seq(barrier(), tiles[loop.loop_var].statement(), barrier())

    body = rewrite(rewrite(function.body, tirx.BufferStore, by_one_thread), tirx.For, implemented)
    if has_grid:
        return function.with_body(body)
    blocks = next(iter(tiles.values())).patches if is_alone else 1
    root = s_tir.SBlock([], [], [], "launch", bound_loop(block, blocks, "blockIdx.x", body))
    return function.with_body(s_tir.SBlockRealize([], True, root))
