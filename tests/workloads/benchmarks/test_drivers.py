import json
import subprocess
import sys

import pytest


def drive(name, *arguments):
    command = [sys.executable, "-m", f"tensorize.workloads.benchmarks.{name}", *arguments]
    record = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert record["cpu"] and record["date"] and record["command"].endswith(" ".join(arguments))
    return record


def test_gemm_is_measured_against_the_faster_peer():
    runs = drive("gemm", "gemm20/m17_n19_k333", "--threads", "1", "--seconds", "0.01")["runs"]
    assert [run["b"] for run in runs] == ["constant", "input"]
    for run in runs:
        times = run["shapes"][0]["median_ms"]
        assert run["worst"] == min(times["onnxruntime"], times["numpy"]) / times["tensorize"]


def test_a_deployed_model_is_compared_at_three_sizes():
    (model,) = drive("deployed", "bilstm", "--fixed", "--threads=1", "--seconds=0.01")["models"]
    assert [len(run["median_ms"]) for run in model["runs"]] == [2, 3, 2]
    assert all(0 < run["error"] < 1e-4 for run in model["runs"])


@pytest.mark.slow
def test_quantised():
    (run,) = drive("quantised", "4-bit:1", "--threads", "1", "--seconds", "0.01")["models"]
    assert run["difference"]["onnxruntime"] < 1e-4 and set(run["speed"]) == {"onnxruntime"}


def test_convolutions_are_compared_with_the_sum_as_written():
    (layer,) = drive("convolutions", "--first=1", "--threads=1", "--seconds=0.01")["layers"]
    assert layer["macs"] == 56 * 56 * 64 * 64 * 9
    assert layer["median_ms"].keys() == layer["error"].keys() == {"default", "as_written"}
    assert all(0 < error < 1e-5 for error in layer["error"].values())


@pytest.mark.slow
def test_models():
    (model,) = drive("models", "minilm@sequence_length=8", "--threads", "1")["models"]
    (run,) = model["runs"]
    assert run["max_error"] < 1e-4 and run["reference"] == "onnxruntime"
    assert run["compile"]["peak_mb"] > run["artifact_mb"] > 80
    assert set(run["bench"][0]["median_ms"]) == {"tensorize", "onnxruntime"}
