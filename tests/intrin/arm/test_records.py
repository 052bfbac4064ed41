import numpy as np
import pytest
from support.arm_code import assert_right_at_every_length
from support.small_models import prepare, small_integers
from tvm import s_tir, te

import tensorize
from tensorize.compiler.build import build


@pytest.mark.parametrize(
    "name", ["sme.mopa.f32.f32", "sme.mopa.u8s8.s32", "neon.dot.m1n4k4.s8s8.s32"]
)
def test_a_schedule_by_hand_can_use_the_intrinsic(name):
    record = tensorize.instruction(name)
    (m, n, depth), total, steps = record.shape, record.c.dtype, 3
    side = [depth] * (depth > 1)
    a = small_integers((steps, 8, *side), record.a.dtype)
    b = small_integers((steps, 12, *side), record.b.dtype, 1)
    x, y = (te.placeholder(v.shape, v.dtype.name, name) for name, v in (("a", a), ("b", b)))
    k, *d = (te.reduce_axis((0, extent)) for extent in (steps, *side))
    c = te.compute(
        (8, 12),
        lambda i, j: te.sum(x(k, i, *d).astype(total) * y(k, j, *d).astype(total), [k, *d]),
        "c",
    )
    schedule = s_tir.Schedule(te.create_prim_func([x, y, c], index_dtype_override="int64"))
    block = schedule.get_sblock("c")
    rows, columns, step, *inner = schedule.get_loops(block)
    (rows, i), (columns, j) = schedule.split(rows, [None, m]), schedule.split(columns, [None, n])
    schedule.reorder(rows, columns, step, i, j, *inner)
    schedule.decompose_reduction(block, step)
    schedule.tensorize(i if m > 1 else j, record.tensor_intrin())

    artifact, _ = build(prepare(schedule.mod["main"], "aarch64:sme"), {})
    assert record.needs <= set(artifact.plan.facts["features"])
    wide = [v.astype(total).reshape(steps, -1, depth) for v in (a, b)]
    expected = np.einsum("kid,kjd->ij", *wide)
    assert_right_at_every_length(artifact, {"a": a, "b": b}, [expected], (128, 512))
