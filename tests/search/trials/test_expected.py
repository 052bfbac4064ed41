import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tensorize import executors
from tensorize.compiler import passes
from tensorize.compiler.build import build
from tensorize.frontend.load import load_workload
from tensorize.graph.policy import Policy
from tensorize.search.extract import extract
from tensorize.search.trials import expected as reference
from tensorize.search.trials.timing import poisoned_outputs
from tensorize.targets.parse import parse_target


def chain(*nodes, weight=(8, 3, 3, 3), result=TensorProto.FLOAT):
    values = np.random.default_rng(0).normal(size=weight).astype("f4")
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 3, 9, 11])
    y = helper.make_tensor_value_info("y", result, None)
    graph = helper.make_graph(nodes, "chain", [x], [y], [numpy_helper.from_array(values, "w")])
    return {"workload": helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])}


node = helper.make_node
CONVOLUTION = node("Conv", ["x", "w"], ["c"], pads=[1] * 4)
PRODUCT = {"workload": "bmk,bkn->bmn", "sizes": "b=2,m=13,n=37,k=50"}
CASES = {
    "batched": (PRODUCT, "keep"),
    "rounded operands": (PRODUCT, "bf16"),
    "bfloat16": (PRODUCT | {"dtype": "bfloat16"}, "keep"),
    "integers": (PRODUCT | {"dtype": "A=uint8,B=int8"}, "keep"),
    "one row": ({"workload": "k,kn->n", "sizes": "n=70,k=50"}, "keep"),
    "padding and an epilogue": (chain(CONVOLUTION, node("Tanh", ["c"], ["y"])), "keep"),
    "an epilogue that rounds": (
        chain(CONVOLUTION, node("Cast", ["c"], ["y"], to=3), result=TensorProto.INT8),
        "keep",
    ),
    "phases": (
        chain(node("ConvTranspose", ["x", "w"], ["y"], strides=[2, 2]), weight=(3, 8, 3, 3)),
        "keep",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_default_kernel_passes_and_one_wrong_element_does_not(name, tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "PIECE", 999)
    options, precision = CASES[name]
    target = parse_target("x86:znver4" if precision == "bf16" else "host")
    program = passes.prepare(load_workload(**options), target, Policy.parse(precision))
    (form, *_), *_ = extract([program]).values()
    artifact, _ = build(form.program, {})
    reference.expected_of(form.program).save(tmp_path / "expected")
    expected = reference.Expected.load(tmp_path / "expected", artifact.plan)
    (output,) = poisoned_outputs(artifact.plan)
    assert expected.fault(output)
    executors.start(artifact, 1).run(expected.inputs, [output])
    assert expected.fault(output) is None
    at = np.flatnonzero(np.isfinite(output))[-1]
    output[at] += 2 if output.dtype.kind == "i" else 0.01
    assert f"element {at} " in expected.fault(output)


def test_a_value_on_a_steps_edge_may_round_either_way():
    """Whether a kernel fuses the epilogue's multiplication and addition then decides."""
    constants = {"w": np.ones((2, 32), "int8"), "half": np.float32(0.5)}
    nodes = [
        node("MatMulInteger", ["x", "w"], ["sums"]),
        node("Cast", ["sums"], ["real"], to=TensorProto.FLOAT),
        node("Mul", ["real", "half"], ["steps"]),
        node("Round", ["steps"], ["rounded"]),
        node("Cast", ["rounded"], ["y"], to=TensorProto.INT32),
    ]
    x = helper.make_tensor_value_info("x", TensorProto.UINT8, [64, 2])
    y = helper.make_tensor_value_info("y", TensorProto.INT32, None)
    weights = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "halves", [x], [y], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    program = passes.prepare(load_workload(model), parse_target("x86:avx2"), Policy())
    (form, *_), *_ = extract([program]).values()
    expected = reference.expected_of(form.program)
    sums = expected.inputs[0].view("uint8").reshape(64, 2).sum(1, "int32").repeat(32)
    np.testing.assert_array_equal(expected.low, sums // 2)
    np.testing.assert_array_equal(expected.high, (sums + 1) // 2)


def expected_for(case):
    program = passes.prepare(load_workload(**case), parse_target("host"), Policy())
    (form, *_), *_ = extract([program]).values()
    expected = reference.expected_of(form.program)
    artifact, _ = build(form.program, {})
    (output,) = poisoned_outputs(artifact.plan)
    executors.start(artifact, 1).run(expected.inputs, [output])
    return expected, output


def test_a_filter_with_huge_weights_does_not_hide_a_fault_in_another():
    case = chain(node("Conv", ["x", "w"], ["y"], pads=[1] * 4))
    (stored,) = case["workload"].graph.initializer
    weights = numpy_helper.to_array(stored).copy()
    weights[0] *= 1e9
    stored.CopyFrom(numpy_helper.from_array(weights, "w"))
    expected, output = expected_for(case)
    assert expected.fault(output) is None
    output[np.argmin(np.abs(output))] += 0.05
    assert expected.fault(output)


def test_a_candidate_that_writes_nothing_does_not_pass_for_nan():
    nans = np.full(4, np.nan)
    assert "no finite value" in reference.Expected([], nans, nans).fault(nans)


def test_the_short_sums_of_fp8_on_hopper_pass():
    workload = load_workload("mk,nk->mn", sizes="m=128,n=128,k=128", dtype="float8_e4m3fn")
    program = passes.prepare(workload, parse_target("h100"), Policy(instruction="wgmma"))
    (form, *_), *_ = extract([program]).values()
    expected, (artifact, _) = reference.expected_of(form.program), build(form.program, {})
    (output,) = poisoned_outputs(artifact.plan)
    executors.start(artifact, emulate=True).run(expected.inputs, [output])
    assert expected.fault(output) is None
    assert expected.fault(1.02 * output)
