"""The operators of ONNX Runtime's optimiser, against ONNX Runtime."""

import numpy as np
import pytest
from attention_models import fused_products
from onnx_graphs import by_onnxruntime, floats, ours, single

import tensorize
from tensorize import TensorizeError

BATCH, LENGTH, PAST, HEADS, WIDTH = 2, 11, 3, 2, 16


def microsoft(operator, *operands, outputs="y0", **attributes):
    proto, inputs = single(operator, *operands, **attributes)
    (only,) = proto.graph.node
    only.domain, only.output[:] = "com.microsoft", [x.strip("-") for x in outputs.split()]
    proto.opset_import.add(domain=only.domain, version=1)
    for name in filter(None, only.output[1:]):
        proto.graph.output.add(name=name)
    return proto, inputs


def rows(length=LENGTH, width=WIDTH, turn=0):
    return np.roll(floats(BATCH, length, width), turn)


def cache(turn=0):
    return np.roll(floats(BATCH, HEADS, PAST, WIDTH // HEADS), turn)


def kept(*shape):
    mask = (floats(BATCH, *shape) > -0.5).astype("int32")
    mask[0, ..., :2], mask[1, ..., 0] = 0, 1
    return mask


def assert_agrees(proto, inputs):
    for got, wanted in zip(ours(proto, inputs), by_onnxruntime(proto, inputs), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        # A row that is all masked has its scores added to -10000, which leaves three digits.
        np.testing.assert_allclose(got, wanted, atol=2e-3)


PROJECTED = rows(), floats(WIDTH, 3 * WIDTH) / 2, floats(3 * WIDTH)
SEPARATE = rows(), rows(turn=1), rows(turn=2)
ATTENTION = {
    "lengths": microsoft("Attention", *PROJECTED, np.array([7, 0], "int32"), num_heads=HEADS),
    "past": microsoft(
        "Attention",
        *PROJECTED,
        kept(PAST + LENGTH),
        np.stack([cache(), cache(1)]),
        outputs="y0 present",
        num_heads=HEADS,
        unidirectional=1,
    ),
    "widths": microsoft(
        "Attention",
        *PROJECTED,
        kept(LENGTH, LENGTH),
        None,
        floats(1, HEADS, LENGTH, LENGTH),
        num_heads=HEADS,
        qkv_hidden_sizes=[12, 12, 24],
        scale=0.5,
    ),
    "padded on the left": microsoft(
        "MultiHeadAttention",
        *SEPARATE,
        floats(3 * WIDTH),
        kept(LENGTH),
        num_heads=HEADS,
        unidirectional=1,
    ),
    "cached": microsoft(
        "MultiHeadAttention",
        *SEPARATE,
        *[None] * 3,
        cache(),
        cache(1),
        outputs="y0 keys values",
        num_heads=HEADS,
        unidirectional=1,
    ),
    "crossed": microsoft("MultiHeadAttention", rows(), cache(), cache(1), num_heads=HEADS),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_agrees_and_is_fused(name):
    assert_agrees(*ATTENTION[name])
    assert len(fused_products(ATTENTION[name][0], target="x86:avx2")) == 2


IDS = np.arange(BATCH * LENGTH, dtype="int32").reshape(BATCH, LENGTH)
TABLES = floats(30, WIDTH), floats(LENGTH + 1, WIDTH), floats(2, WIDTH)
NORM = floats(WIDTH), floats(WIDTH)[::-1].copy()
OTHERS = [
    microsoft("FusedMatMul", rows(), rows(5), transB=1, alpha=0.25),
    microsoft("FusedMatMul", floats(4, 2, 3, 5), floats(2, 3, 4, 6), transBatchA=1, transA=1),
    microsoft("Gelu", 3 * rows()),
    microsoft("BiasGelu", 3 * rows(), floats(WIDTH)),
    microsoft("FastGelu", 3 * rows(), floats(WIDTH)),
    microsoft("SkipLayerNormalization", *SEPARATE[:2], *NORM, floats(WIDTH), outputs="y0 - - sum"),
    microsoft(
        "EmbedLayerNormalization", IDS, IDS % 2, *TABLES, *NORM, kept(LENGTH), outputs="y0 lengths"
    ),
]


@pytest.mark.parametrize("case", OTHERS, ids=lambda case: case[0].graph.node[0].op_type)
def test_the_layers_around_it_agree(case):
    for got, wanted in zip(ours(*case), by_onnxruntime(*case), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (microsoft("Attention", *PROJECTED, num_heads=HEADS, do_rotary=1), "do_rotary"),
        (microsoft("Attention", *PROJECTED, num_heads=5), "do not make 5 heads"),
        (microsoft("Attention", *PROJECTED, np.ones(4, "int32"), num_heads=2), "its mask has"),
        (microsoft("MultiHeadAttention", rows(), num_heads=HEADS), "packed"),
        (microsoft("MultiHeadAttention", *SEPARATE, outputs="y0 - - qk", num_heads=2), "number 3"),
    ],
)
def test_what_is_not_supported_is_named(case, words):
    with pytest.raises(TensorizeError, match=words):
        tensorize.compile(case[0])
