"""CUTLASS's persistent kernels, in clusters of four blocks, with multicast and stores by TMA."""

import functools

import numpy as np
import pytest
from support.peers import Cutlass, sparse_cutlass, without

import tensorize
from tensorize import TensorizeError

pytestmark = pytest.mark.slow
built = functools.cache(Cutlass)


def multiply(chip, text=None, m=1000, n=328, k=456):
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, shape).astype("float16") for shape in [(m, k), (k, n)])
    c, d = random.integers(-9, 9, (2, m, n)).astype("float32")
    run = built(chip).run((m, n, k), [a, b, c, d], text)
    np.testing.assert_array_equal(d, 2 * (a.astype("float32") @ b) + 3 * c)
    return run


@pytest.mark.parametrize(
    "chip, name", [(90, "wgmma.m64n64k16.f16.f32"), (100, "tcgen05.m128n64k16.f16.f32")]
)
def test_it_is_right(chip, name):
    assert multiply(chip).executed.keys() == {name}


@pytest.mark.parametrize(
    "chip, removed",
    [
        *(
            (chip, x)
            for chip in (90, 100)
            for x in (
                r"mbarrier\.try_wait",
                r"barrier\.cluster",
                r"bar\.sync",
                r"fence\.proxy",
                r"fence\.mbarrier_init",
                r"cp\.async\.bulk\.wait_group",
            )
        ),
        (90, r"wgmma\.wait_group"),
        (100, r"tcgen05\.wait::ld"),
        (100, r"tcgen05\.commit"),
    ],
)
def test_without_its_waits_or_barriers_it_is_stopped_at_a_line(chip, removed):
    with pytest.raises(TensorizeError, match=r"at line \d+ of the PTX"):
        multiply(chip, without(built(chip).text, removed))


@pytest.mark.parametrize(
    "kernel, factor, total", [("halves", "float16", "float32"), ("bytes", "int8", "int32")]
)
def test_sparse_gemm_on_metadata_that_pytorch_lays_out(kernel, factor, total):
    import torch
    from torch.sparse._semi_structured_conversions import sparse_semi_structured_from_dense_cutlass

    random = np.random.default_rng(0)
    a, b = random.integers(1, 9, (2, 64, 256)).astype(factor)
    a[random.permuted(np.tile(np.arange(4), (64, 64, 1)), axis=-1).reshape(64, -1) > 1] = 0
    kept, places = (x.numpy() for x in sparse_semi_structured_from_dense_cutlass(torch.tensor(a)))
    arguments = [kept, b, c := np.zeros((64, 64), total), places, np.int32(256)]
    launch = {"grid": 1, "block": 128, "shared_bytes": 48 << 10}
    run = tensorize.run_ptx(sparse_cutlass(), kernel, arguments, **launch)
    np.testing.assert_array_equal(c, a.astype("int64") @ b.astype("int64").T)
    assert [name[:6] for name in run.executed] == ["mma.sp"]
    # It loads fragments from a stage that it never fills, which is a fault only if they are used.
    with pytest.raises(TensorizeError, match="no thread has written"):
        text = without(sparse_cutlass(), r"cp\.async\.c[ag]")
        tensorize.run_ptx(text, kernel, arguments, **launch)
