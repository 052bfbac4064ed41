"""`verify` and `bench` fail where they should, and only there."""

import numpy as np
import onnx
import pytest
from support.command_line import run, run_json
from support.onnx_graphs import floats, model, node
from tvm import relax

import tensorize
from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.ops import stock
from tensorize.frontend.onnx.ops.table import OPERATORS

W = floats(48, 32)
LOWERED = {"target": "x86:sapphirerapids", "precision": "bf16"}


def saved(proto, folder):
    onnx.save(proto, folder / "m.onnx")
    return folder / "m.onnx"


def masked_logits():
    nodes = [
        node("MatMul", "x w", "logits"),
        node("Sub", "one mask", "hidden"),
        node("Mul", "hidden fill", "bias"),
        node("Add", "logits bias"),
    ]
    constants = {"w": W, "one": np.float32(1), "fill": np.float32(-1e9)}
    return model(nodes, {"x": [16, 48], "mask": [16, 32]}, constants)


def test_masked_logits_do_not_let_bfloat16_pass_for_float32():
    assert 1e-4 < tensorize.verify(masked_logits(), **LOWERED).max_error < 5e-2
    assert not tensorize.verify(masked_logits(), tolerance=1e-6, **LOWERED).ok


def test_masked_logits_do_not_hide_a_fault_from_bench(monkeypatch, tmp_path):
    def wrong(node):
        return stock.convert(node) * relax.const(np.float32(1.01))

    command = "bench", saved(masked_logits(), tmp_path), "--against", "onnxruntime"
    assert run_json(*command)["results"]
    monkeypatch.setitem(OPERATORS, ("ai.onnx", "MatMul"), Operator(wrong))
    monkeypatch.setenv("TENSORIZE_NO_CACHE", "1")
    assert run_json(*command, status=1)["disagreements"]


def test_outputs_that_are_all_nan_pass_neither_command(tmp_path):
    nodes = [node("Sub", "x two", "negative"), node("Log", "negative")]
    path = saved(model(nodes, {"x": [4, 8]}, {"two": np.float32(2)}), tmp_path)
    found = run_json("verify", path, status=1)
    assert not found["ok"] and found["untested"] and "nothing was compared" in found["notes"][0]
    assert run("verify", path).stdout.startswith("NOT VERIFIED")
    assert run_json("bench", path, "--against", "onnxruntime", status=1)["results"] == []
    assert tensorize.verify(path, inputs={"x": floats(4, 8) + 2}).ok


def test_positive_inputs_are_tried_where_the_usual_ones_give_nan(tmp_path):
    nodes = [node("Sqrt", "x", "roots"), node("MatMul", "roots w")]
    path = saved(model(nodes, {"x": [4, 48]}, {"w": W}), tmp_path)
    assert run_json("verify", path)["notes"] == []
    assert run_json("bench", path, "--against", "onnxruntime")["results"]


def test_a_size_that_may_be_zero_does_not_stop_the_others_from_passing():
    proto = model([node("Relu", "x")], {"x": ["n", 4]})
    assert tensorize.verify(proto, shapes={"n": "0..8"}).ok
    assert tensorize.verify(proto, shapes={"n": 0}).untested


def test_a_result_that_is_mostly_cancellation_is_judged_by_its_terms():
    q, _ = np.linalg.qr(floats(64, 64))
    inputs = {"A": q, "B": q.T.copy()}
    assert tensorize.verify("mk,kn->mn", sizes="m=64,n=64,k=64", inputs=inputs).ok


@pytest.mark.parametrize("options", [{}, LOWERED])
@pytest.mark.parametrize("last", ["Softmax", "Sigmoid", "Gelu"])
def test_small_probabilities_of_a_right_model_pass(last, options):
    nodes = [
        node("Gather", "table ids", "x"),
        node("Gemm", "x w b", "logits"),
        node(last, "logits"),
    ]
    constants = {"table": floats(20, 48), "w": 2 * W, "b": np.full(32, -8, "float32")}
    assert tensorize.verify(model(nodes, {"ids": np.arange(64)}, constants), **options).ok
