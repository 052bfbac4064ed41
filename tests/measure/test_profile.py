import math
from pathlib import Path

import numpy as np
import pytest
from support.command_line import refusal, run, run_json
from support.gpu_plan import cuda_artifact, example
from support.mock_cuda import MockGpu
from support.onnx_graphs import model, node

import tensorize
from tensorize.executors import model_of, start
from tensorize.intrin import registry
from tensorize.measure import peaks, profile
from tensorize.support import host
from tensorize.targets.parse import parse_target

STORED = Path(__file__).parents[1] / "runtime" / "stored"


def two_layers(rows):
    weights = {name: np.full((48, 48), value, "float32") for name, value in (("v", 1), ("w", 2))}
    nodes = [node("MatMul", "x v", "y"), node("MatMul", "y w", "z"), node("Softmax", "z", "Y")]
    return model(nodes, {"x": [rows, 48]}, weights)


def test_an_artifact_gives_every_kernel_with_its_work_and_the_text_groups_them(tmp_path):
    tensorize.compile(two_layers(20)).save(tmp_path / "m.tzm")
    (found,) = run_json("bench", tmp_path / "m.tzm", "--profile")["profiles"]
    first, second, softmax = found["kernels"]
    assert first["kernel"] == second["kernel"] and first["source"] != second["source"]
    assert (first["macs"], first["shape"], first["type"]) == (20 * 48 * 48, [1, 20, 48, 48], "fp32")
    assert (first["bytes"], first["weight_bytes"]) == (4 * 48 * (20 + 48 + 20), 4 * 48 * 48)
    assert (softmax["macs"], softmax["bytes"], softmax["bound"]) == (0, 8 * 20 * 48, "bandwidth")
    assert sum(x["share"] for x in found["kernels"]) == pytest.approx(1)
    assert [x["type"] for x in found["peaks"]["arithmetic"]] == ["fp32"]
    assert all(x["share_of_peak"] > 0 for x in found["kernels"])
    assert run("bench", tmp_path / "m.tzm", "--profile").stdout.count("20x48x48") == 1
    assert "profiles" not in run_json("bench", tmp_path / "m.tzm")


def test_the_slower_limit_binds():
    known = peaks.Peaks({"fp32": ("", 100.0)}, {10: 50.0, 1000: 20.0, 10_000: 10.0})
    kernel = {"macs": 5000, "bytes": 2200, "weight_bytes": 200, "type": "fp32", "instruction": None}
    rated = profile._rated(kernel, 240.0, 480.0, known)
    assert (rated["bound"], rated["share_of_peak"], rated["share"]) == ("bandwidth", 0.5, 0.5)
    rated = profile._rated(kernel | {"macs": 9000}, 240.0, 480.0, known)
    assert (rated["bound"], rated["share_of_peak"]) == ("arithmetic", 0.75)
    assert profile._rated(kernel | {"type": "fp64"}, 240.0, 480.0, known)["bound"] is None


def test_counts_follow_sizes_that_vary(tmp_path):
    tensorize.compile(two_layers("rows"), shapes={"rows": "1..64"}).save(tmp_path / "m.tzm")
    loaded = tensorize.load(tmp_path / "m.tzm")
    found = tensorize.profile(loaded, {"x": np.ones((7, 48), "float32")})
    assert [x.macs for x in found.kernels] == [7 * 48 * 48, 7 * 48 * 48, 0]
    assert found.kernels[2].bytes == 8 * 7 * 48 and "7x48x48" in str(found)
    with pytest.raises(tensorize.TensorizeError, match="from 1 to 64"):
        tensorize.profile(loaded, {"x": np.ones((65, 48), "float32")})


@pytest.mark.parametrize("name", ["v1-avx2.tzm", "v2-avx2.tzm"])
def test_an_artifact_without_counts_gives_times_and_says_what_it_lacks(name):
    if host.lacking(["avx2", "fma", "f16c"]):
        pytest.skip("needs AVX2")
    (found,) = run_json("bench", STORED / name, "--profile")["profiles"]
    assert all(x["median_ms"] > 0 and x["share_of_peak"] is None for x in found["kernels"])
    assert any(x["instruction"] for x in found["kernels"]) and "again" in found["notes"][0]


def test_a_gpu_gives_its_own_clocks_times_and_no_peaks(tmp_path, monkeypatch):
    artifact = cuda_artifact()
    MockGpu(tmp_path, monkeypatch).teach(artifact.plan.facts, artifact.files)
    found = tensorize.profile(model_of(artifact), example()[0])
    # The mock's clock advances by a millisecond for each block.
    assert [x.median_ms for x in found.kernels] == pytest.approx([1, 2])
    assert found.peaks is None and found.notes and "66.7%" in str(found)


def test_refusals():
    with pytest.raises(tensorize.TensorizeError, match="`compile` or `load`"):
        tensorize.profile("minilm")
    emulated = tensorize.load(STORED / "v1-avx2.tzm", emulate=True)
    with pytest.raises(tensorize.TensorizeError, match="emulated code means nothing"):
        tensorize.profile(emulated)
    assert "emulated" in refusal("bench", STORED / "v1-gfx942.tzm", "--profile", status=3)


def test_the_peak_kernels_issue_the_instructions_that_they_are_credited_with(monkeypatch):
    executors = []

    def emulated(artifact, threads):
        executors.append(start(artifact, threads, emulate=True))
        return executors[-1]

    monkeypatch.setattr(peaks, "host_target", lambda: parse_target("x86:sapphirerapids"))
    monkeypatch.setattr(peaks, "start", emulated)
    monkeypatch.setattr(peaks, "_TASK_INSTRUCTIONS", 1 << 11)
    monkeypatch.setattr(peaks, "_TASKS", 2)
    meter = peaks.PeakMeter(["bf16"], threads=1)
    executors[0].run((), ())
    executed = executors[0].executed
    assert {"amx.m16n16k32.bf16.f32", "avx512.dot.m1n16k2.bf16.f32"} == set(executed)
    for record, operations in zip(meter._records, meter._amounts, strict=True):
        each = 2 * math.prod(registry.instruction(record.name).shape)
        assert executed[record.name] * each == 2 * operations  # it is launched twice
