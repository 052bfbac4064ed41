"""Kernels without a mapping, emulated lane by lane."""

import ml_dtypes
import numpy as np
import pytest
from support.simt_kernels import Emulated, target
from support.small_models import floats, only_kernel, relax_model, run, small_integers
from tvm import relax, te
from tvm.relax import op

import tensorize
from tensorize.kernels.kernel import Scratch

CHIP = "cuda:sm_80"


def emulated(kernel, inputs):
    code = target("sm_80").generate(kernel, None)
    return code, Emulated([code], "sm_80").run(0, kernel, [x.reshape(-1) for x in inputs])[0]


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((300, 5), 1, "float32"),  # a thread for each sum
        ((37, 100), 1, "int32"),  # a warp
        ((3, 5003), 1, "float64"),  # a block
        ((700, 9), 0, "int64"),  # strided terms
        ((4, 33, 6), (0, 2), "float32"),
    ],
)
def test_sums_are_exact_however_many_threads_share_them(shape, axis, dtype):
    x = small_integers(shape, dtype)
    _, result = emulated(only_kernel(CHIP, lambda _, v: op.sum(v, axis), x), [x])
    np.testing.assert_array_equal(result, x.sum(axis).reshape(-1))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float16"])
def test_narrow_values_pass_between_lanes(dtype):
    x = np.random.default_rng(0).integers(-120 * (dtype != "uint8"), 120, (5, 70)).astype(dtype)
    np.testing.assert_array_equal(run(lambda _, v: op.min(v, 1), {"x": x}, CHIP), x.min(1))


@pytest.mark.parametrize("shape", [(45, 9), (7, 384), (2, 5000)])
def test_a_softmax_is_one_kernel(shape):
    x = floats(*shape)
    _, result = emulated(only_kernel(CHIP, lambda _, v: op.nn.softmax(v), x), [x])
    np.testing.assert_allclose(
        result.reshape(shape), np.exp(x) / np.exp(x).sum(1, keepdims=True), 1e-5
    )


def test_rows_too_long_for_shared_memory_use_scratch():
    def body(builder, v):
        square = builder.emit(op.multiply(v, v))
        return op.subtract(square, op.max(square, 1, True))

    x = small_integers((3, 16000))
    code, result = emulated(only_kernel(CHIP, body, x), [x])
    assert any(isinstance(argument, Scratch) for argument in code.arguments)
    np.testing.assert_array_equal(result.reshape(x.shape), x * x - (x * x).max(1, keepdims=True))


@pytest.mark.parametrize(("start", "is_vector"), [(8, True), (3, False)])
def test_a_slice_is_read_in_vectors_only_where_it_is_aligned(start, is_vector):
    x = floats(6, 48)
    kernel = only_kernel(CHIP, lambda _, v: op.strided_slice(v, [1], [start], [start + 32]), x)
    code, result = emulated(kernel, [x])
    assert ("loaded" in code.function.script()) == is_vector
    np.testing.assert_array_equal(result.reshape(6, 32), x[:, start : start + 32])


def test_an_index_past_its_table_is_reported():
    table, ids = floats(10, 8), np.array([3, 9, 0])
    model = tensorize.compile(
        relax_model(lambda _, i: op.take(relax.const(table), i, 0), {"ids": ids}), CHIP
    )
    np.testing.assert_array_equal(*model.run({"ids": ids}).values(), table[ids])
    with pytest.raises(tensorize.TensorizeError, match="10"):
        model.run({"ids": ids + 1})


def converted(x, *dtypes):
    def compute(source):
        def element(i):
            value = source[i]
            for dtype in dtypes:
                value = value.astype(dtype)
            return value

        return te.compute(source.shape, element)

    return run(lambda builder, v: builder.emit_te(compute, v), {"x": x}, CHIP)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
@pytest.mark.filterwarnings("ignore:.*encountered in")
def test_8_bit_floats_convert_as_numpy_does(dtype):
    every = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, dtype))
    np.testing.assert_array_equal(converted(every, "float32"), every.astype("float32"))
    values = np.sort(every.astype("float32"))
    ties = (values[1:] + values[:-1]) / 2
    x = np.concatenate([values, ties, *(np.nextafter(ties, np.float32(n)) for n in (0, 1e9))])
    x = np.append(x, np.float32([1e9, -1e9, 464, 465, 61440, 1e-30, -1e-30, np.inf]))
    np.testing.assert_array_equal(
        converted(x, dtype).astype("float32"), x.astype(dtype).astype("float32")
    )
