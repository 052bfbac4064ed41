"""One artifact serves every batch, height and width of the operators on images."""

import numpy as np
import pytest
from support.onnx_graphs import assert_same, by_onnxruntime, floats, ints
from support.variable_models import Script

import tensorize
from tensorize import TensorizeError

IMAGE = ["batch", 2, "height", "width"]
SIZES = [(1, 3, 3), (2, 4, 7), (1, 5, 4), (3, 9, 18), (1, 16, 11)]


def assert_right(script, results, sizes, target="host"):
    proto = script.model(*results, opset=19)
    compiled = tensorize.compile(proto, target)
    for batch, height, width in sizes:
        inputs = {"x": floats(batch, 2, height, width)}
        got, expected = compiled.run(inputs), by_onnxruntime(proto, inputs)
        for (name, mine), theirs in zip(got.items(), expected, strict=True):
            try:
                assert_same([mine], [theirs])
            except AssertionError as error:
                raise AssertionError(f"{name} at {batch, height, width}") from error
    return compiled


WINDOWS = [
    {"kernel_shape": [2, 2], "strides": [2, 2]},
    {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 1, 1]},
    {"kernel_shape": [2, 2], "dilations": [2, 1], "pads": [1, 0, 0, 1]},
    {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "SAME_UPPER"},
    {"kernel_shape": [3, 3], "strides": [3, 2], "auto_pad": "SAME_LOWER"},
]
ROUNDED_UP = [
    {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1},
    {"kernel_shape": [2, 3], "strides": [3, 3], "pads": [1, 1, 1, 1], "ceil_mode": 1},
]


POOLS = [("MaxPool", {}), ("LpPool", {})]
POOLS += [("AveragePool", {"count_include_pad": flag}) for flag in (0, 1)]


@pytest.mark.parametrize(("operator", "options"), POOLS)
def test_pools(operator, options):
    s = Script(x=IMAGE)
    windows = WINDOWS + ROUNDED_UP
    assert_right(s, [getattr(s, operator)("x", **window, **options) for window in windows], SIZES)


def test_the_places_of_maxima():
    s = Script(x=IMAGE)
    results = [s.MaxPool("x", outputs=2, storage_order=n, **WINDOWS[1 + n])[1] for n in (0, 1)]
    assert_right(s, results, SIZES)


def test_convolutions():
    s = Script(x=IMAGE)
    windows = [*WINDOWS, {"kernel_shape": [1, 1], "strides": [2, 3], "auto_pad": "SAME_UPPER"}]
    results = [s.Conv("x", s.weight(4, 2, *x["kernel_shape"]), **x) for x in windows]
    assert_right(s, results, SIZES)


def test_a_bias_decides_the_filters_and_a_kernel_may_vary():
    s = Script(x=[2, 2, "length"], w=["filters", 1, "taps"])
    windows = {"pads": [1, 2], "strides": [2]}, {"auto_pad": "SAME_UPPER"}
    proto = s.model(*(s.Conv("x", "w", s.weight(4), group=2, **window) for window in windows))
    compiled = tensorize.compile(proto)
    assert compiled.inputs[1].shape[0] == 4
    for length, taps in (1, 1), (2, 5), (21, 4):
        inputs = {"x": floats(2, 2, length), "w": floats(4, 1, taps)}
        assert_same(list(compiled.run(inputs).values()), by_onnxruntime(proto, inputs))
    with pytest.raises(TensorizeError, match="Conv"):
        compiled.run({"x": floats(2, 2, 2), "w": floats(4, 1, 6)})


def test_transposed_convolutions():
    s = Script(x=IMAGE)
    windows = [*WINDOWS[:4], WINDOWS[1] | {"output_padding": [1, 2], "group": 2}]
    results = [s.ConvTranspose("x", s.weight(2, 3, *x["kernel_shape"]), **x) for x in windows]
    assert_right(s, results, [(1, 1, 1), *SIZES])


def test_a_lone_row_is_its_own_reflection():
    s = Script(x=IMAGE)
    proto, x = s.model(s.Pad("x", [0, 0, 2, 0, 0, 0, 1, 0], mode="reflect")), floats(1, 2, 1, 3)
    assert_same(list(tensorize.compile(proto).run({"x": x}).values()), [x.repeat(4, axis=2)])


def test_pads():
    s = Script(x=IMAGE)
    modes = "constant", "reflect", "edge", "wrap"
    results = [s.Pad("x", [0, 0, 2, 1, 0, 0, 1, 2], mode=mode) for mode in modes]
    results += [s.Pad("x", [0, 0, -1, 1, 0, 0, 1, -1], mode=mode) for mode in ("constant", "edge")]
    to_fours = s.Mod(s.Sub(4, s.Mod(s.extent("x", 3), 4)), 4)
    results += [s.Pad("x", s.shape(*[0] * 7, to_fours), mode=mode) for mode in ("constant", "edge")]
    assert_right(s, results, SIZES)


TRANSFORMATIONS = "asymmetric half_pixel half_pixel_symmetric pytorch_half_pixel align_corners"


@pytest.mark.parametrize("transformation", TRANSFORMATIONS.split())
def test_resizing_by_scales(transformation):
    s = Script(x=IMAGE)
    forms = [
        ([2, 2], {"mode": "nearest", "nearest_mode": "floor"}),
        ([2, 0.5], {"mode": "nearest", "nearest_mode": "ceil"}),
        ([0.5, 4], {"mode": "nearest"}),
        ([2, 0.5], {"mode": "linear"}),
        ([1.5, 2], {"mode": "cubic", "exclude_outside": 1}),
    ]
    named = {"coordinate_transformation_mode": transformation}
    results = [s.Resize("x", "", [1.0, 1, *scales], **form, **named) for scales, form in forms]
    assert_right(s, results, [(1, 2, 2), *SIZES])


def test_resizing_to_sizes():
    s = Script(x=IMAGE)
    batch, _, height, width = (s.extent("x", axis) for axis in range(4))
    turned, fixed = s.shape(batch, 2, width, height), s.shape(batch, 2, 4, 8)
    results = [s.Resize("x", "", "", sizes, mode="linear") for sizes in (turned, fixed)]
    results += [
        s.Resize("x", "", "", fixed),
        s.Resize("x", "", "", s.Mul(s.Shape("x"), [1, 1, 2, 3])),
    ]
    results += [s.Resize("x", "", [1, 1, 0.5, 0.5], mode="linear", antialias=1)]
    assert_right(s, results, SIZES)


@pytest.mark.parametrize("transformation", ["align_corners", "pytorch_half_pixel"])
def test_resizing_between_a_fixed_size_and_one_that_varies(transformation):
    s = Script(x=IMAGE)
    form = {"mode": "linear", "coordinate_transformation_mode": transformation}
    small = s.Resize("x", "", "", s.shape(s.extent("x", 0), 2, 1, 3), **form)
    assert_right(s, [small, s.Resize(small, "", "", s.Shape("x"), **form)], [(2, 1, 1), *SIZES])


def test_a_scale_that_is_not_exact():
    s = Script(x=IMAGE)
    assert_right(s, [s.Resize("x", "", [1, 1, 1, 0.7])], [(2, 3, 10), (1, 2, 30), *SIZES])


def test_quantised_layers():
    s = Script(x=IMAGE)
    step = 1 / 64, np.uint8(100)
    x = s.DequantizeLinear(s.QuantizeLinear("x", *step), *step)
    weight = s.DequantizeLinear(ints(4, 2, 3, 2), 1 / 128, np.int8(3))
    results = [s.Conv(x, weight, **window) for window in (WINDOWS[1], WINDOWS[3])]
    assert_right(s, results + [s.MaxPool(x, **window) for window in WINDOWS[:2]], SIZES)


def u_net(joined):
    """`joined` brings a coarse map to the finer one that it skipped."""
    s = Script(x=IMAGE)

    def layer(x, before, after, **window):
        return s.Relu(s.Conv(x, s.weight(after, before, 3, 3) / 3, s.weight(after), **window))

    fine = layer("x", 2, 16, pads=[1] * 4)
    middle = layer(s.MaxPool(fine, **WINDOWS[0]), 16, 16, pads=[1] * 4)
    x = layer(s.MaxPool(middle, **WINDOWS[0]), 16, 16, pads=[1] * 4)
    for skipped in middle, fine:
        x = layer(s.Concat(skipped, joined(s, x, skipped), axis=1), 32, 16, pads=[1] * 4)
    return s, [s.Conv(x, s.weight(3, 16, 1, 1))]


def resized(s, x, skipped):
    return s.Resize(x, "", "", s.Shape(skipped), mode="linear")


def doubled(s, x, skipped):
    return s.Resize(x, "", [1.0, 1, 2, 2])


def doubled_and_padded(s, x, skipped):
    x = s.ConvTranspose(x, s.weight(16, 16, 2, 2), strides=[2, 2])
    lacking = [s.Sub(s.extent(skipped, axis), s.extent(x, axis)) for axis in (2, 3)]
    before = [s.Div(n, 2) for n in lacking]
    return s.Pad(x, s.shape(0, 0, *before, 0, 0, *map(s.Sub, lacking, before)))


@pytest.mark.parametrize(
    ("joined", "target"), [(resized, "host"), (doubled_and_padded, "host"), (resized, "cuda:sm_80")]
)
def test_a_u_net_takes_any_size(joined, target):
    compiled = assert_right(*u_net(joined), [(1, 4, 4), (2, 7, 13), (1, 18, 9)], target)
    with pytest.raises(TensorizeError, match="height"):
        compiled.run({"x": floats(1, 2, 3, 8)})


def test_a_u_net_that_only_doubles_takes_the_sizes_that_fit():
    compiled = assert_right(*u_net(doubled), [(1, 4, 4), (2, 12, 8), (1, 20, 36)])
    for shape, fits in ((1, 2, 8, 9), "8, width=12"), ((1, 2, 10, 8), "12, width=8"):
        with pytest.raises(TensorizeError, match=f"Concat.*for example to .*height={fits}"):
            compiled.run({"x": np.zeros(shape, "float32")})
