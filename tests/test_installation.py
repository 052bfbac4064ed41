"""The main job, from a copy that is installed outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
MODEL = ["minilm", "--shape", "sequence_length=16", "--json"]


def wheel(folder):
    subprocess.run(["git", "clone", "-q", CHECKOUT, folder / "source"], check=True)
    subprocess.run([sys.executable, "-m", "build", "-o", folder, folder / "source"], check=True)
    return next(folder.glob("*.whl"))


def git_url(_):
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_main_job_runs(source, tmp_path):
    site = tmp_path / "site"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site]
    subprocess.run([*install, source(tmp_path)], check=True)

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    def tensorize(*arguments):
        return json.loads(python(site / "bin" / "tensorize", *arguments))

    assert str(site) in python("-c", "import tensorize.workloads as w; print(w.__file__)")
    assert tensorize("check", *MODEL)["targets"][0]["macs"] > 0
    assert tensorize("tune", *MODEL, "--trials", "2", "--db", "t.db")["trials"] == 2
    tensorize("compile", *MODEL, "--db", "t.db", "-o", "m.tzm")
    assert tensorize("run", "m.tzm", "--json")["evidence"] == "hardware"
    assert tensorize("verify", *MODEL, "--db", "t.db")["ok"]
    assert tensorize("bench", "m.tzm", "--json")["results"][0]["median_ms"] > 0
    small = ["mk,kn->mn", "--size", "m=32,k=32,n=32", "--dtype", "bfloat16", "--json"]
    for emulated in ("x86:sapphirerapids", "cuda:sm_80"):
        assert tensorize("verify", *small, "--target", emulated)["ok"]
