import numpy as np
import tvm
from tvm import tirx

from tensorize.tir.storage import stored
from tensorize.workarounds.bfloat_bits import without_lets_of_bfloat16


def copy_of_three(repair):
    a, c = (tirx.decl_buffer((1,), x, layout=None) for x in ("bfloat16", "uint16"))
    store = tirx.BufferStore(c, repair(stored(tirx.Cast("float32", a[0]), "bfloat16")), [0])
    function = tirx.PrimFunc([a, c], store).with_attr({"s_tir": True, "global_symbol": "main"})
    result = tvm.runtime.empty((1,), "uint16")
    tvm.compile(function, "llvm")(tvm.runtime.tensor(np.array([3], "bfloat16")), result)
    return result.numpy().view("bfloat16")[0]


def test_tvm_is_right_only_without_the_let():
    assert copy_of_three(lambda x: x) != 3 == copy_of_three(without_lets_of_bfloat16)
