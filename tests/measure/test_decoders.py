"""`verify`, `bench` and `tune` on a language model's folder."""

import onnx
import pytest
from support import decoder_folders as folders
from support.command_line import refusal, run_json

import tensorize
from tensorize.frontend.onnx.ops import grouped_attention
from tensorize.measure import decoders


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return folders.write(tmp_path_factory.mktemp("decoder"), bits=4, level=4, context=150)


def test_a_file_that_rounds_is_also_verified_without_that(folder):
    result = run_json("verify", folder)
    assert result["ok"] and "turned off on both sides" in result["notes"][0]


def test_a_fault_that_the_rounding_would_hide_is_found(folder, monkeypatch):
    exact = grouped_attention._Attention._number
    monkeypatch.setattr(
        grouped_attention._Attention, "_number", lambda *x: exact(x[0], x[1] * 1.02)
    )
    result = tensorize.verify(folder)
    assert not result.ok and result.max_error < result.tolerance
    assert "With no activations rounded" in result.notes[0]


def test_quantised_weights_are_held_to_a_reference_that_has_them_too(tmp_path):
    result = tensorize.verify(folders.write(tmp_path, "optimum"), weights="int4")
    assert result.ok and result.tolerance == 1e-4 and "same quantised weights" in result.notes[0]


def test_bench_times_prompts_and_steps(folder, monkeypatch):
    monkeypatch.setattr(decoders, "SECONDS_EACH", 0.01)
    result = run_json("bench", folder, "--against", "onnxruntime", "--profile")
    names = [f"a {x} {n}" for n in (64, 149) for x in ("prompt of", "step after")]
    assert [x["workload"] for x in result["results"][::2]] == names
    assert all(x["tokens_per_s"] > 0 for x in result["results"]) and len(result["profiles"]) == 4
    assert "Remove" in refusal("bench", folder, "--against", "numpy")


def test_tuning_records_reach_the_decoder(folder, tmp_path):
    tuning = tensorize.tune(folder, db=tmp_path / "tuned.db", trials=3)
    assert tuning.trials == 3 and not tuning.failed
    assert tensorize.verify(folder, db=tmp_path / "tuned.db", precision="int8").ok


def test_a_graph_that_does_not_keep_its_cache_is_refused(tmp_path):
    model = onnx.load(folders.write(tmp_path, "optimum") / "model.onnx")
    del model.graph.output[-1]
    onnx.save(model, tmp_path / "model.onnx")
    assert "'past_key_values.1.value' with rows appended" in refusal("check", tmp_path)
