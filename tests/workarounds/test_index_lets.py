import pytest
import tvm
from tvm import tirx

from tensorize.tir.expressions import index
from tensorize.workarounds.index_lets import without_index_lets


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
