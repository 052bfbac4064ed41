"""The operators of ONNX Runtime's optimiser, against ONNX Runtime."""

import re

import numpy as np
import pytest
from support.attention_models import fused_products
from support.microsoft_nodes import KINDS, Draw, microsoft
from support.onnx_graphs import Fixed, by_onnxruntime, floats, ours, single

import tensorize
from tensorize import TensorizeError

BATCH, LENGTH, PAST, HEADS, WIDTH = 2, 11, 3, 2, 16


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
    "more keys than queries": microsoft(
        "MultiHeadAttention", rows(4), *SEPARATE[1:], num_heads=HEADS, unidirectional=1
    ),
    "a mask of one column": microsoft(
        "Attention", *PROJECTED, np.int32([[0], [1]]), num_heads=HEADS, mask_filter_value=-1e9
    ),
    "ends and starts": microsoft("Attention", *PROJECTED, np.int32([7, 9, 0, 2]), num_heads=HEADS),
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
        (microsoft("Attention", *PROJECTED, np.ones(8, "int32"), num_heads=2), "its mask has"),
        (microsoft("MultiHeadAttention", rows(), num_heads=HEADS), "packed"),
        (microsoft("MultiHeadAttention", *SEPARATE, outputs="y0 - - qk", num_heads=2), "number 3"),
        (
            microsoft("MultiHeadAttention", *SEPARATE, *[None] * 3, cache(), cache(), num_heads=2),
            "a past and no present",
        ),
        (microsoft("FusedMatMul", floats(3, 3), floats(3), transA=1), "a vector B"),
    ],
)
def test_what_is_not_supported_is_named(case, words):
    with pytest.raises(TensorizeError, match=words):
        tensorize.compile(case[0])


def test_a_quantised_pool_counts_what_hangs_over_the_padding():
    steps = np.array(0.1, "float32"), np.array(0, "uint8")
    x, window = np.full((1, 1, 5, 5), 120, "uint8"), {"kernel_shape": [2, 2], "strides": [2, 2]}
    case = microsoft(
        "QLinearAveragePool", x, *steps, *steps, ceil_mode=1, count_include_pad=1, **window
    )
    np.testing.assert_array_equal(ours(*case), by_onnxruntime(*case))
    assert ours(*case)[0][0, 0, -1].tolist() == [60, 60, 30]


@pytest.mark.parametrize("opset", [11, 14])
@pytest.mark.parametrize("is_constant", [False, True])
def test_layer_normalization_is_taken_before_its_opset(opset, is_constant):
    x = Fixed(rows()) if is_constant else rows()
    assert_agrees(*single("LayerNormalization", x, *NORM, opset=opset, axis=-1, epsilon=0.1))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seeds", [range(5), pytest.param(range(5, 130), marks=pytest.mark.slow)])
def test_drawn_nodes_agree_or_are_refused_by_name(kind, seeds):
    compared = 0
    for seed in seeds:
        proto, inputs = kind(Draw(seed))
        try:
            results = ours(proto, inputs)
        except TensorizeError as error:
            assert re.search("its mask has|output number|result is undefined", str(error)), seed
            continue
        try:
            expected = by_onnxruntime(proto, inputs)
        except Exception:  # it takes fewer forms than we do
            continue
        for got, wanted in zip(results, expected, strict=True):
            limit = 1 if got.itemsize == 1 else 3e-3
            np.testing.assert_allclose(got, wanted, 0, limit, err_msg=str(seed), strict=True)
        compared += 1
    assert compared >= len(seeds) / 5
