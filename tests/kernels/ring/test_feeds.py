"""Operands of many forms. Whichever loop each ends on, its product must be exact."""

import random

import numpy as np
import onnxruntime
import pytest
from support.onnx_graphs import model, node
from support.small_models import small_integers

import tensorize


def assert_exact(nodes, inputs, constants, outputs, precision="fp16"):
    """Returns the instruction's family for each node that is a contraction."""
    network = model(nodes, inputs, constants, " ".join(outputs))
    options = {"precision": precision, "instruction": "wgmma"}
    results = tensorize.compile(network, "h100", **options).run(inputs)
    session = onnxruntime.InferenceSession(network.SerializeToString())
    for name, expected in zip(outputs, session.run(outputs, inputs), strict=True):
        np.testing.assert_array_equal(results[name], expected, name)
    blocks = tensorize.check(network, "h100", **options).blocks
    return {x.source: (x.instruction or "").partition(".")[0] for x in blocks}


def test_views_and_computed_operands():
    inputs = {"X": small_integers((2, 70, 96)), "Z": small_integers((2, 70, 96), seed=1)}
    constants = {f"W{k}": small_integers((k, 24), seed=k) for k in (40, 96, 104, 192)}
    constants |= {f"at{n}": [n] for n in (2, 3, 8, 43, 48)} | {"pads": [0, 0, 0, 0, 0, 8]}
    constants["one"] = np.float32(1)
    forms = {
        "slice": (node("Slice", "X at8 at48 at2", "A"), 40, "wgmma"),
        "odd_slice": (node("Slice", "Z at3 at43 at2", "B"), 40, "mma"),
        "padded": (node("Pad", "X pads", "C"), 104, "mma"),
        "joined": (node("Concat", "X Z", "D", axis=2), 192, None),
        "shifted": (node("Add", "X one", "E"), 96, None),
        "rectified": (node("Relu", "Z", "F"), 96, "wgmma"),
    }
    nodes = [first for first, _, _ in forms.values()]
    nodes += [node("MatMul", f"{x.output[0]} W{k}", y, name=y) for y, (x, k, _) in forms.items()]
    families = assert_exact(nodes, inputs, constants, list(forms))
    assert all(family in (None, families[name]) for name, (_, _, family) in forms.items()), families


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_drawn_convolutions(precision):
    draw, nodes, inputs, constants = random.Random(precision), [], {}, {}
    for at in range(14):
        rank, channels = draw.choice((1, 2, 2, 2, 3)), draw.choice((8, 16, 40, 72))
        sides = [draw.randint(1, 3) for _ in range(rank)]
        options = {"strides": [draw.choice((1, 1, 2, 3)) for _ in sides]}
        options["pads"] = [draw.randint(0, side - 1) for side in sides * 2]
        operator = "ConvTranspose" if at % 7 == 6 else "Conv"
        shape = (channels, 24) if operator == "ConvTranspose" else (24, channels)
        if operator == "Conv":
            options["dilations"] = [draw.choice((1, 1, 2)) for _ in sides]
        image = (draw.randint(1, 3), channels, *(draw.randint(6, 36 // rank) for _ in sides))
        inputs[f"X{at}"] = small_integers(image, seed=at)
        # The first layer only copies, which puts the channels last.
        constants[f"I{at}"] = np.eye(channels, dtype="float32").reshape(channels, -1, *[1] * rank)
        constants[f"W{at}"] = small_integers((*shape, *sides), seed=at)
        nodes.append(node("Conv", f"X{at} I{at}", f"C{at}"))
        nodes.append(node(operator, f"C{at} W{at}", f"Y{at}", name=f"Y{at}", **options))
    outputs = [f"Y{at}" for at in range(14)]
    families = assert_exact(nodes, inputs, constants, outputs, precision)
    assert sum(families[name] == "wgmma" for name in outputs) >= 12, families


@pytest.mark.slow
def test_tensor_contractions():
    sizes = dict(zip("abcdef", (3, 64, 24, 16, 5, 128), strict=True))
    equations = ["abc,dc->abd", "bac,adc->abd", "aebc,dec->abd", "acb,cd->abd", "cef,ecd->fd"]
    equations += ["abc,afc->abf", "ebd,aed->ab", "bec,acd->aebd", "adf,ead->fe", "bac,fec->abef"]
    nodes, inputs, outputs = [], {}, [f"Y{at}" for at in range(len(equations))]
    for at, equation in enumerate(equations):
        for name, letters in zip("AB", equation.partition("-")[0].split(","), strict=True):
            inputs[f"{name}{at}"] = small_integers(
                [sizes[x] for x in letters], "float16", ord(name)
            )
        nodes += [node("Cast", f"{x}{at}", f"{x}{at}f", to=1) for x in "AB"]
        nodes.append(node("Einsum", f"A{at}f B{at}f", f"Y{at}", equation=equation))
    families = assert_exact(nodes, inputs, {}, outputs)
    assert list(families.values()).count("wgmma") >= 8, families
