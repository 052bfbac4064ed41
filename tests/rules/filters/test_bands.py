"""Filters and resampling through a banded operand."""

import random

import numpy as np
import pytest
from support.every_family import FAMILIES, MORE_CHIPS, Case, assert_exact
from support.onnx_graphs import assert_same, by_onnxruntime, floats, single
from support.small_models import only_block, small_integers
from tvm import relax, te
from tvm.relax import op

import tensorize
from tensorize.rules.filters.banding import Filter


def filtered(name, shape, taps, place, dtype, *, size=None, phases=1, axis=-1, constant=False):
    """`out[.., y, ..] = sum(w[y % phases, t] * x[.., place(y, t), ..])`; outside, x is zero."""
    axis, wide = axis % len(shape), "int32" if "int" in dtype else "float32"
    y, t = np.arange(shape[axis])[:, None], np.arange(taps)
    places = place(y, t) + 0 * y * t
    size = size or int(places.max()) + 1
    x = small_integers([*shape[:axis], size, *shape[axis + 1 :]], dtype)
    w = small_integers((phases, taps), dtype, seed=1)
    inside = (places >= 0) & (places < size)
    if "float" in dtype:
        spots = np.random.default_rng(size).choice(x.size, 3, replace=False)
        x.flat[spots] = np.inf, np.nan, -np.inf
    windows = np.where(inside, np.moveaxis(x, axis, -1).astype(float)[..., places % size], 0)
    with np.errstate(invalid="ignore"):
        expected = np.moveaxis((windows * w.astype(float)[y[:, 0] % phases]).sum(-1), -1, axis)

    def compute(x, w):
        tap = te.reduce_axis((0, taps), "t")

        def element(*at):
            p = place(at[axis], tap.var)
            value = x(*at[:axis], p, *at[axis + 1 :])
            if not inside.all():
                value = te.if_then_else(te.all(p >= 0, p < size), value, te.const(0, dtype))
            return te.sum(value.astype(wide) * w[at[axis] % phases, tap].astype(wide), tap)

        return te.compute(shape, element)

    def body(builder, x, *given):
        return builder.emit_te(compute, x, *(given or [relax.const(w)]))

    return Case(name, body, [x] if constant else [x, w], expected)


def depthwise(dtype, channels=3, size=(9, 21), kernel=(3, 5), stride=1, dilation=1):
    x = small_integers((1, channels, *size), dtype)
    w = small_integers((channels, 1, *kernel), dtype, seed=1)
    if "float" in dtype:
        x[0, -1, 4, 7], x[0, 0, 0, -1] = np.inf, np.nan
    pads = [n // 2 for n in kernel]
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), *((n, n) for n in pads)])
    reach = [dilation * (n - 1) + 1 for n in kernel]
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, (2, 3))
    windows = windows[:, :, ::stride, ::stride, ::dilation, ::dilation]
    with np.errstate(invalid="ignore"):
        expected = np.maximum((windows * w.astype(float)[:, None]).sum((-1, -2)), 0)
    wide = "int32" if "int" in dtype else "float32"

    def body(_, x):
        weights = relax.const(w)
        return op.nn.relu(
            op.nn.conv2d(x, weights, stride, pads, dilation, channels, out_dtype=wide)
        )

    return Case(f"depthwise {size} {kernel} {stride} {dilation}", body, [x], expected)


def typical():
    return [
        filtered("columns", (19, 24), 5, lambda y, t: y + t, "bfloat16", axis=0),
        filtered("bytes", (3, 45), 7, lambda y, t: 2 * y + t - 3, "int8", size=88, constant=True),
        depthwise("bfloat16"),
    ]


def unusual():
    return [
        filtered("upsampling", (70,), 4, lambda y, t: y // 2 + t, "bfloat16", phases=2),
        filtered("3 to 2", (2, 41), 6, lambda y, t: 3 * y // 2 + t, "int8", phases=2),
        filtered(
            "own weights", (33, 9), 4, lambda y, t: y * y // 20 + t, "bfloat16", phases=33, axis=0
        ),
        depthwise("int8", stride=2),
    ]


def assert_banded(cases, target, instruction):
    for case in cases:
        (block,) = case.blocks(target, instruction=instruction)
        assert block.status == "matched", case.name
        assert any(loop.name.endswith("_band") for loop in block.loops), case.name
    assert_exact(cases, target, instruction=instruction)


@pytest.mark.parametrize("target", FAMILIES)
def test_forced_bands_are_exact_and_keep_infinities_to_their_own_results(target):
    assert_banded(typical(), target, FAMILIES[target])


@pytest.mark.slow
@pytest.mark.parametrize("target", [*FAMILIES, *MORE_CHIPS])
def test_resampling_through_bands(target):
    cases = unusual() if target in FAMILIES else typical()
    assert_banded(cases, target, (FAMILIES | MORE_CHIPS)[target])


def drawn(seed):
    draw = random.Random(seed)
    dtype = draw.choice(["float32", "float32", "float16", "int8", "uint8"])
    if draw.random() < 0.3:
        size = draw.choice([9, 12, 33]), draw.choice([9, 16, 50])
        kernel = draw.choice([1, 3, 4]), draw.choice([2, 3, 5])
        return depthwise(dtype, draw.choice([1, 2, 9]), size, kernel, *draw.choices([1, 1, 2], k=2))
    shape = [draw.choice([2, 5, 16, 37, 50]) for _ in range(draw.randint(1, 3))]
    axis, taps = draw.randrange(len(shape)), draw.choice([2, 3, 8, 19])
    step, gap, phases = (
        draw.choice([1, 1, 2, 3, -1]),
        draw.choice([1, 1, 2, -1]),
        draw.randint(1, 3),
    )
    start = (step < 0) * shape[axis] + (gap < 0) * taps - draw.choice([0, 0, 2])

    def place(y, t):
        return (step * y) // phases + gap * t + start

    size = draw.choice([None, max(3, shape[axis])]) if shape[axis] + taps > 6 else 7
    name = f"{shape} {axis=} {taps=} {step=} {gap=} {phases=} {start=} {size=} {dtype}"
    options = {"size": size, "phases": phases, "axis": axis, "constant": draw.random() < 0.5}
    return filtered(name, shape, taps, place, dtype, **options)


@pytest.mark.parametrize(
    "seeds", [range(20), pytest.param(range(20, 140), marks=pytest.mark.slow)], ids=str
)
def test_every_band_that_the_model_could_choose_is_right(seeds, monkeypatch):
    draw = random.Random(seeds.start)
    monkeypatch.setattr(Filter, "cycles", lambda *_: draw.random())
    cases = list(map(drawn, seeds))
    options = {"target": "x86:avx2", "instruction": "avx2"}
    loops = [
        loop for case in cases[:20] for block in case.blocks(**options) for loop in block.loops
    ]
    assert sum(loop.name.endswith("_band") for loop in loops) >= 15
    assert_exact(cases, **options)


def test_only_the_taps_count_as_work():
    sizes = {"i": 64, "j": 128, "k": 9}
    options = {"sizes": sizes, "dtype": "float16", "instruction": "mma"}
    block = only_block("O[i,j] += A[k] * B[i+k,j]", "cuda:sm_80", **options)
    assert block.macs == 64 * 128 * 9
    assert 1 / 8 < block.utilization <= 9 / 16


@pytest.mark.parametrize("target", [*FAMILIES, "x86:znver4"])
def test_a_band_is_used_where_it_pays_and_only_there(target):
    def block(size, taps, **options):
        sizes = {"y": size, "x": size, "r": taps, "s": taps}
        return only_block("O[y,x] += I[y+r,x+s] * W[r,s]", target, sizes=sizes, **options)

    assert block(2048, 31, dtype="int8").status == "matched"
    assert block(2048, 31, dtype="int8", instruction="none").instruction is None
    small = block(8, 2, dtype="int8")
    assert (small.status, small.instruction) == ("unprofitable", None)
    assert "band" in small.reason.message


def test_a_filter_too_long_to_lay_out_is_left_to_plain_code():
    sizes = {"i": 1000, "k": 1_000_000}
    block = only_block("O[i] += X[i+k] * W[k]", "cuda:sm_80", sizes=sizes, dtype="float16")
    assert block.status == "unprofitable"


def test_a_precision_is_advised_only_if_the_band_then_pays():
    def block(size, **options):
        sizes = {"y": size, "x": size, "r": 15, "s": 15}
        return only_block("O[y,x] += I[y+r,x+s] * W[r,s]", "cuda:sm_80", sizes=sizes, **options)

    assert block(8).reason.fix is None
    assert block(2048).reason.fix == "--precision fp16"
    assert block(2048, precision="fp16").status == "matched"


@pytest.mark.parametrize(
    ("size", "attributes"),
    [([11, 23], {"mode": "linear", "antialias": 1}), ([50, 71], {"mode": "cubic"})],
)
def test_a_resize_whose_taps_pile_up_on_the_border(size, attributes):
    model, inputs = single("Resize", floats(1, 2, 37, 60), None, None, [1, 2, *size], **attributes)
    options = {"target": "x86:avx2", "instruction": "avx2"}
    assert [x.status for x in tensorize.check(model, **options).blocks] == ["matched"] * 2
    got = tensorize.compile(model, **options).run(inputs)
    assert_same(got.values(), by_onnxruntime(model, inputs))
