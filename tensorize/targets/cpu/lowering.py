"""From a scheduled function to an LLVM module whose entry is `int kernel(void **arguments)`."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.ir import PointerType, PrimType

from tensorize.targets.cpu.rounding import FLUSHES, without_flushing_casts
from tensorize.tir.expressions import dtype_of, load, new_buffer, rewrite
from tensorize.workarounds.hidden_nodes import (
    with_flat_buffers,
    with_vectors,
    without_match_buffers,
)
from tensorize.workarounds.inlined_lets import without_index_lets
from tensorize.workarounds.ramps import with_whole_vectors
from tensorize.workarounds.value_lets import without_value_lets
from tensorize.workarounds.values import with_exact_values


def _apply(steps: list[Any], function: Any) -> Any:
    module = tvm.IRModule({"kernel": function})
    for step in steps:
        module = step(module)
    return module["kernel"]


def _announced(loop: Any) -> Any:
    """The pool cuts a loop into tasks, and TVM's launch does not tell it how long the loop is."""
    if loop.kind != tirx.ForKind.PARALLEL:
        return loop
    call = tirx.call_extern("void", "tensorize_next_loop", loop.extent)
    return tirx.stmt_seq(tirx.Evaluate(call), loop)


def _over_a_table(function: Any) -> Any:
    pointer = tirx.Var("arguments", PointerType(PrimType("uint64")))
    table = new_buffer([len(function.params)], "uint64", "table")
    declarations = [tirx.DeclBuffer(table, data=pointer)]
    for at, buffer in enumerate(function.params):
        address = tirx.reinterpret(PointerType(PrimType(dtype_of(buffer))), load(table, [at]))
        declarations.append(tirx.DeclBuffer(buffer, data=address))
    body = tirx.AttrStmt("default", "device_id", 0, rewrite(function.body, tirx.For, _announced))
    success = tirx.Return(tirx.const(0, "int32"))
    return tirx.PrimFunc([pointer], tirx.stmt_seq(*declarations, body, success), PrimType("int32"))


def to_llvm(function: Any, symbol: str, target: Any) -> Any:
    """TVM's own pipeline is left out: it is slower, and it rewrites arithmetic on floats."""
    blocks, passes = s_tir.transform, tirx.transform
    function = without_match_buffers(_apply([blocks.ConvertBlocksToOpaque()], function))
    function = _apply([blocks.LowerOpaqueBlock()], function)
    entry = _over_a_table(with_exact_values(function, for_llvm=True))
    entry = entry.with_attrs({"global_symbol": symbol, "target": target})
    entry = with_whole_vectors(with_flat_buffers(_apply([passes.ConvertSSA()], entry)))
    entry = with_vectors(entry)
    entry = without_value_lets(
        without_flushing_casts(entry) if FLUSHES in function.attrs else entry
    )
    steps = [passes.UnrollLoop(), passes.LowerTVMBuiltin(), passes.LowerIntrin()]
    module = tvm.IRModule({symbol: without_index_lets(_apply(steps, entry))})
    return tvm.get_global_func("target.build.llvm")(module, target)
