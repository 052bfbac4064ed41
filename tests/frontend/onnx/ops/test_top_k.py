import numpy as np
import pytest
from support.every_family import FAMILIES
from support.onnx_graphs import Fixed, by_onnxruntime, model, node, ours, single

import tensorize

RNG = np.random.default_rng(0)
SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, 2, 3])


@pytest.mark.parametrize("target", FAMILIES)
def test_ties_and_nan_are_in_onnx_runtimes_order(target):
    inputs = {"x": RNG.choice(SPECIAL, (2, 37, 3)), "n": RNG.integers(-4, 4, (2, 37), "int32")}
    cases = [("x", 1, 1), ("x", 6, 0), ("x", 37, 1), ("x", 37, 0), ("n", 20, 1)]
    nodes = [
        node("TopK", f"{name} k{k}", f"v{at} i{at}", axis=1, largest=largest)
        for at, (name, k, largest) in enumerate(cases)
    ]
    outputs = " ".join(name for x in nodes for name in x.output)
    proto = model(nodes, inputs, {f"k{k}": [k] for _, k, _ in cases}, outputs)
    results = tensorize.compile(proto, target).run(inputs).values()
    for got, wanted in zip(results, by_onnxruntime(proto, inputs), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_a_constant_is_sorted_alike():
    case = single("TopK", Fixed(RNG.choice(SPECIAL, 20)), [20], outputs=2)
    np.testing.assert_array_equal(ours(*case)[1], by_onnxruntime(*case)[1])


def test_it_sorts_a_million_values():
    """Inserting each in its place would take a quarter of a million million steps."""
    x = RNG.random(10**6, "float32")
    _, order = ours(*single("TopK", x, [x.size], outputs=2, largest=0))
    np.testing.assert_array_equal(order, np.argsort(x, kind="stable"))
