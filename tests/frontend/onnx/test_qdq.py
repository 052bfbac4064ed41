"""Quantised models as they are published. Scales are powers of two, so answers are exact."""

import zipfile

import numpy as np
import pytest
from support.every_family import FAMILIES, MORE_CHIPS
from support.onnx_graphs import assert_same, by_onnxruntime, floats, ints, model, node, ours

import tensorize
from tensorize.frontend.onnx.qdq import LONGEST_SUM
from tensorize.support.errors import TensorizeError

MICROSOFT = "com.microsoft"
SIGNS = [("uint8", "int8"), ("int8", "int8"), ("uint8", "uint8"), ("int8", "uint8")]
F32 = np.float32


def scales(*shape):
    return (2.0 ** np.random.default_rng(shape).integers(-9, -6, shape)).astype(F32)


def middle(dtype, offset=0):
    return (np.asarray(offset) + 128 * (dtype == "uint8")).astype(dtype)


def requantised(name, parameters):
    return [
        node("QuantizeLinear", f"{name} {parameters}", f"{name}q"),
        node("DequantizeLinear", f"{name}q {parameters}", f"{name}d"),
    ]


def block(data, weight):
    """A padded convolution, a residual sum, a pool and a classifier, with zero points on all."""
    nodes = [
        *requantised("X", "s z"),
        node("DequantizeLinear", "W ws wz", "Wd", axis=0),
        node("Conv", "Xd Wd B", "C", pads=[1, 1, 1, 1]),
        *requantised("C", "t u"),
        node("Add", "Cd Xd", "S"),
        *requantised("S", "t z"),
        node("MaxPool", "Sd", "P", kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]),
        *requantised("P", "t z"),
        node("Flatten", "Pd", "F"),
        *requantised("F", "t z"),
        node("DequantizeLinear", "V ws wz", "Vd", axis=0),
        node("Gemm", "Fd Vd B", transB=1),
    ]
    constants = {
        "s": F32(2**-7),
        "t": F32(2**-4),
        "z": middle(data, -9),
        "u": middle(data, 20),
        "W": ints(16, 16, 3, 3, dtype=weight),
        "V": ints(16, 16 * 9, dtype=weight),
        "ws": scales(16),
        "wz": middle(weight, np.arange(16) - 5),
        "B": np.arange(16, dtype=F32) / 8,
    }
    inputs = {"X": floats(2, 16, 5, 6)}
    return model(nodes, inputs, constants, "Y Sq"), inputs


def assert_exact(proto, inputs, target="host"):
    results = tensorize.compile(proto, target).run(inputs)
    for output, expected in zip(proto.graph.output, by_onnxruntime(proto, inputs), strict=True):
        np.testing.assert_array_equal(results[output.name], expected, strict=True)


def instructions(proto, target):
    return [x.instruction or "" for x in tensorize.check(proto, target).blocks]


@pytest.mark.parametrize(("data", "weight"), SIGNS)
def test_a_block_is_exact_and_takes_four_bytes_at_a_time(data, weight):
    proto, inputs = block(data, weight)
    assert instructions(proto, "x86:znver4") == ["avx512.vnni.m1n16k4.u8s8.s32"] * 2
    assert_exact(proto, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("target", [*FAMILIES, *MORE_CHIPS, "x86:haswell", "aarch64:neoverse-n1"])
def test_a_block_is_exact_on_every_family(target):
    proto, inputs = block("uint8", "int8")
    assert all("8" in name.split(".")[-2] for name in instructions(proto, target))
    assert_exact(proto, inputs, target)


def product(a, b, a_scale, b_scale, a_axis=0, b_axis=0):
    nodes = [
        node("DequantizeLinear", "A s", "Ad", axis=a_axis),
        node("DequantizeLinear", "B t", "Bt", axis=b_axis),
        node("Transpose", "Bt", "Bd"),
        node("MatMul", "Ad Bd"),
    ]
    return model(nodes, {"A": a}, {"B": b, "s": a_scale, "t": b_scale}), {"A": a}


@pytest.mark.parametrize(("a_axis", "b_axis"), [(1, 0), (0, 0), (2, 0), (1, 1)])
def test_scales_along_any_axis(a_axis, b_axis):
    a, b = ints(8, 8, 8, dtype="uint8"), ints(8, 8)
    proto, inputs = product(a, b, scales(8), scales(8)[::-1], a_axis, b_axis)
    is_integer = instructions(proto, "x86:znver4")[0].endswith("s32")
    assert is_integer == (a_axis != 2 and b_axis != 1)
    assert_same(ours(proto, inputs), by_onnxruntime(proto, inputs))


@pytest.mark.parametrize("terms", [LONGEST_SUM, 2 * LONGEST_SUM])
def test_the_largest_codes_neither_saturate_nor_overflow(terms):
    a = np.full((2, terms), 255, "uint8")
    proto, inputs = product(a, a, F32(1), F32(1))
    np.testing.assert_allclose(ours(proto, inputs)[0], 255.0**2 * terms, rtol=1e-3)


def test_activations_stay_bytes_and_like_layers_share_a_kernel():
    nodes, constants, last = requantised("X", "s0 z"), {"z": np.uint8(3), "s0": F32(0.01)}, "Xd"
    for at in range(1, 4):
        constants |= {f"W{at}": ints(32, 32) + at, f"s{at}": F32(0.1 * at)}
        nodes.append(node("DequantizeLinear", f"W{at} s0", f"W{at}d"))
        nodes += [node("MatMul", f"{last} W{at}d", f"H{at}"), *requantised(f"H{at}", f"s{at} z")]
        last = f"H{at}d"
    proto = model(nodes, {"X": (64, 32)}, constants, last)
    steps = tensorize.compile(proto)._artifact.plan.steps
    first, second = [x for x in steps if x.kernel.startswith("contraction")][:2]
    assert first.kernel == second.kernel
    assert 64 * 32 * 4 not in [x.nbytes for x in first.arguments if x.region == "arena"]


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_the_operators_of_onnx_runtimes_quantiser(dtype):
    def own(operator, inputs, output, **attributes):
        return node(operator, inputs, output, domain=MICROSOFT, **attributes)

    nodes = [
        own("QLinearAdd", "X s z R t u t z", "add"),
        own("QLinearMul", "X s z R t u s u", "mul"),
        own("QLinearSigmoid", "X t z s u", "sigmoid"),
        own("QLinearLeakyRelu", "X s z s u", "leaky", alpha=0.25),
        own("QLinearGlobalAveragePool", "X s z s u", "mean", channels_last=0),
        own("QLinearAveragePool", "X s z t u", "pool", kernel_shape=[2, 2]),
        own("QLinearConcat", "t z X s z R t u", "concat", axis=1),
        own("QLinearSoftmax", "X t z p low", "softmax", axis=-1, opset=13),
        own("QGemm", "A s z W ws wz B t u", "gemm", transB=1, alpha=0.5),
        own("QGemm", "A s z W ws wz B", "real", transB=1),
    ]
    inputs = {"X": ints(2, 3, 4, 8, dtype=dtype), "A": ints(5, 24, dtype=dtype)}
    inputs["R"] = inputs["X"][::-1].copy()
    constants = {"s": F32(0.013), "t": F32(0.021), "z": middle(dtype, -9), "u": middle(dtype, 5)}
    constants |= {"p": F32(1 / 256), "low": middle(dtype, -128), "B": np.arange(7, dtype="i4") * 99}
    constants |= {"W": ints(7, 24), "ws": scales(7), "wz": np.zeros(7, "int8")}
    proto = model(nodes, inputs, constants, " ".join(x.output[0] for x in nodes))
    pairs = zip(nodes, ours(proto, inputs), by_onnxruntime(proto, inputs), strict=True)
    for made_by, got, expected in pairs:
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        # The reference rounds in other places, so a value near an edge may be one step away.
        steps = np.abs(got.astype("float64") - expected)
        assert steps.max() <= 1 and (steps > 1e-4).mean() < 0.1, made_by.name


def n_bits(rows, k, n, bits=4, zeros=None, **attributes):
    blocks = -(-k // 32)
    constants = {"B": ints(n, blocks, 4 * bits, dtype="uint8"), "s": floats(n * blocks)}
    constants["bias"] = floats(n)
    if zeros == "packed":
        constants["z"] = ints(n * -(-blocks * bits // 8), dtype="uint8")
    elif zeros == "float":
        constants["z"] = 8 + floats(n * blocks)
    attributes = {"K": k, "N": n, "bits": bits, "block_size": 32} | attributes
    names = f"A B s {'z' if zeros else '-'} - bias"
    inputs = {"A": floats(1, rows, k)}
    nodes = [node("MatMulNBits", names, domain=MICROSOFT, **attributes)]
    return model(nodes, inputs, constants), inputs


@pytest.mark.parametrize(
    "case",
    [
        (1, 256, 256),
        (9, 275, 250, 4, "packed"),
        (70, 288, 264, 8, "packed"),
        (3, 70, 9, 4, "float"),
    ],
)
def test_weights_of_a_few_bits(case):
    proto, inputs = n_bits(*case)
    assert_same(ours(proto, inputs), by_onnxruntime(proto, inputs))


def test_four_bit_weights_stay_four_bits(tmp_path):
    tensorize.compile(n_bits(1, 1024, 1024)[0], "x86:znver4").save(tmp_path / "model.tzm")
    with zipfile.ZipFile(tmp_path / "model.tzm") as artifact:
        assert artifact.getinfo("weights.bin").file_size < 0.7 * 1024 * 1024


@pytest.mark.parametrize(
    ("attributes", "message"),
    [({"N": 17}, "17 rows"), ({"block_size": 0}, "positive"), ({"novel": 1}, "attribute novel")],
)
def test_a_faulty_node_is_refused_by_name(attributes, message):
    with pytest.raises(TensorizeError, match=f"MatMulNBits.*{message}"):
        tensorize.compile(n_bits(1, 64, 16, **attributes)[0])


def test_quantising_takes_whole_vectors(tmp_path):
    constants = {"s": F32(0.01), "z": np.uint8(3)}
    proto = model([node("QuantizeLinear", "X s z")], {"X": (8, 64)}, constants)
    tensorize.compile(proto, "x86:znver4", emit=tmp_path)
    code = (tmp_path / "loops_0.s").read_text()
    assert "vrndscaleps" in code and "vgather" not in code and "vroundss" not in code


def test_a_length_that_varies():
    nodes = [*requantised("X", "s z"), node("DequantizeLinear", "W ws", "Wd")]
    constants = {"s": F32(2**-7), "z": np.int8(3), "W": ints(40, 32), "ws": scales(32)}
    proto = model([*nodes, node("MatMul", "Xd Wd")], {"X": ("rows", 40)}, constants)
    compiled = tensorize.compile(proto, shapes={"rows": "1..64"})
    for inputs in ({"X": floats(rows, 40)} for rows in (1, 37)):
        np.testing.assert_array_equal(compiled.run(inputs)["Y"], by_onnxruntime(proto, inputs)[0])


@pytest.mark.parametrize("shift", [-2, 0, 2])
def test_dynamic_quantisation_finds_the_range_row_by_row(shift):
    proto = model([node("DynamicQuantizeLinear", "X", "Y s z")], {"X": ("rows", 131)}, {}, "Y s z")
    inputs = {"X": floats(37, 131) + shift}
    for rows in (37, "1..64"):
        results = tensorize.compile(proto, shapes={"rows": rows}).run(inputs)
        assert_same(list(results.values()), by_onnxruntime(proto, inputs))
