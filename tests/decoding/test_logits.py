"""A decoder's logits, against ONNX Runtime's on the same file."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import decoder_folders as folders
from support.decoder_folders import tokens
from support.every_family import FAMILIES
from support.guard_pages import in_child, run_between_guard_pages
from support.mock_cuda import MockGpu

import tensorize
from tensorize.decoding import sequence
from tensorize.frontend.folder import read_folder
from tensorize.measure.decoders import Reference
from tensorize.runtime.model import artifact_of

# A prompt, steps, later turns of each size that has a kernel of its own, and one in two pieces.
TURNS = (21, 1, 1, 2, 3, 5, 97, 1, 520, 1)


def assert_agrees(decoder, path, turns=TURNS, tolerance=1e-4):
    ours, theirs = decoder.start(), Reference(read_folder(path), as_written=True)
    for seed, count in enumerate(turns):
        got, wanted = (x.feed(tokens(count, seed)) for x in (ours, theirs))
        assert (got.shape, got.dtype) == ((folders.VOCABULARY,), "float32")
        np.testing.assert_allclose(got, wanted, atol=tolerance * np.abs(wanted).max(), rtol=0)
    return ours


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"kind": "genai"}, 1e-5),
        ({"kind": "genai", "bits": 4, "local_window_size": 7, "rotary_interleaved": 1}, 1e-5),
        ({"kind": "genai", "bits": 4, "level": 4}, 4e-2),
        ({"kind": "genai", "dtype": "float16", "softcap": 2.0}, 1e-2),
        ({"kind": "optimum"}, 1e-5),
        ({"kind": "optimum", "bits": 8, "level": 4}, 4e-2),
    ],
    ids=str,
)
def test_a_prompt_its_steps_and_later_turns(options, tolerance, tmp_path):
    path = folders.write(tmp_path, **options)
    assert_agrees(tensorize.decoder(path), path, tolerance=tolerance)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return folders.write(tmp_path_factory.mktemp("decoder"), bits=4)


@pytest.fixture(scope="module")
def decoder(path):
    return tensorize.decoder(path, threads=2)


def test_a_cache_that_outgrows_its_place_keeps_all_that_it_held(decoder, path, monkeypatch):
    monkeypatch.setattr(sequence, "RESERVED_TOKENS", 1)
    monkeypatch.setattr(sequence, "PIECE_TOKENS", 8)
    assert_agrees(decoder, path)
    decoder = tensorize.decoder(path, "cuda:sm_80")  # a device is told how much to hold

    def held(own):
        return own._model._runner._first.plan.state_bytes

    grown, fresh = held(assert_agrees(decoder, path)), decoder.start()
    fresh.feed([1])
    token_bytes = 2 * folders.LAYERS * folders.KV_HEADS * folders.DEPTH * 4
    assert sum(TURNS) * token_bytes <= grown <= 2 * sum(TURNS) * token_bytes
    assert held(fresh) <= 16 * token_bytes


def test_sequences_in_several_threads_give_what_each_gives_alone(decoder):
    def logits(seed):
        own = decoder.start()
        return [own.feed(tokens(count, seed)).tobytes() for count in (30, 1, 1, 150, *[1] * 40)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(logits, range(8))) == list(map(logits, range(8)))


def test_the_threads_do_not_change_a_result(decoder, tmp_path):
    decoder.save(tmp_path / "model.tzm")
    sequences = decoder.start(), tensorize.decoder(tmp_path / "model.tzm", threads=1).start()
    for count in 600, 1:
        np.testing.assert_array_equal(*(x.feed(tokens(count)) for x in sequences))


def test_a_sequence_that_is_rewound_forgets_the_rest(decoder):
    first, second = decoder.start(), decoder.start()
    for own in first, second:
        own.feed(tokens(9))
    first.feed(tokens(200, 1))
    first.rewind(9)
    np.testing.assert_array_equal(first.feed([7]), second.feed([7]))
    assert first.tokens == (*tokens(9), 7)


@pytest.mark.parametrize("kind", ["genai", "optimum"])
@pytest.mark.parametrize("options", [{}, {"bits": 4}, {"bits": 4, "level": 4}], ids=str)
def test_weights_are_held_once_and_the_cache_is_never_copied(kind, options, tmp_path):
    report = tensorize.check(path := folders.write(tmp_path, kind, context=32, **options))
    (head,) = [x for x in report.blocks if folders.VOCABULARY in [y.extent for y in x.loops]]
    assert head.macs == folders.VOCABULARY * folders.WIDTH
    model = tensorize.compile(path)
    assert [x.name for x in (*model.inputs, *model.outputs)] == ["input_ids", "position", "logits"]
    plan = artifact_of(model).plan
    table = folders.VOCABULARY * folders.WIDTH * options.get("bits", 32) // 8
    assert len({x.at for x in plan.places if x.region == "weights" and x.nbytes == table}) == 1
    assert not [x for x in plan.places if x.region == "arena" and "position*" in str(x.nbytes)]


def test_a_layer_of_codes_takes_four_launches_for_its_products(tmp_path):
    model = tensorize.compile(folders.write(tmp_path, "optimum", bits=4, level=4))
    kernels = [x.kernel for x in artifact_of(model).plan.steps]
    first = kernels[: [at for at, x in enumerate(kernels) if "attention" in x][1]]
    # Q, K and V; the output; the gate and its partner; the way down. Then the next layer's first.
    assert sum("contraction" in x for x in first) <= 4 + 2


@pytest.mark.parametrize("count", [1, 7])
def test_no_kernel_leaves_its_buffers(count, tmp_path):
    model = tensorize.compile(folders.write(tmp_path, bits=4, level=4))
    inputs = {"input_ids": np.array([tokens(count)]), "position": np.array(130)}
    in_child(run_between_guard_pages, model, inputs)


def greedy(own, count=3):
    chosen = [int(own.feed(tokens(20)).argmax())]
    executed = own.executed if hasattr(own, "executed") else None
    for _ in range(count):
        chosen.append(int(own.feed(chosen[-1:]).argmax()))
    return chosen, executed


@pytest.mark.parametrize("target", FAMILIES)
@pytest.mark.parametrize("level", [4, pytest.param(0, marks=pytest.mark.slow)])
def test_every_family_gives_the_same_tokens_with_its_prompt_on_the_matrix_unit(
    target, level, tmp_path
):
    path, options = (
        folders.write(tmp_path, bits=4, level=level),
        {} if level else {"precision": "bf16"},
    )
    chosen, executed = greedy(tensorize.decoder(path, target, emulate=True, **options).start())
    assert chosen == greedy(Reference(read_folder(path)))[0] and len(set(chosen)) > 1
    blocks = tensorize.check(path, target, **options).blocks
    projections = [x for x in blocks if "MatMulNBits" in x.source and x.macs > 128 * 64 * 32]
    assert len(projections) >= 5 and {x.unit for x in projections} == {"matrix"}
    assert executed is None or {x.instruction for x in projections} <= executed.keys()


def test_a_gpu_s_driver_keeps_each_sequence_s_cache_as_it_grows(path, tmp_path, monkeypatch):
    decoder = tensorize.decoder(path, "cuda:sm_80")
    artifact = artifact_of(decoder.model)
    MockGpu(tmp_path, monkeypatch).teach(artifact.plan.facts, artifact.files)
    other = decoder.start()
    before = other.feed(tokens(3))
    assert_agrees(decoder, path, turns=(2, 1, 1, 6, 1))
    other.rewind(2)
    np.testing.assert_allclose(other.feed(tokens(3)[2:]), before, atol=1e-5)
    assert other.executed is None
