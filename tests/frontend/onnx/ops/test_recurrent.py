import numpy as np
import pytest
from support.microsoft_nodes import Draw
from support.onnx_graphs import Fixed, assert_same, by_onnxruntime, by_reference, single

import tensorize

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def drawn(draw, kind, steps, batch, **attributes):
    features, width = draw.size(1, 20), draw.one(3, 16, 21)
    direction = draw.one("forward", "reverse", "bidirectional")
    passes, rows = 1 + (direction == "bidirectional"), GATES[kind] * width
    state = (batch, passes, width) if attributes.get("layout") else (passes, batch, width)
    operands = [
        draw.floats(*(steps, batch)[:: -1 if attributes.get("layout") else 1], features),
        *(draw.weight(draw.floats(passes, rows, n) / n) for n in (features, width)),
        draw.maybe(Fixed(draw.floats(passes, 2 * rows) / 4)),
        None if attributes.get("layout") else draw.maybe(draw.whole(0, steps, batch)),
        draw.maybe(draw.floats(*state)),
    ]
    if kind == "LSTM":
        operands += [draw.maybe(draw.floats(*state)), draw.maybe(draw.floats(passes, 3 * width))]
    attributes |= {"hidden_size": width, "direction": direction}
    return single(kind, *operands, outputs=2 + (kind == "LSTM"), **attributes)


def with_free_sizes(proto):
    for given in proto.graph.input:
        names = {"x0": ["steps", "batch"], "x4": ["batch"]}.get(given.name, [])
        names = [None, "batch"] if given.name in ("x5", "x6") else names
        for dimension, name in zip(given.type.tensor_type.shape.dim, names, strict=False):
            if name:
                dimension.dim_param = name
    return proto


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", GATES)
def test_drawn_layers_agree_with_onnxruntime(kind, seed):
    draw = Draw(seed)
    switch = {"GRU": "linear_before_reset", "LSTM": "input_forget"}.get(kind)
    attributes = draw.one({}, {}, {"clip": 0.7}) | ({switch: seed % 2} if switch else {})
    proto, inputs = drawn(draw, kind, draw.size(1, 9), draw.size(1, 4), **attributes)
    compiled = tensorize.compile(with_free_sizes(proto) if seed % 4 else proto)
    assert_same(compiled.run(inputs).values(), by_onnxruntime(proto, inputs))


def test_other_activations():
    x, weights = Draw(0).floats(5, 2, 4), [Fixed(Draw(n).floats(1, 16, 4) / 2) for n in (1, 2)]
    names = {"activations": ["HardSigmoid", "LeakyRelu", "Softsign"], "hidden_size": 4}
    numbers = {"activation_alpha": [0.3, 0.1], "activation_beta": [0.4]}
    proto, inputs = single("LSTM", x, *weights, outputs=3, **names, **numbers)
    assert_same(tensorize.compile(proto).run(inputs).values(), by_onnxruntime(proto, inputs))


def test_the_batch_may_come_first():
    draw = Draw(1)
    operands = draw.floats(3, 5, 4), draw.floats(1, 12, 4) / 4, draw.floats(1, 12, 4) / 4
    proto, inputs = single("GRU", *operands, outputs=2, hidden_size=4, layout=1)
    assert_same(tensorize.compile(proto).run(inputs).values(), by_reference(proto, inputs))


def test_its_code_does_not_grow_with_the_steps_and_the_input_is_multiplied_once():
    def layer(steps):
        weights = (Fixed(np.ones((2, 64, n), "float32")) for n in (24, 16))
        x = np.ones((steps, 1, 24), "float32")
        return single("LSTM", x, *weights, hidden_size=16, direction="bidirectional")

    counts = []
    for proto, inputs in map(layer, (10, 1000)):
        kernels = tensorize.profile(tensorize.compile(proto), inputs).to_json()["kernels"]
        counts.append([x["launches"] for x in kernels if x["macs"]] + [len(kernels)])
    assert counts[1] == [1, 1000, counts[0][-1]]
