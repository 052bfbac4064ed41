"""TensorIR in the forms that people write it: each is understood, or compiled as it stands."""

import numpy as np
import pytest
from support.small_models import floats, only_block, relax_model, run, small_integers
from tvm import relax, s_tir, te
from tvm.relax import op
from tvm.script import tirx as T

import tensorize

A, B = small_integers((12, 20)), small_integers((20, 16), seed=1)


def product(function, **more):
    (result,) = tensorize.compile(function).run({"A": A, "B": B, **more}).values()
    return result


@T.prim_func(s_tir=True)
def separate_init(A: T.Buffer((12, 20)), B: T.Buffer((20, 16)), C: T.Buffer((12, 16))):
    for i, j in T.grid(12, 16):
        with T.sblock("init"):
            vi, vj = T.axis.remap("SS", [i, j])
            C[vi, vj] = T.float32(2)
        for k in range(20):
            with T.sblock("update"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                C[vi, vj] = T.float32(3) * B[vk, vj] * A[vi, vk] + C[vi, vj]


@T.prim_func(s_tir=True)
def accumulating(A: T.Buffer((12, 20)), B: T.Buffer((20, 16)), C: T.Buffer((12, 16))):
    for k, i, j in T.grid(20, 12, 16):
        C[i, j] += A[i, k] * B[k, j]


@T.prim_func(s_tir=True)
def running_total(A: T.Buffer((12, 20)), B: T.Buffer((20, 16)), C: T.Buffer((12, 20))):
    total = T.sblock_alloc_buffer((12,))
    for i in range(12):
        total[i] = T.float32(0)
        for k in range(20):
            total[i] = total[i] + A[i, k] * B[k, 0]
            C[i, k] = total[i]


@T.prim_func(s_tir=True)
def recurrence(A: T.Buffer((12, 20)), B: T.Buffer((20, 16)), C: T.Buffer((12, 16))):
    for i, j in T.grid(12, 16):
        C[i, j] = T.if_then_else(i > 0, C[i - 1, j], T.float32(0)) + A[i, j] * B[i, j]


def scheduled(factor):
    a, b = te.placeholder(A.shape, name="A"), te.placeholder(B.shape, name="B")
    k = te.reduce_axis((0, 20), "k")
    c = te.compute((12, 16), lambda i, j: te.sum(a[i, k] * b[k, j], k), "C")
    schedule = s_tir.Schedule(te.create_prim_func([a, b, c]))
    i, j, _ = schedule.get_loops(schedule.get_sblock("C"))
    outer, inner = schedule.split(i, [None, factor])
    schedule.reorder(j, inner, outer)
    return schedule.mod["main"]


def test_an_initial_value_and_a_constant_factor():
    assert only_block(separate_init, "x86:avx2").status == "matched"
    np.testing.assert_array_equal(product(separate_init), 3 * A @ B + 2)


def test_plain_loops_that_add_to_their_output():
    start = small_integers((12, 16), seed=2)
    assert only_block(accumulating, "x86:avx2").status == "matched"
    np.testing.assert_array_equal(product(accumulating, C=start), A @ B + start)
    np.testing.assert_array_equal(start, small_integers((12, 16), seed=2))


def test_loops_that_were_split_and_reordered():
    assert only_block(scheduled(4), "x86:avx2").status == "matched"
    np.testing.assert_array_equal(product(scheduled(4)), A @ B)


def test_a_function_that_is_not_understood_is_reported_and_still_right():
    block = only_block(scheduled(5), "x86:avx2")
    assert (block.status, block.reason.code, block.macs) == ("unmatched", "form", 12 * 20 * 16)
    np.testing.assert_array_equal(product(scheduled(5)), A @ B)


def test_a_running_total_is_not_taken_for_a_sum():
    np.testing.assert_array_equal(product(running_total), np.cumsum(A * B[:, 0], 1))


def test_a_recurrence():
    model = tensorize.compile(recurrence)
    inputs = {"A": A, "B": B, "C": np.zeros((12, 16), "float32")}
    got = model.run({spec.name: inputs[spec.name] for spec in model.inputs})["C"]
    np.testing.assert_array_equal(got, np.cumsum(A[:, :16] * B[:12], 0))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32"])
@pytest.mark.parametrize(
    ("call", "reference"),
    [
        (lambda x: op.argmax(x, 1), lambda x: x.argmax(1)),
        (lambda x: op.cumsum(x, 1), lambda x: x.cumsum(1)),
    ],
)
def test_operators_that_are_no_loop_nests(call, reference, dtype):
    x = small_integers((5, 9), dtype)
    got = run(lambda _, x: call(x), {"x": x})
    np.testing.assert_array_equal(got.astype(float), reference(x.astype(float)))


def test_an_operator_that_calls_into_the_runtime():
    x = floats(5, 9)
    np.testing.assert_array_equal(run(lambda _, x: op.sort(x), {"x": x}), np.sort(x))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_floats_are_summed_in_32_bits(dtype):
    ones = np.ones((2, 4096), dtype)
    assert (run(lambda _, x: op.sum(x, 1), {"x": ones}) == 4096).all()
    assert (run(lambda _, x: op.mean(x, 1), {"x": ones * 32}) == 32).all()
    assert (run(lambda _, x: op.matmul(x, op.permute_dims(x)), {"x": ones}) == 4096).all()


@pytest.mark.parametrize("narrow", ["float16", "bfloat16", "int8", "bool"])
def test_a_cast_there_and_back_still_rounds(narrow):
    x = floats(100) * 30
    got = run(lambda _, x: op.astype(op.astype(x, narrow), "float32"), {"x": x})
    np.testing.assert_array_equal(got, x.astype(narrow).astype("float32"))


def test_an_output_may_be_an_input_or_a_constant_or_repeated():
    x, w = floats(3), floats(4)

    def body(builder, x):
        y = builder.emit(op.abs(x))
        return relax.Tuple([x, relax.const(w), y, y])

    got = list(tensorize.compile(relax_model(body, {"x": x})).run({"x": x}).values())
    for result, wanted in zip(got, [x, w, abs(x), abs(x)], strict=True):
        np.testing.assert_array_equal(result, wanted)


def test_a_long_chain_of_diamonds_does_not_explode():
    def body(builder, x):
        for _ in range(40):
            x = builder.emit(op.minimum(op.add(x, x), op.abs(x)))
        return x

    assert (run(body, {"x": np.ones(50, "float32")}) == 1).all()


def test_a_shape_may_depend_on_the_data():
    inputs = {"x": np.float32([3, 1, 3])}
    model = tensorize.compile(relax_model(lambda _, x: op.unique(x), inputs))
    assert model.run(inputs)["out"].tolist() == [1, 3]


@T.prim_func(s_tir=True)
def diagonal_only(A: T.Buffer((12, 20)), B: T.Buffer((20, 16)), C: T.Buffer((12, 12))):
    for i in range(12):
        C[i, i] = A[i, i] * B[i, i]


def test_what_a_function_leaves_unwritten_is_zero():
    np.testing.assert_array_equal(product(diagonal_only), np.diag(A.diagonal() * B.diagonal()[:12]))


def test_a_long_chain_of_shuffles_does_not_explode():
    x = wanted = floats(6, 10, 14)
    shapes = [(15, 8, 7), (4, 21, 10), (12, 5, 14)] * 5

    def body(builder, x):
        for shape in shapes:
            x = builder.emit(op.permute_dims(op.reshape(x, shape), (2, 0, 1)))
        return x

    for shape in shapes:
        wanted = wanted.reshape(shape).transpose(2, 0, 1)
    np.testing.assert_array_equal(run(body, {"x": x}), wanted)


def test_calls_of_one_function_keep_their_own_tensors_and_products():
    """The first call passes one tensor twice, which the others must not copy."""

    def body(builder, x, y):
        square = builder.emit(relax.op.matmul(x, x))
        return relax.op.matmul(builder.emit(relax.op.matmul(square, y)), x)

    inputs = {"x": small_integers((5, 5)), "y": small_integers((5, 5), seed=1)}
    module, (x, y) = relax_model(body, inputs), inputs.values()
    (result,) = tensorize.compile(module).run(inputs).values()
    np.testing.assert_array_equal(result, x @ x @ y @ x)
    assert [block.macs for block in tensorize.check(module).blocks] == [125] * 3
