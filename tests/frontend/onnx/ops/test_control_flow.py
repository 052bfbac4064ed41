import pytest
from support.onnx_graphs import (
    assert_agrees,
    assert_same,
    by_onnxruntime,
    floats,
    graph,
    model,
    node,
)

import tensorize

INPUTS = {"h": floats(2, 4), "x": floats(2, 3, 4)}


def scan(last="Tanh", inputs=INPUTS, **attributes):
    nodes = [node("MatMul", "s w", "p"), node("Add", "p t", "next"), node(last, "next", "row")]
    body = graph(nodes, dict.fromkeys("st"), outputs="next row")
    loop = node("Scan", "h x", "H Y", body=body, num_scan_inputs=1, **attributes)
    return model([loop], inputs, {"w": floats(4, 4)}, "H Y")


@pytest.mark.parametrize(("reads", "writes", "axis"), [(0, 0, 0), (1, 0, -1), (0, 1, 1)])
def test_axes_and_directions(reads, writes, axis):
    ways = {"scan_input_directions": [reads], "scan_output_directions": [writes]}
    assert_agrees(scan(scan_input_axes=[1], scan_output_axes=[axis], **ways), INPUTS)


@pytest.mark.parametrize("last", ["Tanh", "NonZero"])
def test_every_size_may_vary(last):
    proto = scan(last, inputs={"h": ["n", 4], "x": ["n", "steps", 4]}, scan_input_axes=[1])
    assert_same(tensorize.compile(proto).run(INPUTS).values(), by_onnxruntime(proto, INPUTS))


@pytest.mark.parametrize(
    ("proto", "message"),
    [
        (scan(scan_input_axes=[3]), "Scan.*axis 3"),
        (scan(scan_input_axes=[1, 1]), "Scan.*the length 1"),
    ],
)
def test_what_is_refused(proto, message):
    with pytest.raises(tensorize.TensorizeError, match=message):
        tensorize.compile(proto)
