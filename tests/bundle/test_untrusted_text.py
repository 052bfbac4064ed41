"""Names and results come from other people's models and other machines."""

import sys

import onnx
import pytest
from support.bundle_runs import start
from support.command_line import refusal, run, run_json
from support.onnx_graphs import floats, model, node

NAME = "marker\x1b[2J\u202e\nforged"


def test_names_cannot_steer_the_terminal(tmp_path, on_gpu):
    proto = model([node("MatMul", "X W")], {"X": [32, 32]}, {"W": floats(32, 32)})
    proto.graph.node[0].name = NAME
    onnx.save(proto, path := tmp_path / "model.onnx")
    options = ["--target", "cuda:sm_80", "--precision", "fp16", "--candidates", 1]
    run_json("bundle", "pack", path, *options, "-o", bundle := tmp_path / "bundle.pyz")
    for text in (
        start(sys.executable, bundle, tmp_path, "--emulate", "--only", "other", status=2),
        on_gpu(bundle),
        run("bundle", "import", tmp_path / "results.json", "--db", tmp_path / "t.db").stdout,
    ):
        assert "marker" in text and "\nforged" not in text
        assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize("depth", [100, 900, 100_000])
def test_json_that_is_nested_deeply(tmp_path, depth):
    nest = "[" * depth + "]" * depth
    text = f'{{"format": "tensorize-results", "version": 1, "cases": [{{"key": {nest}}}]}}'
    (path := tmp_path / "results.json").write_text(text)
    assert "levels deep" in refusal("bundle", "import", path, "--db", tmp_path / "t.db")
    assert not (tmp_path / "t.db").exists()
