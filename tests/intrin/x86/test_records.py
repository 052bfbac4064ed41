import numpy as np
import pytest
from support.small_models import small_integers
from tvm import s_tir, te, tirx

import tensorize


@pytest.mark.parametrize("name", ["avx512.vnni.m1n16k4.u8s8.s32", "avx2.vnni.m1n8k4.u8s8.s32"])
def test_a_schedule_by_hand_can_use_the_intrinsic(name):
    record = tensorize.instruction(name)
    sizes, total = (3, record.shape.n, record.shape.k), record.c.dtype
    steps, n, depth = (tirx.IntImm("int64", size) for size in sizes)
    a = te.placeholder((steps, depth), record.a.dtype, "A")
    b = te.placeholder((steps, n, depth), record.b.dtype, "B")
    s, r = te.reduce_axis((0, steps), "s"), te.reduce_axis((0, depth), "r")
    c = te.compute(
        (n,), lambda j: te.sum(a[s, r].astype(total) * b[s, j, r].astype(total), [s, r]), "C"
    )
    schedule = s_tir.Schedule(te.create_prim_func([a, b, c]))
    column, step, inner = schedule.get_loops("C")
    schedule.reorder(step, column, inner)
    schedule.decompose_reduction("C", step)
    schedule.tensorize(column, record.tensor_intrin())

    model = tensorize.compile(schedule.mod, "x86:sapphirerapids", emulate=True)
    x = small_integers(sizes[::2], record.a.dtype)
    y = small_integers(sizes, record.b.dtype, seed=1)
    expected = np.einsum("sr,sjr->j", x.astype(total), y.astype(total))
    np.testing.assert_array_equal(model.run({"A": x, "B": y})["C"], expected)
