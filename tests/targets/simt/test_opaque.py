import numpy as np
import pytest
from support.small_models import prepare, run, run_program, small_integers, twice_scanned
from tvm.relax import op
from tvm.script import tirx as T

import tensorize
from tensorize.graph.ir import Opaque

CHIP = "cuda:sm_80"


@T.prim_func(s_tir=True)
def two_launches(x: T.Buffer((64,), "float32"), out: T.Buffer((64,), "float32")):
    for i in T.thread_binding(32, "threadIdx.x"):
        out[i] = x[i]
    for i in T.thread_binding(32, "threadIdx.x"):
        out[i + 32] = out[31 - i]


@T.prim_func(s_tir=True)
def too_many_threads(x: T.Buffer((4096,), "float32"), out: T.Buffer((4096,), "float32")):
    for i in T.thread_binding(2048, "threadIdx.x"):
        out[2 * i] = x[i]
        out[2 * i + 1] = x[i]


def test_a_recurrence_runs_in_one_thread():
    program, x = prepare(twice_scanned, CHIP), small_integers((3, 20))
    assert any(isinstance(kernel, Opaque) for kernel in program.kernels)
    np.testing.assert_array_equal(run_program(program, {"x": x}), x.cumsum(1).cumsum(1))


def test_a_cumulative_sum():
    x = small_integers((4, 9), "int32")
    np.testing.assert_array_equal(run(lambda _, v: op.cumsum(v, 1), {"x": x}, CHIP), x.cumsum(1))


@pytest.mark.parametrize(
    ("function", "why"),
    [(two_launches, "not exactly one launch"), (too_many_threads, "2048 threads")],
)
def test_what_no_single_launch_can_do_is_refused(function, why):
    with pytest.raises(tensorize.TensorizeError, match=f"cannot run on {CHIP}.*{why}"):
        tensorize.compile(function, CHIP)
