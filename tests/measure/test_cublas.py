"""`bench --against cublas`, on the stand-in driver, whose clock counts blocks."""

import pytest
from support import mock_cuda
from support.command_line import refusal, run_json

import tensorize
from tensorize.runtime.cuda import cublas
from tensorize.runtime.launches import launches_of
from tensorize.runtime.model import artifact_of

SIZES = {"m": 16, "n": 24, "k": 20000}
PRODUCT = (
    "mk,nk->mn",
    "--size",
    ",".join(f"{x}={n}" for x, n in SIZES.items()),
    "--dtype",
    "float16",
)
AGAINST = "--against", "cublas"


def test_all_our_launches_are_timed_beside_one_of_cublas(tmp_path, monkeypatch):
    artifact = artifact_of(tensorize.compile(PRODUCT[0], "a100", sizes=SIZES, dtype="float16"))
    mock_cuda.MockGpu(tmp_path, monkeypatch).teach(artifact.plan.facts, artifact.files)
    monkeypatch.setattr(cublas, "LIBRARIES", [str(mock_cuda.cublas())])
    ours, theirs = run_json("bench", *PRODUCT, "--target", "a100", *AGAINST)["results"]
    first, second = (x["grid"][0] for x in launches_of(artifact.plan))
    assert (ours["engine"], ours["median_ms"]) == ("tensorize", pytest.approx(first + second))
    assert (theirs["engine"], theirs["median_ms"]) == ("cublas", pytest.approx(3))


def test_what_cublas_cannot_be_compared_with_is_refused():
    assert "NVIDIA's GPUs" in refusal("bench", *PRODUCT, *AGAINST)
    assert "Give it alone" in refusal("bench", *PRODUCT, "--against", "cublas,numpy")
    chain = "ij,jk,kl->il", "--size", "i=8,j=8,k=8,l=8", "--target", "a100"
    assert "this has 2" in refusal("bench", *chain, *AGAINST)
    assert "is no cuda:sm_80" in refusal("bench", *PRODUCT, "--target", "a100", *AGAINST, status=3)
