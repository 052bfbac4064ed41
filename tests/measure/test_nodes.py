import numpy as np
from support.variable_models import Script
from tvm import relax

import tensorize
from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.ops import stock
from tensorize.frontend.onnx.ops.table import OPERATORS


def test_the_first_node_that_differs_is_named(monkeypatch):
    s = Script(x=[4, 8])
    hidden = s.Tanh(s.MatMul("x", s.weight(8, 8)))
    source = s.model(s.Softmax(s.MatMul(hidden, s.weight(8, 8))))
    assert tensorize.verify(source).notes == ()
    monkeypatch.setitem(
        OPERATORS, ("ai.onnx", "Tanh"), Operator(lambda x: relax.op.sin(x.tensor(0)))
    )
    result = tensorize.verify(source)
    assert not result.ok and f"first node that differs is {hidden} (Tanh)" in result.notes[0]


def quantised(layers=5):
    s, x = Script(x=[64, 256]), "x"
    for _ in range(layers):
        codes, scale, zero = s.DynamicQuantizeLinear(s.Tanh(x), outputs=3)
        weight = s.rng.integers(-127, 128, (256, 256)).astype("int8")
        x = s.Mul(s.Cast(s.MatMulInteger(codes, weight, zero), to=1), s.Mul(scale, 0.002))
    return s.model(x)


def test_a_quantised_model_is_checked_in_parts_unless_a_tolerance_is_given(monkeypatch):
    def a_little_off(node):
        return stock.convert(node) + relax.const(np.float32(1e-5)) * node.tensor(0)

    monkeypatch.setitem(OPERATORS, ("ai.onnx", "Tanh"), Operator(a_little_off))
    result = tensorize.verify(quantised())
    assert result.ok and result.max_error < 1e-4 and "each part" in result.notes[0]
    assert not tensorize.verify(quantised(), tolerance=1e-4).ok


def test_a_fault_smaller_than_the_drift_is_found_in_its_part(monkeypatch):
    def wrong(node):
        return stock.convert(node) + relax.const(np.float32(2e-3)) * node.tensor(0)

    monkeypatch.setitem(OPERATORS, ("ai.onnx", "Tanh"), Operator(wrong))
    result = tensorize.verify(quantised(2))
    assert not result.ok and "(Tanh)" in result.notes[0]
