"""No output takes the place of a file that the model reads."""

import os
import pickle
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.command_line import refusal, run_json
from support.onnx_graphs import floats, model, node

import tensorize

WRITERS = [
    "compile {} -o",
    "check {} --html",
    "tune {} --trials 1 --html",
    "bundle pack {} --target cuda:sm_80 -o",
]
SCRIPT = """
import numpy, own_module
length = len(numpy.load("weights.npy"))

@T.prim_func(s_tir=True)
def main(A: T.Buffer((length,), "float32"), B: T.Buffer((length,), "float32")):
    for i in range(length):
        B[i] = A[i]
"""


def contents():
    return {path: path.read_bytes() for path in Path().glob("*") if path.is_file()}


def save_model(**options):
    bias = node("Constant", "", "B", value=onnx.numpy_helper.from_array(floats(16), "bias"))
    nodes = [node("MatMul", "X weight", "P"), bias, node("Add", "P B")]
    proto = model(nodes, {"X": [2, 32]}, {"weight": floats(32, 16), "unused": floats(9)})
    external = {"save_as_external_data": True, "size_threshold": 0, "convert_attribute": True}
    onnx.save(proto, "m.onnx", **external, **options)


@pytest.mark.parametrize("command", WRITERS)
def test_external_data(command):
    save_model(all_tensors_to_one_file=False)
    os.symlink("weight", "soft")
    os.link("weight", "hard")
    before = contents()
    for output in ("weight", "bias", "unused", "soft", "hard", Path("weight").absolute()):
        assert "also read" in refusal(*command.format("m.onnx").split(), output)
    assert contents() == before


@pytest.mark.parametrize("output", ["weights.npy", "own_module.py"])
def test_what_a_script_reads(output):
    Path("script.py").write_text(SCRIPT)
    Path("own_module.py").write_text("# precious")
    np.save("weights.npy", floats(4))
    before = contents()
    for command in WRITERS:
        assert "also read" in refusal(*command.format("script.py").split(), output)
        del sys.modules["own_module"]
    assert contents() == before


def test_a_compile_that_is_reused(monkeypatch):
    monkeypatch.setenv("TENSORIZE_NO_CACHE", "0")
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    save_model(location="data")
    run_json("compile", "m.onnx", "-o", "m.tzm")
    monkeypatch.delattr("tensorize.compiler.build.build")
    run_json("compile", "m.onnx", "-o", "m.tzm")
    assert "also read" in refusal("compile", "m.onnx", "-o", "data")


def test_the_default_database(monkeypatch):
    monkeypatch.setenv("TENSORIZE_DB", "default.db")
    Path("default.db").touch()
    for command in (WRITERS[0], WRITERS[3]):
        assert "also read" in refusal(*command.format("k,k").split(), "default.db")


def test_save_and_emit(monkeypatch):
    save_model(location="data")
    compiled, before, folder = tensorize.compile("m.onnx", emit="listed"), contents(), Path.cwd()
    monkeypatch.chdir("listed")
    for name in ("data", "m.onnx"):
        with pytest.raises(tensorize.TensorizeError, match="also read"):
            pickle.loads(pickle.dumps(compiled)).save(folder / name)
    monkeypatch.chdir(folder)
    assert contents() == before
    save_model(location=max(os.listdir("listed")))
    before = contents()
    assert "also read" in refusal("compile", "m.onnx", "-o", "m.tzm", "--emit", ".")
    assert contents() == before


def test_a_loaded_model_may_replace_its_own_artifact():
    tensorize.compile("k,k", sizes="k=4").save("m.tzm")
    tensorize.load("m.tzm").save("m.tzm")
    assert tensorize.load("m.tzm").inputs[0].shape == (4,)
