import numpy as np
import pytest
from support.small_models import prepare, relax_model, run, small_integers
from tvm import relax
from tvm.relax import op

import tensorize

X, W, V = small_integers((2, 24, 16)), small_integers((16, 32), seed=1), small_integers((32, 16))


def layers(x):
    return op.add(op.matmul(op.nn.relu(op.matmul(x, relax.const(W))), relax.const(V)), x)


def rows(tensor, *span):
    return op.strided_slice(tensor, [1], *([n] for n in span))


WHOLE = np.maximum(X @ W, 0) @ V + X


def macs(body):
    return [x.macs for x in tensorize.check(relax_model(body, {"x": X}), "x86:avx2").blocks]


@pytest.mark.parametrize(
    ("span", "computed"), [((0, 1), 1), ((23, 24), 1), ((5, 12), 7), ((4, 11, 3), 7), ((0, 23), 24)]
)
def test_only_the_rows_that_are_read_are_computed(span, computed):
    def body(_, x):
        return rows(layers(x), *span)

    assert macs(body) == [2 * computed * 16 * 32] * 2
    np.testing.assert_array_equal(run(body, {"x": X}), WHOLE[:, slice(*span)])


def test_every_reader_gets_its_part():
    def body(builder, x):
        y = builder.emit(layers(x))
        return op.subtract(rows(y, 3, 5), rows(y, 9, 11))

    assert macs(body) == [2 * 8 * 16 * 32] * 2
    np.testing.assert_array_equal(run(body, {"x": X}), WHOLE[:, 3:5] - WHOLE[:, 9:11])


def test_a_tensor_that_is_also_summed_stays_whole():
    def body(builder, x):
        y = builder.emit(layers(x))
        return op.add(rows(y, 0, 1), op.sum(y, 1, keepdims=True))

    assert macs(body) == [2 * 24 * 16 * 32] * 2
    expected = WHOLE[:, :1] + WHOLE.sum(1, keepdims=True)
    np.testing.assert_array_equal(run(body, {"x": X}), expected)


def test_columns_are_cropped_too():
    def body(_, x):
        return op.strided_slice(layers(x), [2], [3], [9])

    assert macs(body) == [48 * 16 * 32, 48 * 6 * 32]
    np.testing.assert_array_equal(run(body, {"x": X}), WHOLE[..., 3:9])


@pytest.mark.parametrize("first", [0, 5, 13])
def test_a_crop_goes_back_through_padded_windows(first):
    inputs, w = {"x": small_integers((1, 8, 16, 16))}, small_integers((8, 8, 3, 3), seed=2)

    def whole(_, x):
        for _ in range(2):
            x = op.nn.conv2d(x, relax.const(w), padding=1)
        return x

    def body(builder, x):
        return op.strided_slice(whole(builder, x), [2, 3], [first, 6], [first + 3, 7])

    expected = run(whole, inputs)[:, :, first : first + 3, 6:7]
    np.testing.assert_allclose(run(body, inputs), expected, atol=1e-2)
    kernels = prepare(relax_model(body, inputs), "x86:avx2").kernels
    assert sum(x.mapping.roles.macs for x in kernels if x.mapping) < 16 * 16 * w.size
