"""Attention in the forms that exporters write, for the tests of every family."""

from contextlib import contextmanager

import numpy as np
import pytest
from onnx import helper
from support.onnx_graphs import model, node
from support.small_models import leave_out

import tensorize

LOWEST = float(np.finfo("float32").min)


def attention(
    queries=37,
    keys=45,
    depth=32,
    width=None,
    heads=2,
    batch=1,
    groups=None,
    dtype="float32",
    scale="after",
    mask=None,
    causal=None,
    fill=-np.inf,
    cap=None,
    guard=False,
    outputs="Y",
    varying=False,
):
    """A model and its inputs. Q, K, V and Y have their heads side by side, as projections do.

    groups   the heads of K and V, which are repeated through Expand and Reshape
    scale    "after" the product, "before" it on both Q and K, or None
    mask     an input: "keys" [batch, keys] of 0 and 1, "added" floats or "boolean" for each pair,
             or a "bias" for each head and pair. The last batch, or some rows, are fully masked.
    causal   "positions" compares ranges, "constant" adds a stored square, "where" selects by one
    guard    PyTorch's IsNaN and Where after the softmax
    varying  both lengths are symbolic
    """
    random, width, groups = np.random.default_rng(queries * keys), width or depth, groups or heads
    shapes = {
        "Q": (queries, heads, depth),
        "K": (keys, groups, depth),
        "V": (keys, groups, width),
    }
    inputs = {
        name: random.normal(size=(batch, length, count * size)).astype(dtype)
        for name, (length, count, size) in shapes.items()
    }
    nodes, constants = [], {}

    def add(operator, *operands, name=None, **attributes):
        names = []
        for x in operands:
            if not isinstance(x, str):
                array = np.asarray(x, dtype if isinstance(x, float) else None)
                constants[x := f"c{len(constants)}"] = array
            names.append(x)
        name = name or f"t{len(nodes)}"
        nodes.append(node(operator, " ".join(names), name, **attributes))
        return name

    def split(name):
        _, count, size = shapes[name]
        x = add("Transpose", add("Reshape", name, [batch, -1, count, size]), perm=[0, 2, 1, 3])
        if count == heads:
            return x
        x = add("Expand", add("Unsqueeze", x, [2]), [1, 1, heads // count, 1, 1])
        return add("Reshape", x, [batch, heads, -1, size])

    q, k, v = map(split, "QKV")
    k = add("Transpose", k, perm=[0, 1, 3, 2])
    if scale == "before":
        q, k = (add("Mul", x, depth**-0.25) for x in (q, k))
    scores = add("MatMul", q, k, name="S")
    if scale == "after":
        scores = add("Div", scores, depth**0.5)
    if cap:
        scores = add("Mul", add("Tanh", add("Div", scores, float(cap))), float(cap))

    fill, seen = float(fill), np.tri(queries, keys, keys - queries, dtype=bool)
    conditions = []
    if causal == "positions":
        rows, columns = (add("Squeeze", add("Shape", x, start=1, end=2)) for x in "QK")
        last = add("Unsqueeze", add("Range", add("Sub", columns, rows), columns, 1), [1])
        conditions.append(add("LessOrEqual", add("Range", 0, columns, 1), last))
    elif causal == "constant":
        scores = add("Add", scores, np.where(seen, 0, fill).astype(dtype))
    elif causal == "where":
        scores = add("Where", seen, scores, fill)
    if mask == "keys":
        inputs["M"] = (random.random((batch, keys)) < 0.7).astype("int64")
        inputs["M"][:, :3] = 0  # padding on the left leaves causal rows with no key
        inputs["M"][-1] *= batch == 1
        conditions.append(add("Cast", add("Unsqueeze", "M", [1, 2]), to=9))
    elif mask:
        kept = random.random((batch, heads if mask == "bias" else 1, queries, keys)) < 0.7
        kept[..., 1::5, :] = False
        bias = random.normal(size=kept.shape) if mask == "bias" else 0
        inputs["M"] = kept if mask == "boolean" else np.where(kept, bias, fill).astype(dtype)
        scores = add("Where", "M", scores, fill) if mask == "boolean" else add("Add", scores, "M")
    if conditions:
        both = add("And", *conditions) if conditions[1:] else conditions[0]
        scores = add("Add", scores, add("Where", both, 0.0, fill))

    shares = add("Softmax", scores, name="P", axis=-1)
    if guard:
        shares = add("Where", add("IsNaN", shares), 0.0, shares)
    joined = add("Transpose", add("MatMul", shares, v, name="O"), perm=[0, 2, 1, 3])
    add("Reshape", joined, [batch, -1, heads * width], name="Y")
    proto = model(nodes, inputs, constants, outputs)
    for given in proto.graph.input if varying else ():
        names = {"Q": {1: "queries"}, "M": {-2: "queries", -1: "keys"}}.get(given.name, {1: "keys"})
        dimensions = list(inputs[given.name].shape)
        for at, name in names.items():
            dimensions[at] = dimensions[at] if (at, len(dimensions)) == (-2, 2) else name
        kind = given.type.tensor_type.elem_type
        given.CopyFrom(helper.make_tensor_value_info(given.name, kind, dimensions))
    return proto, inputs


@contextmanager
def unfused():
    """Compile without the fusion, and without a stored result that had it."""
    with pytest.MonkeyPatch.context() as patch:
        leave_out(patch, "fuse_attention")
        patch.setenv("TENSORIZE_NO_CACHE", "1")
        yield


def fused_products(proto, **options):
    return [block for block in tensorize.check(proto, **options).blocks if block.fused_with]
