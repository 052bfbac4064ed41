import numpy as np
import pytest
import tvm
from tvm import tirx

from tensorize.tir.expressions import index
from tensorize.tir.storage import stored
from tensorize.workarounds.inlined_lets import without_index_lets, without_lets_of_bfloat16


def test_a_loop_still_cannot_start_at_a_division_of_a_division():
    at, a, b, c = (tirx.Var(name, "int64") for name in ("at", "a", "b", "c"))
    use = tirx.Evaluate(tirx.call_extern("int32", "use", at))
    loop = tirx.For(at, a % b // c, index(2), tirx.ForKind.SERIAL, use)
    target = tvm.target.Target("llvm")
    function = tirx.PrimFunc([a, b, c], loop)
    function = function.with_attrs({"global_symbol": "main", "target": target})
    lowered = tirx.transform.LowerIntrin()(tvm.IRModule({"main": function}))["main"]
    build = tvm.get_global_func("target.build.llvm")

    build(tvm.IRModule({"main": without_index_lets(lowered)}), target)
    with pytest.raises(Exception, match="Let cannot bind the same var"):
        build(tvm.IRModule({"main": lowered}), target)


def copy_of_three(repair):
    a, c = (tirx.decl_buffer((1,), x, layout=None) for x in ("bfloat16", "uint16"))
    store = tirx.BufferStore(c, repair(stored(tirx.Cast("float32", a[0]), "bfloat16")), [0])
    function = tirx.PrimFunc([a, c], store).with_attr({"s_tir": True, "global_symbol": "main"})
    result = tvm.runtime.empty((1,), "uint16")
    tvm.compile(function, "llvm")(tvm.runtime.tensor(np.array([3], "bfloat16")), result)
    return result.numpy().view("bfloat16")[0]


def test_tvm_is_right_only_without_the_let():
    assert copy_of_three(lambda x: x) != 3 == copy_of_three(without_lets_of_bfloat16)
