"""`GroupQueryAttention` and `RotaryEmbedding` as ordinary nodes, against ONNX Runtime."""

import numpy as np
import pytest
from support.microsoft_nodes import Draw, microsoft
from support.onnx_graphs import Fixed, assert_same, by_onnxruntime, ours

from tensorize import TensorizeError

DEPTH = 32


def attention(
    draw, batch, count, past, room=None, ends=None, packed=False, inputs=(), **attributes
):
    """`room` is the length of a buffer that holds the past. `inputs` are those from number 9 on."""
    heads, kv_heads = draw.one((4, 2), (3, 3), (6, 1))
    q, k, v = (draw.floats(batch, count, n * DEPTH) for n in (heads, kv_heads, kv_heads))
    given = [np.concatenate([q, k, v], -1), None, None] if packed else [q, k, v]
    ends = np.array(ends or [past + count - 1] * batch, "int32")
    for _ in range(2):
        given.append(cache := draw.floats(batch, kv_heads, room or past, DEPTH))
        for sequence, end in zip(cache, ends, strict=True):
            sequence[:, end + 1 - count :] = 0
    angles = draw.floats(64, draw.one(DEPTH // 2, DEPTH // 4))
    tables = [Fixed(f(angles)) if attributes.get("do_rotary") else None for f in (np.cos, np.sin)]
    further = [x(heads) if x else None for x in inputs]
    operands = *given, ends, np.array(past + count, "int32"), *tables, *further
    sizes = {"num_heads": heads, "kv_num_heads": kv_heads}
    return microsoft("GroupQueryAttention", *operands, outputs="y0 y1 y2", **sizes, **attributes)


DRAW = Draw(0)
CASES = {
    "a first prompt": {"batch": 2, "count": 5, "past": 0, "do_rotary": 1},
    "a later one": {
        "batch": 1,
        "count": 4,
        "past": 6,
        "packed": True,
        "do_rotary": 1,
        "scale": 0.3,
    },
    "steps of unequal pasts": {
        "batch": 3,
        "count": 1,
        "past": 7,
        "ends": [7, 2, 5],
        "do_rotary": 1,
    },
    "a longer buffer": {"batch": 2, "count": 1, "past": 4, "room": 12, "softcap": 1.5},
    "a window": {"batch": 1, "count": 6, "past": 5, "local_window_size": 3},
    "pairs side by side": {
        "batch": 1,
        "count": 3,
        "past": 2,
        "do_rotary": 1,
        "rotary_interleaved": 1,
    },
    "a smooth softmax": {"batch": 1, "count": 3, "past": 2, "smooth_softmax": 1},
    "given positions": {
        **{"batch": 2, "count": 1, "past": 3, "do_rotary": 1},
        "inputs": [lambda _: np.array([[9], [30]])],
    },
    "a bias and sinks": {
        **{"batch": 1, "count": 3, "past": 2},
        "inputs": [None, lambda heads: DRAW.floats(1, heads, 3, 5), DRAW.floats],
    },
}


@pytest.mark.parametrize("name", CASES)
def test_attention_agrees(name):
    proto, inputs = attention(Draw(len(name)), **CASES[name])
    assert_same(ours(proto, inputs), by_onnxruntime(proto, inputs))


def test_heads_are_normalised_before_they_turn():
    gains = [np.linspace(0.5, x, DEPTH, dtype="float32") for x in (1, 2)]
    further = [*[None] * 5, *(lambda _, x=x: x for x in gains)]
    fused, inputs = attention(Draw(0), 1, 3, 2, inputs=further, do_rotary=1, qk_norm_epsilon=0.1)
    plain, normalised = attention(Draw(0), 1, 3, 2, do_rotary=1)
    for name, gain in zip(("x0", "x1"), gains, strict=True):
        x = normalised[name].reshape(-1, DEPTH)
        x *= gain / np.sqrt(np.mean(x * x, 1, keepdims=True) + np.float32(0.1))
    assert_same(ours(fused, inputs), by_onnxruntime(plain, normalised))


@pytest.mark.parametrize("end", [-3, 9])
def test_a_length_outside_the_cache_is_an_error(end):
    proto, inputs = attention(Draw(0), 1, 1, 4)
    with pytest.raises(TensorizeError, match="x5"):
        ours(proto, inputs | {"x5": np.array([end], "int32")})


@pytest.mark.parametrize("name", ["sliding_window_cache", "qk_output", "kv_cache_bit_width"])
def test_what_it_cannot_do_is_refused(name):
    with pytest.raises(TensorizeError, match=name):
        ours(*attention(Draw(0), 1, 1, 4, **{name: 1}))


@pytest.mark.parametrize(
    ("shape", "positions", "pairs", "attributes"),
    [
        ((2, 3, 32), [[4, 0, 7], [1, 1, 2]], 8, {}),
        ((2, 2, 3, 16), [5], 8, {"interleaved": 1}),
        ((1, 3, 32), [2], 4, {"num_heads": 2, "rotary_embedding_dim": 8}),
    ],
)
def test_rotary_embedding_agrees(shape, positions, pairs, attributes):
    tables = (Fixed(f(DRAW.floats(10, pairs))) for f in (np.cos, np.sin))
    operands = DRAW.floats(*shape), np.array(positions), *tables
    proto, inputs = microsoft("RotaryEmbedding", *operands, **attributes)
    assert_same(ours(proto, inputs), by_onnxruntime(proto, inputs))
