"""The kinds of graph that other compilers have got wrong, as one model on each family."""

import functools

import numpy as np
import pytest
from support.every_family import FAMILIES, MORE_CHIPS, run_poisoned
from support.onnx_graphs import by_onnxruntime, ints, model, node
from support.small_models import small_integers

import tensorize


def deconvolution_kept(x, w):
    full = np.zeros((1, w.shape[1], 9, 9), "float32")
    for r, s in np.ndindex(3, 3):
        full[..., r : r + 7 : 2, s : s + 7 : 2] += np.einsum("nchw,cf->nfhw", x, w[..., r, s])
    return full[..., 1:-1, 1:-1]


def dilated_same(x, w):
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x[0], [(0, 0), (2, 2), (2, 2)]), (5, 5), (1, 2)
    )
    return np.einsum("cyxrs,fcrs->fyx", windows[..., ::2, ::2], w)[None]


def product(a, b):
    return a.astype("float64") @ b.astype("float64")


@functools.cache
def traps():
    """The model, its inputs, and the exact answers. Its values are exact in 16 bits."""
    nodes, inputs, constants, answers = [], {}, {}, {}

    def add(name, operator, given, fixed, answer=None, **attributes):
        """Without an `answer`, ONNX Runtime gives it."""
        names = [f"{name}_{at}" for at in range(len(given) + len(fixed))]
        own, weights = (
            dict(zip(names, given, strict=False)),
            dict(zip(names[len(given) :], fixed, strict=True)),
        )
        nodes.append(node(operator, " ".join(names), name, **attributes))
        inputs.update(own)
        constants.update(weights)
        if answer is None:
            (answers[name],) = by_onnxruntime(model(nodes[-1:], own, weights, name), own)
        else:
            answers[name] = answer(*given, *fixed)

    def small(*shape, dtype="float32"):
        return small_integers(shape, dtype, len(inputs) + len(constants))

    twice, border = {"strides": [2, 2]}, {"pads": [1] * 4}
    x, w = small(1, 1, 4, 4), small(1, 1, 3, 3)
    add("output_shape", "ConvTranspose", [x], [w], deconvolution_kept, output_shape=[7, 7], **twice)
    x, w = small(1, 2, 4, 4), small(2, 3, 3, 3)
    add("output_padding", "ConvTranspose", [x], [w], output_padding=[1, 1], **twice, **border)
    x, w = small(1, 2, 7, 6), small(3, 2, 3, 3)
    add("same_dilated", "Conv", [x], [w], dilated_same, auto_pad="SAME_UPPER", dilations=[2, 2])
    add("vector", "MatMul", [small(3), small(2, 3, 1)], [], product)
    ones = np.ones((1, 4096), "float16")
    add("half_accumulator", "MatMul", [ones, ones.T], [], product)
    a, b = np.full((4, 4), 255, "uint8"), np.full((4, 16), 127, "int8")
    add("pair_saturation", "MatMulInteger", [a], [b], product)
    x, w = ints(1, 1, 3, 3, dtype="uint8"), ints(2, 1, 3, 3, dtype="uint8")
    add("zero_point_border", "ConvInteger", [x], [w, np.uint8(128)], **border)
    a, b = small(16, 24, dtype="float16"), small(24, 16, dtype="float16")
    add("k_tail", "MatMul", [a, b], [], product)

    # Neither producer makes 0 of 0, so padding that passed through one would show.
    add("left", "Add", [small(16, 17)], [np.float32(1)], np.add)
    add("right", "Add", [small(17, 16)], [np.float32(2)], np.add)
    nodes.append(node("MatMul", "left right", "through_producer"))
    answers["through_producer"] = product(answers.pop("left"), answers.pop("right"))

    add("padded", "Conv", [small(1, 8, 4, 4)], [small(16, 8, 3, 3)], **border)
    constants["bias"] = small(1, 16, 1, 1)
    nodes.append(node("Add", "padded bias", "one_padded_operand"))
    answers["one_padded_operand"] = answers.pop("padded") + constants["bias"]
    return model(nodes, inputs, constants, " ".join(answers)), inputs, answers


def assert_holds(target, **options):
    proto, inputs, answers = traps()
    outputs = run_poisoned(tensorize.compile(proto, target, **options), inputs)
    for (name, answer), got in zip(answers.items(), outputs, strict=True):
        assert got.shape == answer.shape, name
        np.testing.assert_array_equal(got, answer, name)


@pytest.mark.parametrize("target", FAMILIES)
def test_traps_on_the_matrix_unit(target):
    options = {"precision": "bf16", "instruction": FAMILIES[target]}
    blocks = tensorize.check(traps()[0], target, **options).blocks
    # What is left has a type that the unit lacks: float16 on AMX, or unsigned bytes on MFMA.
    left = [block for block in blocks if block.status != "matched"]
    assert len(blocks) == 10 and len(left) <= 2 and {x.reason.code for x in left} <= {"dtype"}
    assert_holds(target, **options)


@pytest.mark.slow
@pytest.mark.parametrize("target", [*FAMILIES, *MORE_CHIPS])
def test_traps_with_no_flags(target):
    assert_holds(target)
