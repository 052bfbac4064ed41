import numpy as np
import pytest
from support.command_line import run, run_json

from tensorize.frontend.expression import to_numpy
from tensorize.support import host

MATMUL = ("ik,kj->ij", "--size", "i=33,j=48,k=64")


def test_bench_against_peers():
    timed = run_json("bench", *MATMUL, "--against", "onnxruntime,NumPy", "--threads", 1)
    assert (timed["cpu"], timed["threads"]) == (host.processor(), 1)
    assert [x["engine"] for x in timed["results"]] == ["tensorize", "onnxruntime", "numpy"]
    assert all(0 < x["min_ms"] <= x["median_ms"] for x in timed["results"])


@pytest.mark.parametrize("wrong", [1e9, np.nan])
def test_a_difference_fails_verify_and_stops_bench(wrong, monkeypatch):
    def faulty(problem):
        def product(inputs):
            result = inputs["A"] @ inputs["B"]
            result[32, 47] = wrong
            return {"out": result}

        return product

    monkeypatch.setattr(to_numpy, "reference", faulty)
    monkeypatch.setattr(to_numpy, "peer", faulty)
    verified = run_json("verify", *MATMUL, status=1)
    assert not verified["ok"] and verified["max_error"] > 0.9
    assert "out[32, 47]" in run("verify", *MATMUL).stdout
    assert run_json("bench", *MATMUL, "--against", "numpy", status=1)["results"] == []


def test_the_tolerance_can_be_set():
    lowered = (*MATMUL, "--precision", "bf16", "--target", "x86:sapphirerapids")
    assert 1e-4 < run_json("verify", *lowered)["max_error"] < 5e-2
    assert not run_json("verify", *lowered, "--tolerance", 1e-4, status=1)["ok"]
