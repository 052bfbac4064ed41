"""Attention whose shapes and scores are drawn at random, against ONNX Runtime."""

import numpy as np
import pytest
from support.attention_models import LOWEST, fused_products
from support.onnx_graphs import by_onnxruntime, model, node

import tensorize


def drawn(seed):
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    queries, keys = pick(1, 3, 9, 16, 33, 70, 150), pick(2, 15, 64, 65, 100, 190)
    depth, width, full = pick(3, 16, 24), pick(2, 16, 35), (2, 3, queries, keys)
    shapes = {
        "Q": (2, 3, queries, depth),
        "K": (2, pick(1, 3), depth, keys),
        "V": (2, 3, keys, width),
    }
    inputs = {name: random.normal(size=shape).astype("float32") for name, shape in shapes.items()}
    nodes, constants = [node("MatMul", "Q K", "s0")], {}

    def given(value, among=constants):
        among[name := f"x{len(constants) + len(inputs)}"] = np.asarray(value)
        return name

    def add(operator, *operands):
        nodes.append(node(operator, " ".join(operands), f"s{len(nodes)}"))
        return nodes[-1].output[0]

    def number(*options):
        return given(np.float32(pick(*options)))

    def tensor():
        return random.normal(size=[pick(1, n, n) for n in full]).astype("float32")

    def kept():
        distance = np.arange(keys) - np.arange(queries)[:, None] - pick(-5, 0, 0, keys - queries)
        return pick(distance <= 0, distance <= 0, distance >= 0, abs(distance) < 9, tensor() > -0.5)

    fills = -np.inf, LOWEST, -1e9, -2e3, -3.0
    score = "s0"
    for step in sorted(random.integers(8, size=random.integers(5))):
        if step < 2:
            score = add(pick("Mul", "Div"), score, number(0.3, 2.0, -0.5))
        elif step == 2:
            score = add("Mul", add("Tanh", score), number(4.0))
        elif step == 3:
            score = add(pick("Add", "Sub", "Max"), score, given(tensor(), pick(constants, inputs)))
        elif step == 4:
            score = add("Add", add("Mul", score, number(0.5)), pick(score, "s0"))
        elif step == 5:
            bias = np.where(kept(), 0, pick(*fills[:3])).astype("float32")
            score = add("Add", given(bias, pick(constants, constants, inputs)), score)
        else:
            score = add("Where", given(kept(), pick(constants, inputs)), score, number(*fills))
    shares = add("Softmax", score)
    if pick(False, True):
        shares = add("Where", add("IsNaN", shares), number(0), shares)
    nodes.append(node("MatMul", f"{shares} V"))
    return model(nodes, inputs, constants), inputs


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_drawn_attention(seed):
    proto, inputs = drawn(seed)
    options = {"target": "x86:avx2"} if seed % 3 else {"target": "x86:znver4", "precision": "bf16"}
    if inputs["Q"].shape[2] > 8:
        assert fused_products(proto, **options)
    if "precision" in options:  # so that only the shares are rounded
        inputs |= {x: (inputs[x].view("uint32") & 0xFFFF0000).view("float32") for x in "QKV"}
    got, (wanted,) = (
        tensorize.compile(proto, **options).run(inputs)["Y"],
        by_onnxruntime(proto, inputs),
    )
    np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-2 if "precision" in options else 1e-4)
