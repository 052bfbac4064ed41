"""Quantised weights with group scales, which the contraction's own kernel dequantises."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper
from support.intel_kernels import LOOPS

import tensorize
from tensorize import executors
from tensorize.compiler import passes
from tensorize.compiler.build import build
from tensorize.frontend.load import load_workload
from tensorize.graph.policy import Policy
from tensorize.kernels.key import contraction_key
from tensorize.targets.parse import parse_target

M, N, K, GROUP = 21, 37, 96, 32
RANDOM = np.random.default_rng(0)
A = RANDOM.integers(-4, 5, (M, K)).astype("float16")
# Powers of two, so that every product is exact.
SCALES = (2.0 ** RANDOM.integers(-2, 2, (K // GROUP, N))).astype("float16")


def codes(dtype, shape=(K, N)):
    limits = (-8, 8) if "float" in dtype else ml_dtypes.iinfo(dtype)
    low, high = limits if "float" in dtype else (limits.min, limits.max)
    return RANDOM.integers(low, high, shape, endpoint=True).astype(dtype)


def dequantising_model(weights, zero_points):
    tensors = {"W": weights, "S": SCALES.astype("float32"), "Z": zero_points}
    nodes = [
        helper.make_node("DequantizeLinear", list(tensors), ["D"], axis=0, block_size=GROUP),
        helper.make_node("MatMul", ["A", "D"], ["C"]),
    ]
    a, c = (helper.make_tensor_value_info(x, 1, [M, n]) for x, n in (("A", K), ("C", N)))
    constants = [numpy_helper.from_array(x, name) for name, x in tensors.items()]
    graph = helper.make_graph(nodes, "scaled", [a], [c], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


def product(weights, zero_points=0):
    spread = (np.repeat(np.broadcast_to(x, SCALES.shape), GROUP, 0) for x in (SCALES, zero_points))
    scales, zeros = (x.astype("float64") for x in spread)
    return A.astype("float64") @ ((weights.astype("float64") - zeros) * scales)


@pytest.mark.parametrize(
    ("dtype", "chip", "loop"),
    [
        *(("int4", "pvc", loop) for loop in LOOPS),
        ("uint4", "dg2", None),
        ("int8", "dg2", None),
        ("float8_e4m3fn", "pvc", None),
    ],
)
def test_constant_weights_stay_narrow(dtype, chip, loop):
    weights = codes(dtype)
    zero_points = codes(dtype, SCALES.shape) if "int" in dtype else np.zeros(SCALES.shape, dtype)
    target, workload = parse_target(chip), load_workload(dequantising_model(weights, zero_points))
    program = passes.prepare(workload, target, Policy("fp16", (), None))
    (kernel,) = program.kernels
    space = target.space(kernel)
    assert space.default["loop"] == "pipeline"
    configs = {contraction_key(kernel): [space.default_of(loop)]} if loop else {}
    artifact, _ = build(program, configs)

    (step,) = artifact.plan.steps
    largest = max(place.nbytes for place in step.arguments if place.region == "weights")
    assert largest == K * ((N + 1) // 2 if dtype.endswith("int4") else N)
    model = executors.model_of(artifact, emulate=True)
    result = model.run({"A": A.astype("float32")})["C"]
    np.testing.assert_array_equal(result, product(weights, zero_points))
    assert list(model.executed) == [kernel.mapping.instruction.name]


@pytest.mark.parametrize("dtype", ["int8", "int4", "float8_e5m2"])
def test_weights_that_are_inputs_take_one_launch(dtype):
    model = tensorize.compile(
        f"C[m,n] += A[m,k] * W[k,n] * S[k//{GROUP},n]",
        "intel:pvc",
        sizes={"m": M, "n": N, "k": K},
        dtype=f"A=float16,W={dtype},S=float16",
        precision="fp16",
        emulate=True,
    )
    assert len(model._artifact.plan.steps) == 1
    weights = codes(dtype)
    result = model.run({"A": A, "W": weights, "S": SCALES})["C"]
    np.testing.assert_array_equal(result, product(weights))
