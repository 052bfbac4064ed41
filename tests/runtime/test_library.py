"""A model's code comes from memory, and goes with the model."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support.small_models import small_integers

import tensorize

X = small_integers((96, 128))
PRODUCT = {"A": X, "B": X}


def loaded_libraries():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "tensorize-" in line}


def held():
    return loaded_libraries() | {
        (x, y) for x in ("task", "fd") for y in os.listdir(f"/proc/self/{x}")
    }


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.tzm"
    tensorize.compile("mk,nk->mn", sizes="m=96,n=96,k=128").save(path)
    return path


def product_of(model):
    (result,) = model.run(PRODUCT).values()
    return result


@pytest.mark.parametrize(("emulate", "count"), [(False, 300), (True, 2)])
def test_a_dropped_model_leaves_no_library_and_no_thread(saved, emulate, count):
    before, libraries = held(), loaded_libraries()
    for _ in range(count):
        model = tensorize.load(saved, threads=3, emulate=emulate)
        np.testing.assert_array_equal(product_of(model), X @ X.T)
        assert len(loaded_libraries() - libraries) == 1
        del model
    assert loaded_libraries() <= libraries
    assert len(held() - before) <= 3  # Linux lists a thread for a moment after it was joined


def test_models_side_by_side_keep_their_own_code():
    models = [tensorize.compile(f"y[i] = x[i] * {n}", sizes="i=4") for n in (2, 3, 4)]
    for _ in range(2):
        for n, model in enumerate(models, 2):
            assert model.run({"x": np.ones(4, "float32")})["y"].tolist() == [n] * 4


def test_an_artifact_of_an_earlier_release_does_not_pile_up():
    before = loaded_libraries()
    for _ in range(5):
        model = tensorize.load(Path(__file__).with_name("stored") / "v1-avx2.tzm", threads=2)
        model.run({x.name: np.ones(x.shape, x.dtype) for x in model.inputs})
        del model
    assert len(loaded_libraries() - before) <= 1


def test_running_needs_no_temporary_folder(saved, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/proc/none")
    np.testing.assert_array_equal(product_of(tensorize.load(saved)), X @ X.T)


def test_a_forked_child_drops_a_model_whose_threads_it_lacks(saved):
    code = """if True:
        import os, sys, numpy, tensorize
        model = tensorize.load(sys.argv[1], threads=4)
        model.run({x.name: numpy.ones(x.shape, x.dtype) for x in model.inputs})
        child = os.fork()
        del model
        sys.exit(child and os.wait()[1])
    """
    subprocess.run([sys.executable, "-c", code, saved], check=True, timeout=120)
