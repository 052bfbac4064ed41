"""Kinds of graph that some compiler or runtime has got wrong, with answers worked out here."""

import numpy as np
import pytest
from support.onnx_graphs import (
    Fixed,
    assert_agrees,
    assert_same,
    by_reference,
    floats,
    ints,
    model,
    node,
    ours,
    single,
)

import tensorize


def exact_product(a, b, dtype):
    return np.asarray(a.astype("float64") @ b.astype("float64")).astype(dtype)


def full_deconvolution(x, w, stride):
    size = (x.shape[-1] - 1) * stride + 1
    full = np.zeros((1, w.shape[1], size + 2, size + 2), "float32")
    for r, s in np.ndindex(3, 3):
        part = np.einsum("nchw,cf->nfhw", x, w[..., r, s])
        full[..., r : r + size : stride, s : s + size : stride] += part
    return full


@pytest.mark.parametrize(
    ("attributes", "start", "size"),
    [
        ({"output_shape": [7, 7]}, 1, 7),
        ({"output_shape": [8, 8]}, 1, 8),
        ({"output_shape": [8, 8], "auto_pad": "SAME_UPPER"}, 0, 8),
        ({"output_shape": [10, 10]}, 0, 10),
        ({"auto_pad": "SAME_LOWER"}, 1, 8),
        ({"pads": [1] * 4, "output_padding": [1, 1]}, 1, 8),
        ({"pads": [3] * 4}, 3, 3),
    ],
)
def test_a_transposed_convolution_keeps_the_right_part(attributes, start, size):
    x, w = floats(1, 2, 4, 4), floats(2, 3, 3, 3)
    full = np.pad(full_deconvolution(x, w, 2), [(0, 0), (0, 0), (0, 1), (0, 1)])
    got = ours(*single("ConvTranspose", x, Fixed(w), strides=[2, 2], **attributes))
    assert_same(got, [full[..., start : start + size, start : start + size]])


@pytest.mark.parametrize(
    ("mode", "pads"), [("SAME_UPPER", [2, 1, 2, 2]), ("SAME_LOWER", [2, 2, 2, 1])]
)
@pytest.mark.parametrize("operator", ["Conv", "MaxPool", "AveragePool"])
def test_same_padding_counts_the_dilation(operator, mode, pads):
    operands = [floats(1, 2, 7, 6), *([Fixed(floats(3, 2, 3, 3))] if operator == "Conv" else [])]
    window = {"kernel_shape": [3, 3], "dilations": [2, 2], "strides": [1, 2]}
    expected = by_reference(*single(operator, *operands, pads=pads, **window))
    assert_same(ours(*single(operator, *operands, auto_pad=mode, **window)), expected)


@pytest.mark.parametrize(
    ("a", "b"),
    [((3,), (2, 3, 1)), ((2, 1, 3), (3,)), ((3,), (3,)), ((2, 0), (0, 3)), ((0, 2), (2, 3))],
)
def test_products_of_vectors_and_of_nothing(a, b):
    a, b = floats(*a), floats(*b)
    assert_same(ours(*single("MatMul", a, b)), [exact_product(a, b, "float32")])


def test_a_gemm_over_nothing_is_its_bias():
    c = floats(2, 3)
    assert_same(ours(*single("Gemm", floats(2, 0), floats(0, 3), c)), [c])


@pytest.mark.parametrize(
    ("operator", "shapes", "attributes"),
    [
        ("MatMul", [(1, 4096), (4096, 1)], {}),
        ("Gemm", [(1, 4096), (4096, 1)], {}),
        ("Conv", [(1, 4096, 1), (1, 4096, 1)], {}),
        ("ConvTranspose", [(1, 4096, 1), (4096, 1, 1)], {}),
        ("Einsum", [(4096,)] * 3, {"equation": "k,k,k->"}),
        ("ReduceSum", [(4096,)], {}),
    ],
)
def test_half_precision_sums_do_not_stall(operator, shapes, attributes):
    (got,) = ours(*single(operator, *(np.ones(shape, "float16") for shape in shapes), **attributes))
    assert (got.dtype, got.item()) == ("float16", 4096)


def test_a_half_precision_mean_does_not_overflow():
    (got,) = ours(*single("ReduceMean", np.full(70_000, 2, "float16")))
    assert got.item() == 2


@pytest.mark.parametrize("k", [17, 24])
def test_the_tail_of_k_counts(k):
    a, b = floats(16, k, dtype="float16"), floats(k, 16, dtype="float16")
    assert_same(ours(*single("MatMul", a, b)), [exact_product(a, b, "float16")])


@pytest.mark.parametrize(
    ("left", "right"),
    [(np.uint8(255), np.int8(127)), (np.uint8(255), np.uint8(255)), (np.int8(-128), np.int8(-128))],
)
def test_pairs_of_bytes_do_not_saturate(left, right):
    a, b = np.full((4, 4), left), np.full((4, 16), right)
    assert_same(ours(*single("MatMulInteger", a, Fixed(b))), [exact_product(a, b, "int32")])


def test_zero_points_for_each_row_and_column():
    a, b, rows, columns = ints(4, 5, dtype="uint8"), ints(5, 4), ints(4, dtype="uint8"), ints(4)
    expected = (a.astype("int32") - rows[:, None]) @ (b.astype("int32") - columns)
    assert_same(ours(*single("MatMulInteger", a, Fixed(b), rows, columns)), [expected])


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_quantised_border_is_the_zero_point(dtype):
    x, w, zeros = ints(1, 2, 3, 3, dtype=dtype), ints(4, 1, 3, 3), ints(4)
    real = x.astype("float32") - 100, w.astype("float32") - zeros[:, None, None, None]
    (expected,) = by_reference(*single("Conv", *real, pads=[1] * 4, group=2))
    operands = x, Fixed(w), Fixed(100, dtype), Fixed(zeros)
    got = ours(*single("ConvInteger", *operands, pads=[1] * 4, group=2))
    assert_same(got, [expected.astype("int32")])


def test_padding_does_not_pass_through_a_producer():
    nodes = [node("Exp", "A", "F"), node("Exp", "B", "G"), node("MatMul", "F G")]
    inputs = {"A": floats(16, 17), "B": floats(17, 16)}
    assert_agrees(model(nodes, inputs), inputs)


def test_only_one_operand_of_a_sum_is_padded():
    nodes = [node("Conv", "X W", "C", pads=[1] * 4), node("Add", "C B")]
    inputs, constants = {"X": floats(1, 8, 4, 4)}, {"W": floats(16, 8, 3, 3), "B": floats(16, 1, 1)}
    assert_agrees(model(nodes, inputs, constants), inputs)


def test_an_einsum_of_three_is_two_products():
    proto, _ = single("Einsum", floats(8, 9), floats(9, 10), floats(10, 2), equation="ij,jk,kl->il")
    assert sorted(block.macs for block in tensorize.check(proto).blocks) == [8 * 9 * 2, 9 * 10 * 2]


@pytest.mark.parametrize("operator", ["MatMulInteger", "ConvInteger"])
def test_zero_points_add_no_products_and_keep_bytes(operator):
    shapes = [(64, 64)] * 2 if operator == "MatMulInteger" else [(1, 64, 8, 8), (64, 64, 1, 1)]
    operands = ints(*shapes[0], dtype="uint8"), Fixed(ints(*shapes[1]))
    proto, _ = single(operator, *operands, np.array(3, "uint8"), Fixed(5, "int8"))
    (block,) = tensorize.check(proto, "x86:cascadelake").blocks
    assert (block.macs, block.unit) == (64**3, "dot")


INDEXED = {
    "Gather": lambda at: single("Gather", floats(3, 4), at),
    "GatherElements": lambda at: single("GatherElements", floats(3, 4), at),
    "GatherND": lambda at: single("GatherND", floats(3, 4), at),
    "ScatterElements": lambda at: single("ScatterElements", floats(3, 4), at, floats(1, 2)),
    "ScatterND": lambda at: single("ScatterND", floats(3, 4), at, floats(1)),
}


@pytest.mark.parametrize("operator", INDEXED)
def test_an_index_wraps_once_and_is_otherwise_an_error(operator):
    proto, inputs = INDEXED[operator](np.array([[-3, -1]]))
    compiled = tensorize.compile(proto)
    assert_same(compiled.run(inputs).values(), by_reference(proto, inputs))
    for bad in ([3, 0], [-4, 0], [0, 4], [0, 2**32]):
        with pytest.raises(tensorize.TensorizeError, match=operator):
            compiled.run(inputs | {"x1": np.array([bad])})
    with pytest.raises(tensorize.TensorizeError, match=f"{operator}.*index 9"):
        tensorize.compile(INDEXED[operator](Fixed([[0, 9]]))[0])


def test_an_index_into_a_table_of_one_row_is_checked():
    proto, inputs = single("Gather", Fixed(floats(1, 4)), np.array([0, 1]))
    with pytest.raises(tensorize.TensorizeError, match="Gather"):
        ours(proto, inputs)


SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, 1e30, -1e30, 100, -100, 0.5, -2.5], "float32")


@pytest.mark.parametrize(
    "operator",
    [
        "Abs",
        "Asinh",
        "Atan",
        "Ceil",
        "Elu",
        "Erf",
        "Exp",
        "Floor",
        "HardSigmoid",
        "IsNaN",
        "LeakyRelu",
        "Log",
        "Relu",
        "Round",
        "Selu",
        "Sigmoid",
        "Softplus",
        "Sqrt",
        "Tanh",
    ],
)
def test_functions_of_special_values(operator):
    proto, inputs = single(operator, SPECIAL)
    np.testing.assert_allclose(ours(proto, inputs), by_reference(proto, inputs), 1e-5, 1e-7)


def test_a_nan_is_true():
    assert_agrees(*single("Cast", SPECIAL, to=9))


@pytest.mark.parametrize("operator", ["ReduceMax", "ReduceMin", "ArgMax", "ArgMin"])
def test_extremes_of_special_values(operator):
    x = np.array([[-np.inf, np.inf, 1, np.nan], [-np.inf, np.inf, np.nan, 1]], "float32")
    axis = {"axis": 0} if operator.startswith("Arg") else {"axes": [0]}
    assert_agrees(*single(operator, x, opset=13, **axis), by_reference)
