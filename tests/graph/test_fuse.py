import numpy as np
from support.small_models import floats, prepare, relax_model
from tvm import relax
from tvm.relax import op

import tensorize
from tensorize.kernels.strides import stride_in


def kernels(body, x):
    return prepare(relax_model(body, {"x": x}), "x86:avx2").kernels


def test_bias_gelu_and_residual_join_the_product():
    def body(_, x):
        y = op.add(op.matmul(x, relax.const(floats(32, 32))), relax.const(floats(32)))
        return op.add(op.nn.gelu(y), x)

    (kernel,) = kernels(body, floats(8, 32))
    assert kernel.mapping is not None


def test_an_epilogue_is_fused_through_a_reshape_and_a_transposition():
    def body(_, x):
        heads = op.reshape(op.matmul(x, relax.const(floats(32, 32))), (8, 2, 16))
        return op.exp(op.permute_dims(heads, (1, 0, 2)))

    assert len(kernels(body, floats(8, 32))) == 1


def test_a_softmax_is_one_kernel_that_keeps_its_rows_to_itself():
    (kernel,) = kernels(lambda _, x: op.nn.softmax(x), floats(6, 10, 64))
    assert [axis.extent for axis in kernel.rows] == [6, 10]
    assert len(kernel.parameters) == 2


def test_convolutions_pass_their_results_on_channels_last():
    def body(_, x):
        for _ in range(3):
            x = op.nn.relu(op.nn.conv2d(x, relax.const(floats(16, 16, 3, 3)), padding=1))
        return x

    *inner, last = [kernel for kernel in kernels(body, floats(1, 16, 8, 8)) if kernel.mapping]
    strides = [stride_in(x.stages[0].indices[0], x.mapping.roles.n[0]) for x in (*inner, last)]
    assert strides == [1, 1, 64]


def test_a_result_that_is_read_again_is_written_once():
    x = floats(6, 16)

    def body(builder, x):
        joined = builder.emit(op.concat([x, op.negative(x)]))
        return relax.Tuple([joined, builder.emit(op.max(joined, 1)), joined])

    written = [stage.output.name for kernel in kernels(body, x) for stage in kernel.stages]
    assert "T_concat" not in written
    got = tensorize.compile(relax_model(body, {"x": x})).run({"x": x})
    joined = np.concatenate([x, -x])
    for actual, expected in zip(got.values(), (joined, joined.max(1), joined), strict=True):
        np.testing.assert_array_equal(actual, expected)
