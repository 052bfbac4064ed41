import importlib.util

import numpy as np
import onnx
import pytest
from support.command_line import run, run_json
from support.onnx_graphs import model, node

from tensorize.frontend.load import load_workload
from tensorize.measure.benchmark import tolerance_between_engines
from tensorize.measure.peers import onnxruntime_session
from tensorize.support import host

MATMUL = ("mk,kn->mn", "--size", "m=32,n=64,k=64", "--threads", 1)
BYTES = {"scale": np.float32(0.02), "zero": np.uint8(128), "w": np.eye(8, dtype="float32")}


def quantising(tensor, other):
    nodes = [
        node("QuantizeLinear", f"{tensor} scale zero", "codes"),
        node("DequantizeLinear", "codes scale zero", "rounded"),
        node("MatMul", f"rounded {other}", "Y"),
    ]
    return model(nodes, {"x": [8, 8]}, BYTES)


def test_a_peer_that_stays_in_float32_is_labelled():
    peers = ["onnxruntime", *["openvino"] * bool(importlib.util.find_spec("openvino"))]
    flags = (*MATMUL, "--precision", "bf16", "--against", ",".join(peers))
    found = {x["engine"]: x["precision"] for x in run_json("bench", *flags)["results"]}
    assert (found["tensorize"], found["onnxruntime"]) == ("bf16", "keep")
    if "avx512bf16" in host.features():
        assert found.get("openvino", "bf16") == "bf16"
    assert "onnxruntime (fp32)" in run("bench", *flags).stdout


@pytest.mark.parametrize(
    ("features", "as_written", "is_slowed"),
    [({"avx2"}, False, True), ({"avxvnni"}, False, False), ({"avx512vnni"}, True, True)],
)
def test_onnxruntime_is_slowed_only_where_it_would_saturate_or_is_the_reference(
    features, as_written, is_slowed, monkeypatch
):
    monkeypatch.setattr(host, "features", lambda: features)
    options = onnxruntime_session(quantising("x", "w"), as_written=as_written).get_session_options()
    if is_slowed:
        assert options.get_session_config_entry("session.x64quantprecision") == "1"
    else:
        with pytest.raises(RuntimeError):
            options.get_session_config_entry("session.x64quantprecision")


def test_engines_may_drift_apart_only_where_activations_are_quantised(tmp_path):
    onnx.save(quantising("x", "w"), tmp_path / "m.onnx")
    assert tolerance_between_engines(load_workload(tmp_path / "m.onnx"), "keep") == 0.25
    assert tolerance_between_engines(load_workload(quantising("w", "x")), "keep") == 1e-4
