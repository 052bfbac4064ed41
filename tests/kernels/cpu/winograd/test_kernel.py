"""The Winograd kernel against sums in float64."""

import random

import numpy as np
import pytest
from support.guard_pages import in_child, run_between_guard_pages
from support.onnx_graphs import Fixed, assert_same, by_onnxruntime, single
from support.small_models import floats, prepare, run_program
from support.variable_models import Script

import tensorize
from tensorize.graph.policy import Policy
from tensorize.kernels.cpu.winograd import guard
from tensorize.kernels.cpu.winograd.space import costs_of
from tensorize.rules.winograd import choice as winograd
from tensorize.rules.winograd.choice import Winograd
from tensorize.rules.winograd.floor import Floor
from tensorize.search.records.database import Database
from tensorize.support import host
from tensorize.targets.parse import parse_target

# Named, since a host with SME would take that.
ON_VECTORS = {
    "instruction": next(x.name for x in parse_target("host").chip.instructions if ".fma." in x.name)
}


@pytest.fixture(autouse=True)
def _wherever_it_applies(monkeypatch):
    """So that small cases reach it."""
    monkeypatch.setattr(winograd, "LEAST_GAIN", 0)
    monkeypatch.setenv("TENSORIZE_NO_CACHE", "1")


def exactly(x, w, strides=None, pads=None):
    rank = x.ndim - 2
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    x = np.pad(x.astype(float), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[2:], range(2, x.ndim))
    windows = windows[(slice(None), slice(None), *(slice(None, None, n) for n in strides))]
    places, taps = "zyx"[-rank:], "qrs"[-rank:]
    return np.einsum(f"nc{places}{taps},fc{taps}->nf{places}", windows, w.astype(float))


def program_of(workload):
    program = prepare(workload, policy=Policy(**ON_VECTORS))
    (kernel,) = (x for x in program.kernels if isinstance(x.mapping, Winograd))
    return program, program.target.space(kernel)


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=0, atol=4e-6 * abs(expected).max())


CASES = {
    "ragged everywhere": ((2, 19, 11, 13), (37, 19, 3, 3), {"pads": [1] * 4}, (4, 4)),
    "small tiles": ((1, 16, 7, 7), (16, 16, 3, 3), {"pads": [1] * 4}, (2, 2)),
    "no padding": ((1, 8, 12, 9), (20, 8, 3, 3), {}, (3, 4)),
    "wide padding": ((1, 8, 5, 6), (16, 8, 3, 3), {"pads": [3, 0, 1, 4]}, (4, 1)),
    "strided": ((1, 20, 15, 18), (24, 20, 3, 3), {"pads": [1] * 4, "strides": [2, 2]}, (5, 4)),
    "stem": ((1, 3, 30, 29), (32, 3, 7, 7), {"pads": [3] * 4, "strides": [2, 2]}, (3, 3)),
    "unlike sides": ((1, 6, 14, 25), (9, 6, 5, 4), {"pads": [2] * 4, "strides": [1, 3]}, (2, 2)),
    "one dimension": ((3, 24, 21), (16, 24, 3), {"pads": [1, 1]}, (1, 4)),
    "three dimensions": ((1, 5, 4, 6, 7), (16, 5, 3, 3, 3), {"pads": [1] * 6}, (2, 4)),
}


@pytest.mark.parametrize("case", CASES)
def test_shapes(case):
    data, weights, attributes, (down, across) = CASES[case]
    x, w = floats(*data), floats(*weights)
    workload, inputs = single("Conv", x, Fixed(w), **attributes)
    program, space = program_of(workload)
    config = space.normalise({**space.default, "down": down, "across": across})
    assert config
    assert_close(run_program(program, inputs, config), exactly(x, w, **attributes))


@pytest.mark.parametrize("count", [4, pytest.param(40, marks=pytest.mark.slow)])
def test_random_configurations(count):
    x, w, attributes = floats(2, 18, 17, 14), floats(83, 18, 3, 3), {"pads": [1] * 4}
    rng = random.Random(count)
    for strides in ([1, 1], [2, 2]):
        workload, inputs = single("Conv", x, Fixed(w), strides=strides, **attributes)
        (program, space), expected = program_of(workload), exactly(x, w, strides, **attributes)
        assert all(space.normalise(start) == start for start in [space.default, *space.starts])
        drawn = ({name: rng.choice(x) for name, x in space.knobs.items()} for _ in range(1000))
        for config in list(filter(None, map(space.normalise, drawn)))[: count // 2]:
            assert space.normalise(config) == config
            assert np.isfinite(space.features(config)).all()
            assert_close(run_program(program, inputs, config), expected)


@pytest.mark.parametrize(
    "change",
    [{"down": 5}, {"rows": 0}, {"rows": 14, "columns": 3}, {"prefetch": 2}, {"k_blocks": 1}],
)
def test_a_configuration_that_cannot_be_built_is_refused(change):
    _, space = program_of(single("Conv", floats(1, 8, 20, 20), Fixed(floats(64, 8, 3, 3)))[0])
    assert space.normalise({**space.default, **change}) is None


def test_weights_beyond_the_cache_cost_as_much_in_any_blocks():
    layer = single("Conv", floats(1, 512, 16, 16), Fixed(floats(512, 512, 3, 3)))[0]
    _, space = program_of(layer)
    by_rows = {**space.default, "block_groups": 1, "column_tasks": 1}
    whole, cut = (costs_of(space.plan(by_rows | {"column_blocks": n})) for n in (1, 8))
    assert cut.refetches == whole.refetches > 0


@pytest.mark.parametrize("strides", [[1, 1], [2, 2]])
def test_what_is_not_finite_reaches_only_its_own_windows(strides):
    x, w = floats(1, 16, 24, 24), floats(21, 16, 3, 3) / 64
    x[0, 3, 5, 6], x[0, 0, 0, 23], x[0, 9, 16, 9] = np.inf, -np.inf, np.nan
    x[0, 2, 20:22, 18:22] = 3e38  # which only the transform overflows on
    workload, inputs = single("Conv", x, Fixed(w), pads=[1] * 4, strides=strides)
    got, expected = run_program(program_of(workload)[0], inputs), exactly(x, w, strides, [1] * 4)
    np.testing.assert_array_equal(np.nan_to_num(got, nan=7) == 7, np.isnan(expected))
    np.testing.assert_array_equal(got[np.isinf(expected)], expected[np.isinf(expected)])
    np.testing.assert_array_equal(np.isfinite(got), np.isfinite(expected))
    near = np.isfinite(expected) & (np.arange(got.shape[3]) < 12 // strides[1])
    assert_close(got[near], expected[near])


def spikes(x, w):
    x = abs(x)
    for at, power in enumerate([0.5, 1, 1.5, 2, 3, 5, 9, 25]):
        x[0, : x.shape[1] >> at % 3 * 2, 3 + at // 4 * 12, 2 + at % 4 * 7] = 10**power
    return x, abs(w)


def box_on_a_mask(x, w):
    return np.repeat(x[:, :1] > 1.8, x.shape[1], 1) * np.float32(0.7), np.full_like(w, 1 / 288)


def box_on_a_slope(x, w):
    return np.ones_like(x) * np.float32(1.9) ** np.arange(x.shape[3], dtype="f4"), w * 0 + 0.3


def lattice_under_small_taps(x, w):
    x[..., 1::2, :], x[..., 1::2] = 0, 0
    w[0, :, 1, 1] *= 1e-5
    return x, w


def one_channel_under_small_taps(x, w):
    x[:, 1:] *= 1e-7
    w[:, 0, 0] *= 1e-6
    x[:, 0, np.arange(x.shape[2]) % 3 > 0] = 0
    return x, w


HARD_DATA = {
    **{x.__name__: x for x in (spikes, box_on_a_mask, box_on_a_slope)},
    **{x.__name__: x for x in (lattice_under_small_taps, one_channel_under_small_taps)},
    "pixels of any scale": lambda x, w: (x * 10 ** floats(1, 1, *x.shape[2:]), w),
    "channels of any scale": lambda x, w: (x * 10 ** (3 * floats(x.shape[1], 1, 1)), w),
    "tiny": lambda x, w: (spikes(x, w)[0] * np.float32(1e-30), w),
}


@pytest.mark.parametrize("strides", [[1, 1], [2, 2]])
@pytest.mark.parametrize("name", HARD_DATA)
def test_each_result_is_within_the_rounding_of_its_own_terms(name, strides, monkeypatch):
    monkeypatch.setattr(Floor, "is_usually_met", True)  # the guard must hold even where it is slow
    x, w = HARD_DATA[name](floats(1, 32, 24, 30), floats(16, 32, 3, 3))
    workload, inputs = single("Conv", x, Fixed(w), pads=[1] * 4, strides=strides)
    got = run_program(program_of(workload)[0], inputs)
    expected, terms = (exactly(*pair, strides, [1] * 4) for pair in ((x, w), (abs(x), abs(w))))
    assert (abs(got - expected) <= 128 * 2**-24 * terms).all()


@pytest.mark.parametrize("case", ["ragged everywhere", "strided", "stem", "one dimension"])
def test_usual_data_is_not_summed_again(case, monkeypatch):
    data, weights, attributes, _ = CASES[case]
    x, w = floats(*data), floats(*weights)
    workload, inputs = single("Conv", np.maximum(x, -0.2), Fixed(w), **attributes)
    usual = run_program(program_of(workload)[0], inputs)
    monkeypatch.setattr(guard, "MOST_CONTRAST", 0)
    summed_again = run_program(program_of(workload)[0], inputs)
    assert_close(summed_again, exactly(inputs["x0"], w, **attributes))
    assert (usual == summed_again).all(axis=1).mean() < 0.05


def test_a_pruned_layer_is_not_tried():
    w = floats(64, 64, 3, 3)
    workload, _ = single("Conv", floats(1, 64, 28, 28), Fixed(np.where(abs(w) > 1, w, 0)))
    assert not isinstance(
        prepare(workload, policy=Policy(**ON_VECTORS)).kernels[-1].mapping, Winograd
    )


@pytest.mark.parametrize(("channels", "strides"), [(22, [1, 1]), (32, [2, 2])])
def test_bfloat16_errs_under_twice_as_much_as_the_sum_as_written(channels, strides):
    x, w = floats(2, channels, 11, 13), floats(37, channels, 3, 3)
    x[0, 3, 5, 6] = np.inf
    workload, inputs = single("Conv", x, Fixed(w), pads=[1] * 4, strides=strides)
    options = {"target": "x86:znver4", "precision": "bf16"}
    assert tensorize.check(workload, **options).blocks[0].rewrite == "winograd"
    (got,) = tensorize.compile(workload, **options).run(inputs).values()
    expected = exactly(x, w, strides, [1] * 4)
    rounded = exactly(x.astype("bfloat16"), w.astype("bfloat16"), strides, [1] * 4)
    np.testing.assert_array_equal(np.isfinite(got), np.isfinite(expected))
    assert np.std(got[1] - expected[1]) < 2 * np.std(rounded[1] - expected[1])


def block(shape):
    s = Script(x=shape)
    x = s.Relu(s.Conv("x", s.weight(20, 8, 3, 3), s.weight(20), pads=[1] * 4))
    y = s.Conv(x, s.weight(20, 20, 3, 3) / 4, s.weight(20), pads=[1] * 4)
    y = s.Tanh(
        s.Conv(s.Relu(s.Add(x, y)), s.weight(16, 20, 3, 3) / 9, strides=[2, 2], pads=[1] * 4)
    )
    return s.model(s.Conv(y, s.weight(5, 16, 1, 1)))


@pytest.mark.parametrize("target", ["x86:avx512", "x86:avx2", "aarch64:neoverse-v1"])
def test_epilogues(target):
    workload, inputs = block([1, 8, 10, 15]), {"x": floats(1, 8, 10, 15)}
    assert [x.rewrite for x in tensorize.check(workload, target).blocks].count("winograd") == 3
    got = tensorize.compile(workload, target).run(inputs)
    assert_same(got.values(), by_onnxruntime(workload, inputs))


def padded_with_a_number(s):
    return s.Conv(s.Pad("x", [0, 0, 1, 2, 0, 0, 2, 1], 1.5), s.weight(16, 8, 3, 3))


def in_float16(s):
    halves = s.Conv(s.Cast("x", to=10), s.weight(16, 8, 3, 3).astype("float16"), pads=[1] * 4)
    return s.Cast(halves, to=1)


def transposed(s):
    return s.ConvTranspose("x", s.weight(8, 16, 3, 3), pads=[1] * 4)


def cropped_and_dilated_downwards(s):
    part = s.Slice("x", [2, 1], [7, 9], [1, 3])
    return s.Conv(part, s.weight(16, 5, 3, 3), pads=[1] * 4, dilations=[2, 1])


@pytest.mark.parametrize(
    "form", [padded_with_a_number, in_float16, transposed, cropped_and_dilated_downwards]
)
def test_other_forms(form):
    s, inputs = Script(x=[1, 8, 9, 11]), {"x": floats(1, 8, 9, 11)}
    workload = s.model(form(s))
    got = run_program(program_of(workload)[0], inputs)
    assert_same([got], by_onnxruntime(workload, inputs), 2e-3 if form is in_float16 else None)


@pytest.mark.parametrize(
    ("shape", "runs"),
    [
        (["batch", 8, 10, 9], [(1, 8, 10, 9), (5, 8, 10, 9)]),
        ([2, 8, "height", "width"], [(2, 8, 1, 1), (2, 8, 9, 14), (2, 8, 40, 3)]),
    ],
)
def test_sizes_that_vary(shape, runs):
    workload = block(shape)
    kernels = prepare(workload, policy=Policy(**ON_VECTORS)).kernels
    assert any(isinstance(x.mapping, Winograd) for x in kernels)
    compiled = tensorize.compile(workload, threads=1, **ON_VECTORS)
    for inputs in ({"x": floats(*run)} for run in runs):
        assert_same(compiled.run(inputs).values(), by_onnxruntime(workload, inputs))
        in_child(run_between_guard_pages, compiled, inputs)


@pytest.mark.slow
def test_tuning_accepts_the_rounding_of_bfloat16(tmp_path):
    if host.lacking(["avx512bf16"]):
        pytest.skip("needs AVX-512 BF16")
    workload, _ = single("Conv", floats(1, 64, 28, 28), Fixed(floats(64, 64, 3, 3)), pads=[1] * 4)
    options = {"db": tmp_path / "tuning.db", "precision": "bf16", "trials": 3, "threads": 1}
    tuned = tensorize.tune(workload, "x86:znver4", **options)
    assert (tuned.trials, tuned.failed) == (3, 0) and tuned.kernels[0].key.startswith("winograd.")


@pytest.mark.slow
def test_tuning_checks_and_keeps_its_candidates(tmp_path):
    x, w = floats(1, 64, 28, 28), floats(64, 64, 3, 3)
    workload, inputs = single("Conv", x, Fixed(w), pads=[1] * 4)
    tensorize.tune(workload, db=tmp_path / "tuning.db", trials=4, threads=1, **ON_VECTORS)
    records = list(Database(tmp_path / "tuning.db").records())
    assert records
    assert all(x.key.startswith("winograd.") and x.failure is None for x in records)
    (got,) = (
        tensorize.compile(workload, db=tmp_path / "tuning.db", **ON_VECTORS).run(inputs).values()
    )
    assert_close(got, exactly(x, w, pads=[1] * 4))
