from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

from tensorize.workarounds.inline import inline_calls


@I.ir_module
class Module:
    @R.function(private=True)
    def flatten(x: R.Tensor(("m", 3), "float32")):
        m = T.int64()
        with R.dataflow():
            doubled = R.add(x, x)
            flat = R.reshape(doubled, (m * 3,))
            R.output(flat)
        return flat

    @R.function
    def main(a: R.Tensor((2, 3), "float32"), b: R.Tensor((5, 3), "float32")):
        return Module.flatten(a), Module.flatten(b)


def test_each_call_has_its_own_sizes():
    main = inline_calls(Module)
    assert not relax.analysis.all_global_vars(main)
    assert [int(ty.shape.values[0]) for ty in main.body.ty.fields] == [6, 15]
    assert not relax.analysis.free_symbolic_vars(main)


def test_tvm_still_loses_them():
    main = Module["main"].inline_functions({"flatten": Module["flatten"]})
    assert relax.analysis.free_symbolic_vars(main)
