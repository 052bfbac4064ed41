"""Models for the tests of `check`, and made-up reports for the tests of how it is shown."""

import numpy as np
import onnx
from support.onnx_graphs import floats, model, node

from tensorize.report.report import Block, Loop, Operator, Reason, Report

DTYPE = Reason("dtype", "Both operands are float32. " * 4, "--precision fp16")
THIN = Reason("thin", "One side has a single row.", None)
MMA = "mma.m16n8k16.f16.f32"

# A title, a cleared screen, 8-bit CSI, a forged line, reversed text, and ways out of HTML.
HOSTILE = (
    "\x1b]0;x\x07\x1b[2J\x9b31m\r\nFix: rm\u2028\u202egnp\u2066\u200b\x7f"
    "\"'></td></script><script>window.injected=1</script><img src=x onerror=window.injected=1>"
    "&amp;[bold]{0}"
)


def block(source, m, reason=None, status=None, cost=0.1, **more):
    facts = {
        "status": status or ("unmatched" if reason else "matched"),
        "instruction": None if reason else MMA,
        "unit": None if reason else "matrix",
        "utilization": None if reason else 1.0,
        "loops": [Loop("i", m, "m"), Loop("j", 1000, "n"), Loop("k", 1000, "k")],
        "bytes": 4 * 10**6,
        "estimated_bound": "arithmetic",
    }
    return Block("block", source, m * 10**6, reason=reason, estimated_cost=cost, **facts | more)


def report(blocks, target="cuda:sm_80", others=(), **more):
    facts = {"not_imported": [], "assumed": {}, "estimated_for": "an A100"} | more
    kernels = [Operator(source, "reduction", nbytes, cost) for source, nbytes, cost in others]
    return Report(target, "keep", "matrix", blocks, other_operators=kernels, **facts).to_json()


def encoder(layers=3, rows=64, width=64):
    """Each layer is a product, a bias and a softmax. A vector by a matrix ends it."""
    nodes, constants, x = [], {"head": floats(width, 48), "axis": np.array([0])}, "X"
    for n in range(layers):
        constants |= {f"W{n}": floats(width, width) + n, f"B{n}": floats(width)}
        nodes += [
            node("MatMul", f"{x} W{n}", f"p{n}", name=f"/layer.{n}/MatMul"),
            node("Add", f"p{n} B{n}", f"b{n}", name=f"/layer.{n}/Add"),
            node("Softmax", f"b{n}", x := f"s{n}", name=f"/layer.{n}/Softmax"),
        ]
    nodes += [
        node("ReduceMax", f"{x} axis", "pooled", name="/pool"),
        node("MatMul", "pooled head", name="/head"),
    ]
    return model(nodes, {"X": (rows, width)}, constants)


def hostile_model(folder):
    """With such a name for a block, another operator, a dimension and an unknown node."""
    nodes = [
        node("MatMul", "X W", "p", name=f"product{HOSTILE}"),
        node("Softmax", "p", "s", name=f"softmax{HOSTILE}"),
        node("Odd", "s", name=f"odd{HOSTILE}", domain=f"acme{HOSTILE}"),
    ]
    nodes[-1].op_type += HOSTILE
    path = folder / "<b>\u202e.onnx"
    onnx.save(model(nodes, {"X": (f"rows{HOSTILE}", 32)}, {"W": floats(32, 32)}), path)
    return path
