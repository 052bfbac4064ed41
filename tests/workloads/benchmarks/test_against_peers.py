import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.onnx_graphs import model, node

from tensorize.workloads.benchmarks import manual, pages, peer_tables

ROOT = Path(__file__).parents[3]
PAGE = "before\n{}old\n{}after\n".format(*pages.markers(peer_tables.NAME))


def test_the_manual_has_the_tables_of_its_logs():
    for name in manual.SECTIONS:
        pages.check_markers(page := ROOT / "docs" / "performance.md", name)
    assert manual.rewritten(page.read_text(), ROOT) == page.read_text()


def test_speeds_are_against_the_faster_peer_and_losses_are_shown():
    def case(name, difference=0.0, **times):
        peers = {
            "onnxruntime": {"version": "1", "precision": "keep", "difference": 0.0},
            "openvino": {"version": "2", "precision": "bf16", "difference": difference},
        }
        facts = {"type": "bf16", "tolerance": 0.05, "tuning_seconds": 9, "peers": peers}
        return {"model": name, "median_ms": times, "share_of_peak": 0.5, **facts}

    cases = [
        case("a", untuned=10, tuned=5, onnxruntime=40, openvino=20),
        case("b", 0.3, untuned=10, onnxruntime=8, openvino=30),
        {"model": "c", "type": "bf16", "failure": "It crashed"},
    ]
    gemm = {"shape": [1, 2, 3], "type": "fp32", "gop_per_s": 89, "peak": {"gop_per_s": 100}}
    log = {"command": "", "cpu": "", "date": "", "threads": 1, "models": cases, "gemms": [gemm]}
    lines = peer_tables.with_tables(PAGE, log).splitlines()
    assert (lines[0], lines[-1]) == ("before", "after") and "old" not in lines
    assert "| bf16 | untuned | 2 of 3 | 1.26 | 0.80, `b` |" in lines
    assert "| bf16 | tuned | 2 of 3 | 1.79 | 0.80, `b` |" in lines
    assert "| `b` | bf16 | 8.00 (fp32) | 30.0 | 10.0 | 0.80 | 50% | 1.00 | 9 |" in lines
    assert "| 1 x 2 x 3 | fp32 | 89 | 100 | 89% |" in lines
    assert list(peer_tables.misses(log)) == [
        "The mean in bf16 is 1.26, under 1.5",
        "b in bf16 is 0.80, under 1.25",
        "1 x 2 x 3 in fp32 is 89%, under 90%",
    ]
    assert "- `c` in bf16: **failed**: It crashed." in lines
    assert any("differ from OpenVINO's by 0.3" in line for line in lines)


@pytest.mark.slow
def test_one_command_writes_log_and_page_survives_a_bad_model_and_resumes(tmp_path):
    def drive(*flags):
        command = [sys.executable, "-m", "tensorize.workloads.benchmarks.against_peers"]
        command += "bad.onnx good.onnx --against onnxruntime --type fp32 --seconds 0.01".split()  # noqa: SIM905
        command += ["--gemm", "64x64x64", "--docs", "page.md", "-o", "log.json", *flags]
        status = subprocess.run(command, cwd=tmp_path).returncode
        return status, json.loads((tmp_path / "log.json").read_text())

    good = model([node("MatMul", "x w", "Y")], {"x": [9, 64]}, {"w": np.eye(64, dtype="float32")})
    onnx.save(good, tmp_path / "good.onnx")
    (tmp_path / "bad.onnx").write_text("no model")
    (tmp_path / "page.md").write_text(PAGE)
    _, log = drive("--threads", "1", "--tune", "3")
    bad, first = log["models"]
    assert "bad.onnx" in bad["failure"] and log["gemms"][0]["peak"]["type"] == "fp32"
    assert first["peers"]["onnxruntime"]["difference"] == 0 and first["tuning_seconds"] > 0
    assert (tmp_path / "page.md").read_text() == peer_tables.with_tables(PAGE, log)
    assert drive("--threads", "2", "--resume") == (2, log)
    onnx.save(good, tmp_path / "bad.onnx")
    _, log = drive("--threads", "1", "--tune", "0", "--resume")
    assert log["models"][0] == first and "median_ms" in log["models"][1]
