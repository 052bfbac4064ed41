"""Depthwise convolutions and pools over channels-last tensors."""

import numpy as np
import pytest
from support.every_family import run_poisoned
from support.guard_pages import in_child, run_between_guard_pages
from support.onnx_graphs import assert_same, by_onnxruntime, model, node
from support.small_models import floats, prepare, small_integers
from support.variable_models import Script

import tensorize
from tensorize.kernels.sliding import Sliding


def sliding_kernels(workload, target="host"):
    kernels = prepare(workload, target).kernels
    return sum(len(x.stages) == 1 and bool(Sliding.find(x.stages[0])) for x in kernels)


def depthwise(s, x, channels, window, **attributes):
    weights = small_integers((channels, 1, *window), seed=sum(window))
    return s.Conv(x, weights, small_integers(channels), group=channels, **attributes)


def every_kind(shape, pools=True):
    s, channels = Script(x=shape), shape[-1]
    x = s.Transpose("x", perm=[0, 3, 1, 2])
    results = [
        s.Relu(s.Add(x, depthwise(s, x, channels, (3, 3), pads=[1] * 4))),
        depthwise(s, x, channels, (3, 3), pads=[1, 0, 1, 1], strides=[2, 2]),
        depthwise(s, x, channels, (5, 7), pads=[2, 3, 2, 3]),
        depthwise(s, x, channels, (2, 3), pads=[3, 17, 0, 4], dilations=[1, 2]),
        depthwise(s, x, channels, (3, 1), pads=[1, 0, 1, 0]),
        s.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]),
        s.AveragePool(x, kernel_shape=[1, 2], strides=[2, 2]),
    ]
    results = results if pools else results[:-2]
    planar = depthwise(s, x, channels, (3, 3), pads=[1] * 4)
    return s.model(planar, *(s.Transpose(y, perm=[0, 2, 3, 1]) for y in results))


@pytest.mark.parametrize(
    ("target", "shape"), [("host", (2, 6, 45, 21)), ("x86:avx2", (1, 7, 7, 16))]
)
def test_every_kind_is_exact(target, shape):
    workload, inputs = every_kind(shape), {"x": small_integers(shape)}
    assert sliding_kernels(workload, target) >= 7
    results = run_poisoned(tensorize.compile(workload, target), inputs)
    for got, expected in zip(results, by_onnxruntime(workload, inputs), strict=True):
        np.testing.assert_array_equal(got, expected)


def test_the_batch_and_the_height_may_vary():
    workload = every_kind(["batch", "height", 16, 8], pools=False)
    assert sliding_kernels(workload) >= 5
    compiled = tensorize.compile(workload, threads=1)
    for inputs in ({"x": small_integers((*x, 16, 8))} for x in [(1, 2), (3, 9)]):
        assert_same(compiled.run(inputs).values(), by_onnxruntime(workload, inputs))
        in_child(run_between_guard_pages, compiled, inputs)


def test_codes_with_a_zero_point():
    rng = np.random.default_rng(0)
    inputs = {"x": rng.integers(0, 256, (1, 20, 9, 30), "uint8")}
    constants = {"w": rng.integers(-128, 128, (20, 1, 3, 3), "int8"), "zero": np.uint8(131)}
    constants |= {"mix": np.eye(20, dtype="uint8")[::-1, :, None, None], "one": np.float32(1)}
    constants["none"] = np.uint8(0)
    nodes = [
        node("QLinearConv", "x one zero mix one none one zero", "planes"),
        node("ConvInteger", "planes w zero", "sums", group=20, pads=[1] * 4),
        node("Transpose", "sums", perm=[0, 2, 3, 1]),
    ]
    workload = model(nodes, inputs, constants)
    assert sliding_kernels(workload)
    assert_same(tensorize.compile(workload).run(inputs).values(), by_onnxruntime(workload, inputs))


def test_a_maximum_passes_nan_on_to_its_own_windows():
    s, x = Script(x=[1, 8, 8, 16]), floats(1, 8, 8, 16)
    x[0, 3, 4, 5] = np.nan
    pooled = s.MaxPool(s.Transpose("x", perm=[0, 3, 1, 2]), kernel_shape=[3, 3], pads=[1] * 4)
    workload = s.model(s.Transpose(pooled, perm=[0, 2, 3, 1]))
    assert sliding_kernels(workload)
    (got,) = tensorize.compile(workload).run({"x": x}).values()
    assert np.isnan(got[0, 2:5, 3:6, 5]).all()
    assert np.isnan(got).sum() == 9


def test_a_norm_after_it_is_a_kernel_of_its_own_and_reads_channels_last():
    s = Script(x=[1, 9, 9, 32])
    y = depthwise(s, s.Transpose("x", perm=[0, 3, 1, 2]), 32, (7, 7), pads=[3] * 4)
    y = s.LayerNormalization(s.Transpose(y, perm=[0, 2, 3, 1]), s.weight(32))
    workload, inputs = s.model(y), {"x": floats(1, 9, 9, 32)}
    assert (sliding_kernels(workload), len(prepare(workload).kernels)) == (1, 2)
    assert_same(tensorize.compile(workload).run(inputs).values(), by_onnxruntime(workload, inputs))
