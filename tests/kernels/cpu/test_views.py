"""The knobs that change the work itself. Each kernel must be exact on small integers."""

import random

import numpy as np
import pytest
from support.small_models import prepare, relax_model, run_program, small_integers
from tvm import relax

from tensorize.kernels.cpu.space import OPTIONAL

SHAPES = {"m": 23, "k": 203, "n": 19, "b": 2}
# As the first release computed them.
RELEASED_FEATURES = [
    *(0.0, 6.6, 6.687, 9.967, 2.585, 7.972, 5.644, 5.585, 15.557, 15.615, 17.611, 17.552),
    *(5, 3, 1.875, 0.764, 1.922, 0.021, 0.029, 0, 3, 3, 1),
]


def space_of(program):
    (kernel,) = (x for x in program.kernels if x.mapping)
    return program.target.space(kernel).on_threads(4)


def drawn(space, wanted, seed):
    """Any configuration that has the wanted values."""
    rng = random.Random(str(seed))
    for _ in range(2000):
        old = {name: rng.choice(x) for name, x in space.knobs.items() if name not in OPTIONAL}
        config = space.normalise(old | wanted)
        if config and wanted.items() <= {**OPTIONAL, **config}.items():
            assert space.normalise(config) == config
            assert np.isfinite(space.features(config)).all()
            return config
    raise AssertionError(f"no configuration has {wanted}")


def check_product(equation, target, wanted, dtype="float32", **sizes):
    sizes = {name: n for name, n in (SHAPES | sizes).items() if name in equation}
    terms = equation.split("->")[0].split(",")
    a, b = (small_integers([sizes[i] for i in x], dtype, seed) for seed, x in enumerate(terms))
    program = prepare(equation, target, sizes=sizes, dtype=dtype)
    config = drawn(space_of(program), wanted, (equation, wanted))
    result = run_program(program, {"A": a, "B": b}, config)
    np.testing.assert_array_equal(result, np.einsum(equation, a, b, dtype="float64"))


@pytest.mark.parametrize("equation", ["mk,kn->mn", "mk,nk->mn", "bkm,bkn->bmn"])
@pytest.mark.parametrize(
    "wanted",
    [
        {"swap": 1},
        {"k_lanes": 2},
        {"k_lanes": 4, "swap": 1, "k_parts": 2, "threaded": "yes"},
        {"k_lanes": 8, "order": "knm"},
        {"k_parts": 3, "k_blocks": 2, "threaded": "yes"},
        {"k_parts": 4, "order": "mnk", "threaded": "yes"},
    ],
    ids=str,
)
def test_products(equation, wanted):
    check_product(equation, "x86:avx2", wanted)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
def test_other_types_with_parts_of_k(dtype):
    check_product("mk,kn->mn", "host", {"k_parts": 2, "threaded": "yes"}, dtype, k=132)


def test_whole_vectors_of_k_read_both_operands_in_place():
    wanted = {"k_lanes": 8, "stage_a": 0, "pack_b": 0, "prefetch_a": 1, "k_blocks": 2}
    check_product("bmk,bnk->bmn", "x86:avx2", wanted, k=208)


def test_many_partial_sums_are_joined_by_threads():
    check_product("mk,kn->mn", "host", {"k_parts": 2, "prefetch_a": 1}, m=131, n=150)


def test_the_last_block_of_k_fetches_a_large_result():
    check_product("mk,kn->mn", "x86:avx2", {"prefetch_c": 1, "k_blocks": 2}, m=401, n=403)


def test_a_large_product_can_stay_on_one_thread():
    check_product("mk,kn->mn", "host", {"threaded": "no"}, m=131, n=150)


def convolution(size, window, stride, padding, dilation, batch=1, channels=16):
    """With a bias and a ReLU: the program, its input and the right result."""
    x = small_integers((batch, size, size, channels))
    w, bias = small_integers((window, window, channels, 21), seed=1), small_integers(21, seed=2)

    def body(builder, image):
        layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
        y = relax.op.nn.conv2d(image, relax.const(w), stride, padding, dilation, **layouts)
        return relax.op.nn.relu(y + relax.const(bias))

    padded = np.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    reach = (window - 1) * dilation + 1
    windows = np.lib.stride_tricks.sliding_window_view(padded, (reach, reach), (1, 2))
    windows = windows[:, ::stride, ::stride, :, ::dilation, ::dilation]
    wanted = np.maximum(np.einsum("nyxcrs,rscf->nyxf", windows, w) + bias, 0)
    return prepare(relax_model(body, {"x": x}), "x86:avx2"), {"x": x}, wanted


@pytest.mark.parametrize(
    ("layer", "wanted"),
    [
        ((7, 3, 1, 1, 1), {"rows": 7}),
        ((4, 3, 1, 1, 1, 3), {"rows": 4, "k_blocks": 4}),
        ((9, 3, 2, 1, 1), {"rows": 2, "k_parts": 2, "threaded": "yes"}),
        ((5, 3, 1, 2, 2), {"rows": 5, "k_lanes": 2}),
        ((6, 2, 1, 0, 1), {"rows": 6}),
        ((3, 1, 1, 2, 1), {"rows": 3}),  # some tiles see nothing but padding
    ],
    ids=str,
)
def test_windows_read_in_place(layer, wanted):
    program, inputs, result = convolution(*layer)
    config = drawn(space_of(program), wanted | {"direct": 1}, layer)
    np.testing.assert_array_equal(run_program(program, inputs, config), result)


@pytest.mark.parametrize("layer", [(1, 1, 2, 1, 1), (2, 2, 1, 1, 3)], ids=str)
def test_windows_that_all_lie_in_the_padding(layer):
    program, inputs, result = convolution(*layer)
    np.testing.assert_array_equal(run_program(program, inputs), result)
    assert all(np.isfinite(space_of(program).features(x)).all() for x in space_of(program).starts)


def test_an_operand_that_runs_backwards():
    x, w = small_integers((24, 16)), small_integers((16, 40), seed=1)
    body = relax_model(lambda _, x: relax.op.matmul(relax.op.flip(x, 1), relax.const(w)), {"x": x})
    np.testing.assert_array_equal(run_program(prepare(body), {"x": x}), x[:, ::-1] @ w)


@pytest.mark.parametrize(
    "wanted", [{"swap": 1}, {"k_lanes": 4}, {"swap": 1, "k_lanes": 2}], ids=str
)
def test_a_convolution_in_other_views(wanted):
    program, inputs, result = convolution(5, 3, 1, 1, 1, channels=5)
    config = drawn(space_of(program), wanted, 0)
    np.testing.assert_array_equal(run_program(program, inputs, config), result)


@pytest.mark.parametrize(
    ("dtype", "change"),
    [
        ("uint8,int8", {"swap": 1}),
        ("int8", {"k_lanes": 2}),
        *(("float32", {name: x}) for name, x in [("k_lanes", 3), ("swap", 2), ("k_parts", 0)]),
        ("float32", {"threaded": "often"}),
    ],
    ids=str,
)
def test_what_the_instruction_cannot_do_is_invalid(dtype, change):
    types = dict(zip("AB", dtype.split(",") * 2, strict=False))
    space = space_of(prepare("mk,kn->mn", "x86:znver4", sizes="m=40,k=64,n=48", dtype=types))
    assert space.normalise(space.default | change) is None


def test_a_configuration_of_the_first_release_keeps_its_spelling_and_its_features():
    space = space_of(prepare("mk,kn->mn", "x86:znver4", sizes="m=97,k=1001,n=103"))
    names = "rows columns row_blocks column_blocks k_blocks order stage_a pack_b prefetch"
    stored = dict(zip(names.split(), [5, 3, 2, 3, 4, "nkm", 1, 1, 1], strict=True))
    assert space.normalise(stored) == space.normalise(stored | OPTIONAL) == stored
    count = len(RELEASED_FEATURES)
    assert space.features(stored)[:count] == pytest.approx(RELEASED_FEATURES, abs=1e-3)


def test_one_thread_has_no_knobs_for_threads():
    space = space_of(prepare("mk,kn->mn", "x86:znver4", sizes="m=8,k=20000,n=16"))
    assert {"k_parts", "threaded"} <= space.knobs.keys()
    assert any("k_parts" in config for config in space.starts)
    assert not {"k_parts", "threaded"} & space.on_threads(1).knobs.keys()
    assert all(space.knobs[name][0] == OPTIONAL[name] for name in OPTIONAL.keys() & space.knobs)
