"""Artifacts that earlier releases wrote. Never make these files again: add new ones.

Each is `relu(table[ids] @ weight)`, with the table and the weight below.
"""

from pathlib import Path

import numpy as np
import pytest

import tensorize

TABLE = (np.arange(320).reshape(10, 32) % 7 - 3).astype("float32")
WEIGHT = (np.arange(32 * 24).reshape(32, 24) % 5 - 2).astype("float32")


@pytest.mark.parametrize("emulate", [False, True])
@pytest.mark.parametrize(
    "name", ["v1-avx2.tzm", "v1-sm_80.tzm", "v1-sme2.tzm", "v1-gfx942.tzm", "v1-gfx1100.tzm"]
)
def test_it_still_runs(name, emulate):
    model = tensorize.load(Path(__file__).with_name("stored") / name, emulate=emulate)
    ids = np.arange(20) % 10
    np.testing.assert_array_equal(
        model.run({"ids": ids})["out"], np.maximum(TABLE[ids] @ WEIGHT, 0)
    )
    with pytest.raises(tensorize.TensorizeError, match="index 10"):
        model.run({"ids": ids + 1})


@pytest.mark.parametrize("name", ["v2-avx2.tzm", "v2-sm_80.tzm"])
def test_its_sizes_still_vary(name):
    model = tensorize.load(Path(__file__).with_name("stored") / name)
    for ids in (np.arange(count) % 10 for count in (1, 20, 100)):
        expected = np.maximum(TABLE[ids] @ WEIGHT, 0)
        np.testing.assert_array_equal(model.run({"ids": ids})["out"], expected)
    with pytest.raises(tensorize.TensorizeError, match="count 101"):
        model.run({"ids": np.zeros(101, "int64")})


@pytest.mark.parametrize("entry", ["avx2", "sm_80"])
def test_its_entries_still_loop_count_and_keep_their_state(entry):
    """These add `relu(table[ids] @ weight)` up `n` times for the odd ids, and draw a number."""
    path = Path(__file__).with_name("stored") / "v4-entries.tzm"
    model, draws = tensorize.load(path, entry=entry), set()
    for count, n in (20, 3), (1, 2), (50, 0):
        ids = np.arange(count) % 10
        total, drawn = model.run({"ids": ids, "n": np.array(n)}).values()
        np.testing.assert_array_equal(total, n * np.maximum(TABLE[ids[1::2]] @ WEIGHT, 0))
        draws.add(drawn.item())
    assert len(draws) == 3


def test_its_tensor_maps_still_feed_it():
    """This one is `relu(rows @ weight)`."""
    model = tensorize.load(Path(__file__).with_name("stored") / "v3-sm_90.tzm", emulate=True)
    rows = TABLE[np.arange(20) % 10]
    np.testing.assert_array_equal(model.run({"rows": rows})["out"], np.maximum(rows @ WEIGHT, 0))


def test_its_kernels_alone_still_share_their_work():
    model = tensorize.load(Path(__file__).with_name("stored") / "v6-avx2.tzm", threads=3)
    ids = np.arange(5000) % 10
    np.testing.assert_array_equal(model.run({"ids": ids})["Y"], np.maximum(TABLE[ids] @ WEIGHT, 0))


def test_its_decoder_still_chats_and_keeps_its_cache():
    """The tokens are those that ONNX Runtime chose on the folder that it was compiled from."""
    decoder = tensorize.decoder(Path(__file__).with_name("stored") / "v5-decoder.tzm")
    reply = decoder.chat().reply("Hi", max_tokens=6)
    assert "".join(reply) and reply.tokens == [200, 168, 218, 218, 218, 218]
