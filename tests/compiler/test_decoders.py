"""Decoders with a key-value cache, as PyTorch exports them (see decoders/export.py)."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import tensorize
from tensorize.frontend.load import load_workload

ROOT = Path(__file__).parents[2]


def exported(name):
    return ROOT / f"tests/compiler/decoders/{name}.onnx"


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


def tokens_without_a_cache(path, prompt, count):
    session, tokens = onnxruntime.InferenceSession(path), list(prompt)
    cache = {
        x.name: np.empty((1, x.shape[1], 0, x.shape[3]), "float32")
        for x in session.get_inputs()[3:]
    }
    for _ in range(count):
        inputs = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, len(tokens)), "int64"),
            "position_ids": np.arange(len(tokens))[None],
        }
        tokens.append(int(session.run(["logits"], inputs | cache)[0][0, -1].argmax()))
    return tokens[len(prompt) :]


def tokens_with_a_cache(model, prompt, count):
    tokens, held = list(prompt), 0
    cache = [np.empty((1, x.shape[1], 0, x.shape[3]), "float32") for x in model.inputs[3:]]
    for _ in range(count):
        ids, mask = np.array([tokens[held:]]), np.ones((1, len(tokens)), "int64")
        given = ids, mask, np.arange(held, len(tokens))[None], *cache
        names = [x.name for x in model.inputs]
        logits, *cache = model.run(dict(zip(names, given, strict=True))).values()
        held = len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("name", ["llama-dynamo", *slow("gpt2-dynamo", "llama-torchscript")])
def test_a_cache_passed_by_hand_gives_the_tokens_of_onnx_runtime(name):
    model = tensorize.compile(exported(name), shapes={"batch_size": 1})
    for prompt in [7], [3, 1, 4, 1, 5, 9, 2]:
        expected = tokens_without_a_cache(exported(name), prompt, 40)
        assert len(set(expected)) > 1
        assert tokens_with_a_cache(model, prompt, 40) == expected


@pytest.mark.parametrize(
    "name", ["gpt2-torchscript", *slow("gpt2-dynamo", "llama-dynamo", "llama-torchscript")]
)
def test_batch_length_and_past_may_all_vary(name):
    assert tensorize.verify(exported(name)).max_error < 1e-5


@pytest.mark.parametrize("total", ["total_sequence_length", "past_sequence_length + 1"])
def test_a_mask_that_is_read_by_index_covers_the_past_and_the_sequence(total):
    model = onnx.load(exported("gpt2-torchscript"))
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_param = total

    def length(**shapes):
        return str(load_workload(model, shapes=shapes).inputs[1].shape[1])

    assert length() == "past_sequence_length + sequence_length"
    assert length(past_sequence_length=5, sequence_length=3) == "8"
    assert length(past_sequence_length=5, sequence_length=3, **{total: 64}) == "64"
    assert length(**{total: "1..64"}) == total


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cuda:sm_80", "rocm:gfx942", "intel:pvc", "aarch64:sme2"])
def test_a_step_takes_any_past_on_every_family(target):
    shapes = {"batch_size": 1, "sequence_length": 1, "past_sequence_length": "0..40"}
    assert tensorize.verify(exported("llama-dynamo"), target, shapes=shapes).max_error < 1e-5
