"""A language model from C."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import decoder_folders as folders
from support.exports import Exported
from support.mock_cuda import MockGpu

import tensorize
from tensorize.runtime.model import artifact_of

EXAMPLES = Path(__file__).parents[2] / "examples" / "c"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return folders.write(tmp_path_factory.mktemp("decoder"), bits=4)


@pytest.fixture(scope="module")
def decoder(source):
    return tensorize.decoder(source)


@pytest.fixture(scope="module")
def folder(decoder, tmp_path_factory):
    tensorize.export(decoder, path := tmp_path_factory.mktemp("export"))
    return path


def test_the_example_builds_with_cmake_and_says_what_python_does(decoder, folder, tmp_path):
    for step in (
        ["-S", EXAMPLES, "-B", tmp_path, f"-Dtensorize_DIR={folder}"],
        ["--build", tmp_path],
    ):
        subprocess.run(["cmake", *step], check=True, capture_output=True)
    prompt = decoder.encode("Hello there")
    said = subprocess.check_output([tmp_path / "generate", folder, "40", *map(str, prompt)])
    assert said.decode(errors="replace") == "".join(decoder.generate(prompt, max_tokens=40)) != ""


def test_tokens_spell_any_text(decoder, folder):
    exported, text = Exported(folder), "Grüße,\xa0世界\xad 🙂\n"
    assert b"".join(exported.token(x)[0] for x in decoder.encode(text)).decode() == text
    assert exported.token(decoder.stop_tokens[0]) == (b"", True)


def assert_forks_have_caches_of_their_own(exported, decoder, turns):
    models = [exported.model, exported.c.tz_fork(exported.model)]
    sequences = [decoder.start() for _ in models]
    for seed, count in enumerate(turns):
        tokens, sequence = folders.tokens(count, seed), sequences[seed % 2]
        given = np.int64([tokens]), np.array(len(sequence.tokens))
        (logits,) = exported.run(*given, model=models[seed % 2])
        np.testing.assert_allclose(logits, sequence.feed(tokens), atol=1e-4)
    exported.c.tz_free(models[0])
    with pytest.raises(RuntimeError, match="position 700, and it must be at most 699"):
        exported.run(np.int64([[1]]), np.array(700), model=models[1])
    exported.c.tz_free(models[1])


def test_forks_have_caches_of_their_own(decoder, folder):
    assert_forks_have_caches_of_their_own(Exported(folder), decoder, (9, 5, 1, 1, 600, 2, 1))


def test_a_cache_grows_on_a_gpu(source, decoder, tmp_path, monkeypatch):
    tensorize.export(on_gpu := tensorize.decoder(source, "cuda:sm_80"), tmp_path)
    artifact = artifact_of(on_gpu.model)
    (gpu := MockGpu(tmp_path, monkeypatch)).teach(artifact.plan.facts, artifact.files)
    exported = Exported(gpu.adopt(tmp_path))
    assert_forks_have_caches_of_their_own(exported, decoder, (3, 2, 1, 1, 14, 1, 1))
