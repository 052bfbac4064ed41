"""Triton's kernels are known to work on the chips, so they must be right here, with no alarm."""

import re

import ml_dtypes
import numpy as np
import pytest
from support.peers import Triton, without

from tensorize import TensorizeError

SIZES = "i32 i32 i32"
FAMILIES = {
    75: "mma",
    80: "mma",
    89: "mma",
    90: "wgmma",
    100: "tcgen05",
    120: "mma",
    "gfx942": "mfma",
}
TYPES = {
    "fp16": "float16",
    "bf16": ml_dtypes.bfloat16,
    "fp32": "float32",
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "i8": "int8",
    "i32": "int32",
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def integers(shape, kind, seed):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(TYPES[kind])


def multiply(kernel, tile, kinds=("fp16", "fp32"), b_rows=False, text=None):
    """Ragged along every axis, and long enough for the stages to be used again."""
    m, n, k = tile[0] + 16, tile[1] + 16, 5 * tile[2] - 16
    a, b, c = (
        integers((m, k), kinds[0], 0),
        integers((k, n), kinds[0], 1),
        integers((m, n), kinds[1], 2),
    )
    run = kernel.run((2, 2), a, b.T.copy() if b_rows else b, c, m, n, k, text=text)
    np.testing.assert_array_equal(c, a.astype("float32") @ b.astype("float32"))
    return run


def gemm(chip, tile=(128, 64, 64), kinds=("fp16", "fp32"), b_rows=False, **options):
    sides = dict(zip("MNK", tile, strict=True), B_ROWS=b_rows)
    return Triton("gemm", chip, "*{0} *{0} *{1} ".format(*kinds) + SIZES, options, **sides)


def described(chip, tile=(128, 64, 64), roles=False, **options):
    sides = dict(zip("MNK", tile, strict=True), ROLES=roles)
    return Triton("described_gemm", chip, f"*fp16 *fp16 *fp32 {SIZES}", options, **sides)


@pytest.mark.parametrize(
    "chip, tile, kinds, b_rows, warps",
    [
        *((chip, (128, 64, 64), ("fp16", "fp32"), False, 4) for chip in (80, 90, 100, "gfx942")),
        slow("gfx942", (64, 32, 128), ("i8", "i32"), True, 4),
        slow("gfx942", (16, 64, 64), ("bf16", "fp32"), True, 4),
        *(
            slow(chip, tile, kinds, b_rows, warps)
            for chip in (89, 90, 100, 120)
            for tile, kinds, b_rows, warps in [
                ((64, 32, 32), ("fp16", "fp16"), True, 4),
                ((128, 128, 32), ("bf16", "fp32"), True, 8),
                ((64, 128, 32), ("fp32", "fp32"), False, 8),
                ((64, 64, 64), ("fp8e4nv", "fp32"), True, 4),
                ((128, 64, 64), ("fp8e5", "fp32"), False, 4),
                ((128, 32, 128), ("i8", "i32"), False, 4),
            ]
        ),
    ],
)
def test_gemm(chip, tile, kinds, b_rows, warps):
    run = multiply(gemm(chip, tile, kinds, b_rows, num_warps=warps), tile, kinds, b_rows)
    assert {name.split(".")[0] for name in run.executed} == {FAMILIES[chip]}


@pytest.mark.parametrize(
    "chip, tile, options",
    [
        (90, (128, 64, 64), {}),
        (100, (128, 64, 64), {"roles": True}),
        slow(100, (64, 128, 32), {}),
        slow(120, (64, 64, 64), {}),
        slow(90, (128, 64, 64), {"roles": True}),
        *(slow(chip, (256, 64, 64), {"num_ctas": 2}) for chip in (90, 100)),
    ],
)
def test_gemm_that_makes_its_own_tensor_maps(chip, tile, options):
    assert multiply(described(chip, tile, **options), tile).executed


def attention(chip, rows=64):
    return Triton("attention", chip, "*fp16 *fp16 *fp16 *fp16 i32 fp32", M=rows, N=64, D=64)


def attend(kernel, rows=64, text=None):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 304, 64)).astype("float16")
    grid, out = (-(-304 // rows), 2), np.zeros_like(q)
    run = kernel.run(grid, q, k, v, out, 304, np.float32(0.125), text=text)
    weights = np.tril(np.exp(q.astype("float64") @ k.swapaxes(1, 2) / 8))
    np.testing.assert_allclose(out, weights @ v / weights.sum(2, keepdims=True), atol=2e-3)
    return run


@pytest.mark.parametrize(
    "chip, rows",
    [(80, 64), (90, 64), (100, 64), ("gfx942", 64), slow(100, 128), slow(120, 128), slow(90, 128)],
)
def test_attention(chip, rows):
    run = attend(attention(chip, rows), rows)
    assert {name.split(".")[0] for name in run.executed} == {FAMILIES[chip]}


@pytest.mark.parametrize(
    "chip, form, block",
    [
        *((chip, "e4m3", 32) for chip in (100, "gfx950")),
        *((100, "e2m1", 16), ("gfx950", "e2m1", 32), slow(100, "e2m1", 32)),
        *(slow(120, *x) for x in (("e4m3", 32), ("e2m1", 32), ("e2m1", 16))),
    ],
)
def test_scaled_gemm(chip, form, block):
    random, k = np.random.default_rng(0), 256
    kind = ml_dtypes.float4_e2m1fn if form == "e2m1" else ml_dtypes.float8_e4m3fn
    scale = ml_dtypes.float8_e4m3fn if block == 16 else ml_dtypes.float8_e8m0fnu
    values = random.integers(-4, 5, (2, 128, k)).astype(kind)
    scales = (2.0 ** random.integers(-2, 3, (2, 128, k // block))).astype(scale)
    codes = values.view("uint8")
    codes = codes[..., ::2] | codes[..., 1::2] << 4 if form == "e2m1" else codes
    types = "*u8 *{0} *u8 *{0} *fp32 i32".format("fp8e4nv" if block == 16 else "u8")
    options = {"num_stages": 1, "matrix_instr_nonkdim": 16} if chip == "gfx950" else None
    kernel = Triton("scaled_gemm", chip, types, options, N=128, K=128, FORMAT=form, BLOCK=block)
    run = kernel.run(
        (1,), codes[0], scales[0], codes[1], scales[1], c := np.ones((128, 128), "f4"), k
    )
    a, b = values.astype("float64") * scales.astype("float64").repeat(block, 2)
    np.testing.assert_array_equal(c, a @ b.T)
    assert all(name.endswith(f"x{block}") for name in run.executed) and run.executed


@pytest.mark.parametrize("chip", [90, "gfx942", slow(75), slow(100)])
def test_reductions_scans_sorts_and_atomics(chip):
    kind = "fp16" if chip == 75 else "bf16"
    x = np.random.default_rng(0).integers(-99, 99, (5, 400)).astype(TYPES[kind])
    normal, scanned, ordered = np.zeros((3, 5, 400), "float32")
    largest, totals, exact = np.zeros(5, "int32"), np.zeros(400, "float32"), x.astype("float64")
    kernel = Triton("row_statistics", chip, f"*{kind} *fp32 *fp32 *fp32 *i32 *fp32 i32", N=512)
    kernel.run((5,), x, normal, scanned, ordered, largest, totals, 400)
    centred = exact - exact.mean(1, keepdims=True)
    np.testing.assert_allclose(normal, centred / exact.std(1, keepdims=True), atol=1e-5)
    assert (scanned == exact.cumsum(1)).all() and (ordered == np.sort(exact)).all()
    assert (largest == exact.argmax(1)).all() and (totals == exact.sum(0)).all()


def test_blocks_that_take_a_lock_do_not_race():
    x, total = integers((40, 256), "fp32", 0), np.zeros(256, "float32")
    Triton("sum_under_lock", 80, "*fp32 *fp32 *i32", N=256).run((40,), x, total, np.int32([0]))
    np.testing.assert_array_equal(total, x.sum(0))


KERNELS = {
    "gemm": lambda chip: (x := gemm(chip), lambda text: multiply(x, (128, 64, 64), text=text)),
    "maps": lambda chip: (x := described(chip), lambda text: multiply(x, (128, 64, 64), text=text)),
    "attention": lambda chip: (x := attention(chip), lambda text: attend(x, text=text)),
}


@pytest.mark.parametrize(
    "name, chip, removed",
    [
        *((name, chip, r"bar\.sync") for name in ("gemm", "attention") for chip in (80, 90, 100)),
        *(
            (name, chip, r"cp\.async\.wait_group")
            for name in ("gemm", "attention")
            for chip in (80, 90, 100)
        ),
        *(
            (name, 90, rf"wgmma\.{what}")
            for name in ("gemm", "attention")
            for what in ("wait_group", "commit", "fence")
        ),
        *(
            (name, 100, what)
            for name in ("gemm", "attention")
            for what in (
                r"mbarrier\.try_wait",
                r"tcgen05\.commit",
                r"tcgen05\.wait::st",
                r"tcgen05\.wait::ld",
            )
        ),
        *(("gemm", chip, r"fence\.proxy\.async") for chip in (90, 100)),
        *(
            ("maps", 90, what)
            for what in (r"mbarrier\.try_wait", r"cp\.async\.bulk\.wait_group", r"mbarrier\.arrive")
        ),
    ],
)
def test_without_its_waits_or_barriers_a_kernel_is_stopped_at_a_line(name, chip, removed):
    kernel, run = KERNELS[name](chip)
    with pytest.raises(TensorizeError, match=r"at line \d+ of the PTX") as caught:
        run(text := without(kernel.text, removed))
    assert caught.value.kind in (
        "race",
        "not-awaited",
        "reused",
        "fence",
        "deadlock",
        "unwritten",
        "mbarrier",
    )
    line = text.split("\n")[int(re.search(r"line (\d+)", str(caught.value))[1]) - 1]
    assert re.search(r"ld|st|cp\.|mma|mbarrier|tcgen05|cvt|mul|mov|add|max", line)


def test_without_its_barriers_a_kernel_for_amd_is_stopped_at_a_line():
    kernel, run = KERNELS["gemm"]("gfx942")
    with pytest.raises(TensorizeError, match=r"at line \d+ of the IR: (race|read of shared)"):
        run(re.sub(r".*call void @llvm.amdgcn.s.barrier.*", "", kernel.text))
