"""Bundles on a mock HIP, whose clock counts blocks, and on PoCL. No time here is a GPU's."""

import os
import sys

import pytest
from support import mock_cuda, pocl
from support.bundle_runs import start
from support.command_line import run_json
from support.mock_hip import MockAmdGpu

from tensorize.bundle import attention, models, pack, suite
from tensorize.bundle.format import Bundle
from tensorize.bundle.results import read_results
from tensorize.frontend.load import load_workload
from tensorize.runtime.artifact import Artifact
from tensorize.search.records.database import Database
from tensorize.targets.parse import parse_target

PRODUCT = ("bmk,bkn->bmn", "--size", "b=2,m=70,n=40,k=48")
ROCM = (*PRODUCT, "--dtype", "float16", "--target", "rocm:gfx942")
MAX_1550, ARC_A770 = 0x0BD5, 0x56A0


@pytest.fixture
def on_amd(bare_python, tmp_path, monkeypatch):
    gpu = MockAmdGpu(tmp_path, monkeypatch)

    def run(path, *arguments, status=0, **settings):
        bundle = Bundle(path)
        for number, code in enumerate(bundle.manifest["code"]):
            gpu.teach(code["facts"], bundle.files(number))
        gpu.set(**settings)
        found = os.environ | {"LD_LIBRARY_PATH": str(mock_cuda.FOLDER)}
        return start(bare_python, path, tmp_path, *arguments, status=status, environment=found)

    return run


def test_measurements_on_amd_reach_compile(on_amd, tmp_path):
    path, db = tmp_path / "b.pyz", tmp_path / "t.db"
    run_json("bundle", "pack", *ROCM, "--candidates", 4, "-o", path)
    assert "--target rocm:gfx90a" in on_amd(path, chips="gfx90a", status=2)
    assert "no GPU to use" in on_amd(path, chips="", status=3)
    said = on_amd(path, chips="gfx90a gfx942")
    assert "rocm:gfx942 on Mock GPU (on hardware): 5 passed" in said and "cuBLAS" not in said
    assert run_json("bundle", "import", tmp_path / "results.json", "--db", db)["records"] == 4
    blocks = [x["grid"][0] for x in Bundle(path).manifest["code"][0]["facts"]["kernels"].values()]
    times = [record.seconds * 1e3 for record in Database(db).records("rocm:gfx942")]
    assert times == pytest.approx(blocks[1:]) and min(blocks) < blocks[0]
    run_json("compile", *ROCM, "--db", db, "-o", tmp_path / "m.tzm")
    (kernel,) = Artifact.load(tmp_path / "m.tzm").plan.facts["kernels"].values()
    assert kernel["grid"][0] == min(blocks)
    assert "5 passed" in start(sys.executable, path, tmp_path, "--emulate", "-o", "emulated.json")


def test_a_program_is_compared_with_its_untensorized_build(on_amd, tmp_path):
    target, path = parse_target("rocm:gfx942"), tmp_path / "b.pyz"
    workload = load_workload("out[i,j] += x[n,i] * x[n,j]", sizes={"n": 64, "i": 40, "j": 40})
    with pack._writing(path, target) as writer:
        models.add_comparison(writer, workload, target, {})
    bundle = Bundle(path)
    assert [b"amdgcn.mfma" in bundle.files(x)["kernels0.ll"] for x in (0, 1)] == [True, False]
    ours, plain = (
        sum(x["grid"][0] for x in code["facts"]["kernels"].values())
        for code in bundle.manifest["code"]
    )
    row = next(line for line in on_amd(path).splitlines() if "(mfma." in line)
    assert row.split()[:3] == [f"{ours * 1e3:.1f}", f"{plain * 1e3:.1f}", f"{plain / ours:.2f}"]
    said = run_json("bundle", "import", tmp_path / "results.json")
    assert (said["ok"], said["records"]) == (True, 0)


def test_on_pocl_all_is_checked_and_only_an_intel_gpu_is_timed(bare_python, tmp_path):
    path, db = tmp_path / "b.pyz", tmp_path / "t.db"
    run_json("bundle", "pack", *PRODUCT, "--target", "intel:pvc", "--candidates", 1, "-o", path)

    def run(name, status=0, **settings):
        environment = pocl.environment(**settings)
        return start(
            bare_python, path, tmp_path, "-o", name, status=status, environment=environment
        )

    assert "OpenCL sees no pvc" in run("none.json", status=3)
    assert "--target intel:dg2" in run("other.json", posing_as=ARC_A770, status=2)
    assert "(emulated, so nothing was timed): 2 passed" in run("cpu.json", device="cpu")
    assert "seconds" not in (tmp_path / "cpu.json").read_text()
    assert run_json("bundle", "import", tmp_path / "cpu.json", "--db", db)["records"] == 0
    assert "(on hardware): 2 passed" in run("gpu.json", posing_as=MAX_1550)
    assert read_results(tmp_path / "gpu.json")["device_target"] == "intel:pvc"
    assert run_json("bundle", "import", tmp_path / "gpu.json", "--db", db)["records"] == 1


@pytest.mark.slow
def test_every_kind_of_check_is_packed_for_intel(tmp_path, monkeypatch):
    checks = suite.instruction_checks
    monkeypatch.setattr(suite, "instruction_checks", lambda target: list(checks(target))[:3])
    monkeypatch.setattr(suite, "MODELS", ("minilm",))
    monkeypatch.setattr(suite, "PROGRAMS", "programs/beamformer")
    monkeypatch.setattr(attention, "FORMS", {"masked": attention.FORMS["fully_masked_rows"]})
    path = tmp_path / "all.pyz"
    run_json("bundle", "pack", "--all", "--target", "intel:pvc", "--candidates", 2, "-o", path)
    kinds = {case["name"].split("/")[0] for case in Bundle(path).manifest["cases"]}
    assert kinds == {"instruction", "kernel", "model", "programs", "attention", "gemm", "gemm20"}
    only = ("--only", "instruction/*", "--only", "programs/*", "--only", "gemm20/m17*")
    only += ("--only", "attention/*")
    assert "8 passed, 0 failed" in start(sys.executable, path, tmp_path, "--emulate", *only)
