import numpy as np
import tvm_ffi
from support.onnx_graphs import model, node
from tvm import relax

from tensorize.frontend.load import load_workload
from tensorize.workarounds import legalize


def test_only_calls_that_are_alike_share_one_legalization(monkeypatch):
    nodes = [
        node("Mul", "X X", "a"),
        node("Mul", "a X", "b"),
        node("Mul", "X b", "c"),
        node("Mul", "c tiny", "d"),
        node("Mul", "d tinier", "e"),
        node("Softmax", "e", "f", axis=0),
        node("Softmax", "f", "g", axis=1),
        node("Softmax", "g", axis=1),
    ]
    constants = {"tiny": np.float32(1e-12), "tinier": np.float32(1e-13)}
    module = load_workload(model(nodes, {"X": (4, 4)}, constants)).module
    built, call_te = [], relax.BlockBuilder.call_te
    monkeypatch.setattr(
        relax.BlockBuilder, "call_te", lambda *a, **k: built.append(1) or call_te(*a, **k)
    )
    ours = legalize.legalize(module)
    assert len(built) == len(nodes) - 3
    built.clear()
    monkeypatch.setattr(tvm_ffi, "structural_hash", lambda _: len(built))  # nothing is known
    assert tvm_ffi.structural_equal(ours, legalize.legalize(module))
    assert len(built) == len(nodes), "TVM now remembers, and the workaround can go"
