import numpy as np
import pytest
import tvm
from tvm import s_tir
from tvm.script import tirx as T

from tensorize.workarounds.view_stores import without_stores_to_views


@T.prim_func(s_tir=True)
def through_a_view(a: T.Buffer((2, 3), "uint32"), c: T.Buffer((2,), "uint8")):
    for i, k in T.grid(2, 3):
        with T.sblock("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            T.reads(a[vi, vk])
            T.writes(c[vi])
            with T.init():
                c[vi] = T.uint8(0)
            octets = T.alloc_buffer((T.int64(8),), "uint8")
            words = T.decl_buffer((T.int64(2),), "uint32", data=octets.data)
            words[T.int64(1)] = a[vi, vk]
            c[vi] = c[vi] + octets[5]


def test_tvm_takes_the_block_only_without_the_store():
    with pytest.raises(ValueError, match="words"):
        stock = s_tir.Schedule(through_a_view)
        stock.parallel(stock.get_loops("sum")[0])
    repaired = without_stores_to_views(through_a_view)
    ours = s_tir.Schedule(repaired)
    ours.parallel(ours.get_loops("sum")[0])
    sums = tvm.runtime.empty((2,), "uint8")
    tvm.compile(repaired, "llvm")(tvm.runtime.tensor(np.full((2, 3), 0x0701, "uint32")), sums)
    assert sums.numpy().tolist() == [21, 21]
