"""Small ONNX models with symbolic dimensions, spelt as exporters spell them."""

import itertools

import numpy as np
import onnx
from onnx import helper
from support.onnx_graphs import graph, model

VOCABULARY, POSITIONS = 50, 200


class Script:
    """`script.Add(x, 1.0)` adds a node and gives its output. What is no name is a constant.

    An input is a shape, a type and a shape, or None for a body's that has no declared type.
    """

    def __init__(self, **inputs):
        self.inputs, self.nodes, self.constants = inputs, [], {}
        self.rng, self.numbers = np.random.default_rng(0), itertools.count()

    def weight(self, *shape):
        return (self.rng.normal(size=shape) / np.sqrt(shape[0])).astype("float32")

    def __getattr__(self, operator):
        def add(*operands, outputs=1, **attributes):
            results = [f"{operator}{next(self.numbers)}" for _ in range(outputs)]
            names = list(map(self._named, operands))
            self.nodes.append(helper.make_node(operator, names, results, results[0], **attributes))
            return results[0] if outputs == 1 else results

        return add

    def _named(self, value):
        if isinstance(value, str):
            return value
        array, name = np.asarray(value), f"constant{next(self.numbers)}"
        self.constants[name] = array.astype("float32") if array.dtype == float else array
        return name

    def extent(self, x, axis):
        return self.Gather(self.Shape(x), axis)

    def shape(self, *extents):
        parts = [self.Unsqueeze(x, [0]) if isinstance(x, str) else [x] for x in extents]
        return self.Concat(*parts, axis=0)

    def body(self, build, *inputs):
        """A subgraph. `build` takes its script and its inputs' names, and gives its outputs."""
        inner = Script(**{f"given{next(self.numbers)}": form for form in inputs})
        inner.numbers, inner.rng = self.numbers, self.rng
        outputs = [inner.Identity(x) for x in build(inner, *inner.inputs)]
        made = graph(inner.nodes, {}, inner.constants, " ".join(outputs))
        made.input.extend(itertools.starmap(_declared, inner.inputs.items()))
        return made

    def either(self, condition, then, otherwise):
        sides = {"then_branch": self.body(then), "else_branch": self.body(otherwise)}
        return self.If(condition, outputs=len(sides["then_branch"].output), **sides)

    def repeat(self, count, condition, step, *carried):
        """`step` takes a script, the iteration and the carried values. Its first output goes on."""
        forms = ("int64", []), ("bool", []), *[None] * len(carried)
        body = self.body(lambda s, at, _, *values: step(s, at, *values), *forms)
        return self.Loop(count, condition, *carried, body=body, outputs=len(body.output) - 1)

    def model(self, *outputs, opset=18):
        made = model(self.nodes, {}, self.constants, " ".join(outputs), opset)
        made.graph.input.extend(itertools.starmap(_declared, self.inputs.items()))
        return made


def _declared(name, form):
    if form is None:
        return helper.make_empty_tensor_value_info(name)
    usual = "int64" if name in ("ids", "mask") else "float32"
    is_typed = len(form) == 2 and isinstance(form[1], list)
    dtype, shape = form if is_typed else (usual, form)
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, shape)


def decoder(width=64, heads=4, shared_heads=2):
    """One layer with a cache, grouped queries, and a mask whose length has a name of its own."""
    size = width // heads
    cache = ["batch", shared_heads, "past", size]
    s = Script(ids=["batch", "length"], mask=["batch", "total"], keys=cache, values=cache)
    batch, length, past = s.extent("ids", 0), s.extent("ids", 1), s.extent("keys", 2)
    total = s.Add(past, length)
    places = s.Slice(s.weight(POSITIONS, width), s.shape(past), s.shape(total), [0])
    x = s.Add(s.Gather(s.weight(VOCABULARY, width), "ids"), places)
    normal = s.LayerNormalization(x, s.weight(width) + 1, s.weight(width))

    def split(count):
        product = s.MatMul(normal, s.weight(width, count * size))
        return s.Transpose(s.Reshape(product, s.shape(batch, length, -1, size)), perm=[0, 2, 1, 3])

    def repeated(cached):
        wide = s.shape(batch, shared_heads, heads // shared_heads, total, size)
        wide = s.Where(s.Equal(wide, [-1] * 5), [1] * 5, wide)
        return s.Reshape(s.Expand(s.Unsqueeze(cached, [2]), wide), s.shape(batch, heads, -1, size))

    keys, values = (s.Concat(x, split(shared_heads), axis=2) for x in ("keys", "values"))
    scores = s.MatMul(split(heads), s.Transpose(repeated(keys), perm=[0, 1, 3, 2]))
    is_before = s.LessOrEqual(s.Range(0, total, 1), s.Unsqueeze(s.Range(past, total, 1), [1]))
    is_seen = s.And(is_before, s.Cast(s.Unsqueeze("mask", [1, 2]), to=onnx.TensorProto.BOOL))
    mixed = s.MatMul(s.Softmax(s.Where(is_seen, s.Mul(scores, 0.25), -1e4)), repeated(values))
    rows = s.Reshape(s.Transpose(mixed, perm=[0, 2, 1, 3]), [-1, width])
    added = s.Gemm(rows, s.weight(width, width), s.weight(width))
    x = s.Add(x, s.Reshape(s.Tanh(added), s.Shape(x)))
    last = s.Gather(x, -1, axis=1)
    return s.model(s.MatMul(last, s.weight(width, VOCABULARY)), x, keys, values)


def decoder_inputs(batch, length, past, width=64):
    rng = np.random.default_rng(length)
    keys, values = rng.normal(size=(2, batch, 2, past, width // 4)).astype("float32")
    mask = (rng.random((batch, past + length)) < 0.8).astype("int64")
    mask[:, 0] = 1
    ids = rng.integers(0, VOCABULARY, (batch, length))
    return {"ids": ids, "mask": mask, "keys": keys, "values": values}


def classifier(side=12):
    s = Script(x=["batch", 3, side, side])
    x = s.Relu(s.Conv("x", s.weight(16, 3, 3, 3), s.weight(16), pads=[1] * 4))
    x = s.Conv(x, s.weight(16, 1, 3, 3), group=16, pads=[1] * 4, strides=[2, 2])
    x = s.Conv(s.Add(x, s.Sigmoid(x)), s.weight(24, 16, 1, 1))
    pooled = s.Flatten(s.GlobalAveragePool(x))
    return s.model(s.Gemm(pooled, s.weight(10, 24), transB=1))
