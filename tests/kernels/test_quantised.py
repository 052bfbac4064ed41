"""Quantised weights with group scales, which the contraction's own kernel dequantises."""

import numpy as np
import pytest
from support.every_family import FAMILIES
from support.intel_kernels import LOOPS
from support.onnx_graphs import by_reference, model, node
from support.quantised_models import GROUP, Weights, codes, product, scales
from support.small_models import prepare, small_integers

import tensorize
from tensorize import executors
from tensorize.compiler.build import build
from tensorize.frontend.quantised import Quantised
from tensorize.graph.policy import Policy
from tensorize.kernels.key import contraction_key

# Large enough to stay narrow on every chip, and ragged in every way.
K, N = 275, 251


@pytest.fixture
def never_expanded(monkeypatch):
    monkeypatch.setattr(Quantised, "__array__", lambda *_, **__: pytest.fail("it was expanded"))


@pytest.mark.usefixtures("never_expanded")
@pytest.mark.parametrize("target", [*FAMILIES, "host", "aarch64:neoverse-v1"])
def test_large_weights_stay_narrow_on_every_family(target):
    """A single row takes plain loops on a GPU."""
    cases = [("int4", 21), ("uint4", 1), ("uint8", 21), ("float8_e4m3fn", 1)]
    nodes, inputs, constants, expected, narrow = [], {}, {}, {}, 0
    for at, (dtype, rows) in enumerate(cases):
        weights, inputs[f"A{at}"] = Weights(dtype, K, N), small_integers((rows, K))
        nodes += [weights.node(f"W{at}"), node("MatMul", f"A{at} W{at}", f"Y{at}")]
        constants |= weights.constants(f"W{at}")
        expected[f"Y{at}"] = inputs[f"A{at}"] @ weights.real
        narrow += K * N // (2 if dtype.endswith("int4") else 1) + 5 * weights.scales.size
    proto = model(nodes, inputs, constants, " ".join(expected))
    compiled = tensorize.compile(proto, target, precision="bf16", emulate=target != "host")
    assert compiled._artifact.weights.size < 1.1 * narrow
    for name, result in compiled.run(inputs).items():
        np.testing.assert_array_equal(result, expected[name], name)


@pytest.mark.parametrize(
    ("dtype", "chip", "loop"),
    [
        *(("int4", "pvc", loop) for loop in LOOPS),
        ("uint4", "dg2", None),
        ("int8", "dg2", None),
        ("float8_e4m3fn", "pvc", None),
    ],
)
def test_intel_keeps_small_weights_narrow_in_each_loop(dtype, chip, loop):
    weights = Weights(dtype, 96, 37)
    proto, inputs = product(weights, 21)
    program = prepare(proto, chip, Policy("fp16"))
    (kernel,) = program.kernels
    space = program.target.space(kernel)
    assert space.default["loop"] == "pipeline"
    configs = {contraction_key(kernel): [space.default_of(loop)]} if loop else {}
    artifact, _ = build(program, configs)

    (step,) = artifact.plan.steps
    largest = max(place.nbytes for place in step.arguments if place.region == "weights")
    assert largest <= 128 * 48 // (2 if dtype.endswith("int4") else 1)  # in whole tiles
    compiled = executors.model_of(artifact, emulate=True)
    np.testing.assert_array_equal(compiled.run(inputs)["Y"], inputs["A"] @ weights.real)
    assert list(compiled.executed) == [kernel.mapping.instruction.name]


@pytest.mark.parametrize("dtype", ["int8", "int4", "float8_e5m2"])
def test_weights_that_are_inputs_take_one_launch(dtype):
    compiled = tensorize.compile(
        f"C[m,n] += A[m,k] * W[k,n] * S[k//{GROUP},n]",
        "intel:pvc",
        sizes={"m": 21, "n": 37, "k": 96},
        dtype=f"A=float16,W={dtype},S=float16",
        precision="fp16",
        emulate=True,
    )
    assert len(compiled._artifact.plan.steps) == 1
    a, w, s = (
        small_integers((21, 96), "float16"),
        codes(dtype, 96, 37),
        scales(3, 37, dtype="float16"),
    )
    real = w.astype("float64") * s.repeat(GROUP, 0)
    np.testing.assert_array_equal(compiled.run({"A": a, "W": w, "S": s})["C"], a @ real)


@pytest.mark.usefixtures("never_expanded")
@pytest.mark.parametrize("options", [{}, {"instruction": "none"}, {"shapes": {"rows": "1..9"}}])
def test_weights_stay_narrow_behind_views(options):
    """The slice starts inside a group."""
    weights = Weights("int4", 320, 288)
    nodes = [
        weights.node("W"),
        node("Transpose", "W", "T"),
        node("MatMul", "A T", "Y"),
        node("Slice", "W starts ends", "S"),
        node("MatMul", "A S", "Z"),
    ]
    constants = weights.constants("W") | {"starts": [16, 5], "ends": [304, 280]}
    proto = model(nodes, {"A": ("rows", 288)}, constants, "Y Z")
    compiled = tensorize.compile(proto, **{"shapes": {"rows": 1}} | options)
    assert compiled._artifact.weights.size < 2 * weights.codes.size
    a = small_integers((1, 288))
    results = compiled.run({"A": a})
    np.testing.assert_array_equal(results["Y"], a @ weights.real.T)
    np.testing.assert_array_equal(results["Z"], a @ weights.real[16:304, 5:280])


def test_layers_share_a_kernel_only_if_their_weights_have_one_form():
    """They differ in their values, in the bits that those need, and in the zero point."""
    nodes, constants, a = [], {"s": scales(256)}, small_integers((3, 256))
    for at, (shift, zero) in enumerate([(4, 1), (5, 1), (0, 1), (4, 2)]):
        constants |= {
            f"c{at}": codes("int8", 256, 256) >> shift,
            f"z{at}": np.full(256, zero, "int8"),
        }
        nodes.append(node("DequantizeLinear", f"c{at} s z{at}", f"W{at}"))
        nodes.append(node("MatMul", f"A W{at}", f"Y{at}"))
    proto = model(nodes, {"A": a}, constants, "Y0 Y1 Y2 Y3")
    compiled = tensorize.compile(proto)
    assert len({step.kernel for step in compiled._artifact.plan.steps}) == 3
    for got, expected in zip(
        compiled.run({"A": a}).values(), by_reference(proto, {"A": a}), strict=True
    ):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_other_readers_get_floats(dtype):
    """As tied embeddings have: a product, a gather, an epilogue and an output."""
    weights = Weights("uint4", 256, 256)
    weights.scales = weights.scales.astype(dtype)
    nodes = [
        weights.node("W"),
        node("MatMul", "A W", "Y"),
        node("Gather", "W at", "G"),
        node("MatMul", "B W", "P"),
        node("Sub", "P W", "Z"),
    ]
    inputs = {
        "A": np.eye(3, 256, dtype=dtype),
        "B": 2 * np.eye(256, dtype=dtype),
        "at": np.array([7, 255]),
    }
    results = tensorize.compile(model(nodes, inputs, weights.constants("W"), "Y G Z W")).run(inputs)
    for name, rows in {"Y": slice(3), "G": [7, 255], "Z": slice(None), "W": slice(None)}.items():
        np.testing.assert_array_equal(results[name].astype("float64"), weights.real[rows], name)


def test_a_long_sum_that_is_cut_into_parts_reads_codes():
    """4,099 is a prime, so the last part is padded."""
    weights = Weights("int4", 4099, 32)
    proto, inputs = product(weights, 2)
    compiled = tensorize.compile(proto, "cuda:sm_80", emulate=True)
    assert len(compiled._artifact.plan.steps) == 2
    assert compiled._artifact.weights.size < 2 * weights.codes.size
    np.testing.assert_array_equal(compiled.run(inputs)["Y"], inputs["A"] @ weights.real)


@pytest.mark.parametrize(
    ("target", "k", "operand"),
    [("x86:znver4", 256, "quantised"), ("x86:znver4", 64, "constant"), ("pvc", 64, "quantised")],
)
def test_keys_keep_their_spelling(target, k, operand):
    (kernel,) = prepare(product(Weights("int4", k, 256), 8)[0], target).kernels
    rest = f"batch=1 m=8 n=256 k={k} a=float32[{k},1] b={operand} c=[256,1]"
    assert contraction_key(kernel).partition(" ")[2] == rest
