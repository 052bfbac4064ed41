"""Files that released versions wrote. The results are a mock GPU's, so their times are made up."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import mock_cuda
from support.command_line import run_json

import tensorize
from tensorize.bundle.format import Bundle
from tensorize.runtime.artifact import Artifact
from tensorize.search.records.database import Database

STORED = Path(__file__).parent / "stored"
BUNDLE = STORED / "v1-sm_80.pyz"
PRODUCT = ("mk,kn->mn", "--size", "m=48,n=40,k=32", "--dtype", "float16", "--target", "cuda:sm_80")


def test_version_1_results_are_imported_and_reach_compile(tmp_path):
    db = tmp_path / "t.db"
    said = run_json("bundle", "import", STORED / "v1-sm_80-mock.json", "--db", db)
    assert (said["ok"], said["records"]) == (True, 2)
    best = min(Database(db).records("cuda:sm_80"), key=lambda record: record.seconds)
    run_json("compile", *PRODUCT, "--db", db, "-o", tmp_path / "m.tzm")
    (kernel,) = Artifact.load(tmp_path / "m.tzm").plan.facts["kernels"].values()
    assert kernel["grid"][0] == round(best.seconds * 1e3) < best.default_seconds * 1e3


def test_a_version_1_bundle_runs_and_what_it_writes_is_imported(tmp_path, monkeypatch):
    bundle = Bundle(BUNDLE)
    mock_cuda.MockGpu(tmp_path, monkeypatch).teach(
        bundle.manifest["code"][0]["facts"], bundle.files(0)
    )
    settings = os.environ | {"LD_LIBRARY_PATH": str(mock_cuda.FOLDER)}
    subprocess.run([sys.executable, BUNDLE], cwd=tmp_path, env=settings, check=True)
    importing = ("bundle", "import", tmp_path / "results.json", "--db", tmp_path / "t.db")
    assert run_json(*importing)["records"] == 2


@pytest.mark.parametrize("name", ["v1-sm_80.pyz", "v1-gfx942.pyz"])
def test_a_version_1_bundle_finds_the_emulator_that_it_calls(name, tmp_path):
    """It asks for its own release, which is faked here so that the test outlives that."""
    metadata = tmp_path / "tensorize-0.1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: tensorize\nVersion: 0.1.0\n")
    settings = os.environ | {"PYTHONPATH": f"{tmp_path}:{Path(tensorize.__file__).parents[1]}"}
    command = [sys.executable, STORED / name, "--emulate"]
    said = subprocess.check_output(command, cwd=tmp_path, env=settings, text=True)
    assert "3 passed, 0 failed" in said
