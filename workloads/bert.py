"""The architecture of all-MiniLM-L6-v2, a six-layer BERT encoder, with seeded weights."""

import math

import numpy as np
import onnx

from tensorize.workloads.builder import GraphBuilder

_LAYERS, _WIDTH, _HEADS, _INNER = 6, 384, 12, 1536
_VOCABULARY, _POSITIONS, _TOKEN_TYPES = 30522, 512, 2
_TOKENS = ("batch_size", "sequence_length")


def minilm() -> onnx.ModelProto:
    inputs = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), ("int64", _TOKENS))
    graph = GraphBuilder("minilm", inputs)
    x, mask = _embeddings(graph), _additive_mask(graph)
    for layer in range(_LAYERS):
        scope = f"encoder/layer.{layer}"
        attended = _attention(graph, f"{scope}/attention/self", x, mask)
        x = _residual(graph, f"{scope}/attention/output", attended, _WIDTH, x)
        inner = graph.dense(f"{scope}/intermediate/dense", x, _WIDTH, _INNER)
        x = _residual(graph, f"{scope}/output", _gelu(graph, f"{scope}/gelu", inner), _INNER, x)
    return graph.finish("last_hidden_state", ("float32", (*_TOKENS, _WIDTH)))


def _embeddings(graph: GraphBuilder) -> str:
    def look_up(name: str, rows: int, indices: str) -> str:
        table = graph.weight(f"embeddings/{name}.weight", (rows, _WIDTH), 1)
        return graph.node(f"embeddings/{name}", "Gather", table, indices)

    zero, one = (graph.constant(f"index_{i}", i, "int64") for i in (0, 1))
    length = graph.node("embeddings", "Gather", graph.node("embeddings", "Shape", "input_ids"), one)
    positions = graph.node("embeddings", "Range", zero, length, one)
    words = look_up("word", _VOCABULARY, "input_ids")
    x = graph.node("embeddings/type", "Add", words, look_up("type", _TOKEN_TYPES, "token_type_ids"))
    x = graph.node("embeddings/position", "Add", x, look_up("position", _POSITIONS, positions))
    return _normalize(graph, "embeddings", x)


def _additive_mask(graph: GraphBuilder) -> str:
    mask = graph.node(
        "mask", "Unsqueeze", "attention_mask", graph.constant("axes", [1, 2], "int64")
    )
    mask = graph.node("mask", "Cast", mask, to=onnx.TensorProto.FLOAT)
    hidden = graph.node("mask", "Sub", graph.constant("mask.one", 1, "float32"), mask)
    lowest = graph.constant("mask.lowest", np.finfo("float32").min, "float32")
    return graph.node("mask", "Mul", hidden, lowest)


def _attention(graph: GraphBuilder, scope: str, x: str, mask: str) -> str:
    def heads(name: str, order: list[int]) -> str:
        part = f"{scope}/{name}"
        shape = graph.constant(f"{part}.shape", [0, 0, _HEADS, _WIDTH // _HEADS], "int64")
        split = graph.node(part, "Reshape", graph.dense(part, x, _WIDTH, _WIDTH), shape)
        return graph.node(part, "Transpose", split, perm=order)

    query, key = heads("query", [0, 2, 1, 3]), heads("key", [0, 2, 3, 1])
    value = heads("value", [0, 2, 1, 3])
    scale = graph.constant(f"{scope}.scale", math.sqrt(_WIDTH // _HEADS), "float32")
    scores = graph.node(scope, "Div", graph.node(f"{scope}/scores", "MatMul", query, key), scale)
    shares = graph.node(scope, "Softmax", graph.node(scope, "Add", scores, mask), axis=-1)
    context = graph.node(f"{scope}/context", "MatMul", shares, value)
    context = graph.node(scope, "Transpose", context, perm=[0, 2, 1, 3])
    merged = graph.constant(f"{scope}.shape", [0, 0, _WIDTH], "int64")
    return graph.node(scope, "Reshape", context, merged)


def _residual(graph: GraphBuilder, scope: str, y: str, width: int, x: str) -> str:
    y = graph.dense(f"{scope}/dense", y, width, _WIDTH)
    return _normalize(graph, scope, graph.node(scope, "Add", y, x))


def _normalize(graph: GraphBuilder, scope: str, x: str) -> str:
    scale = graph.weight(f"{scope}/norm.weight", (_WIDTH,), 0.05, mean=1)
    bias = graph.weight(f"{scope}/norm.bias", (_WIDTH,), 0.05)
    return graph.node(scope, "LayerNormalization", x, scale, bias, epsilon=1e-12)


def _gelu(graph: GraphBuilder, scope: str, x: str) -> str:
    root, one, half = (
        graph.constant(f"{scope}.{name}", value, "float32")
        for name, value in {"root": math.sqrt(2), "one": 1, "half": 0.5}.items()
    )
    erf = graph.node(scope, "Erf", graph.node(scope, "Div", x, root))
    doubled = graph.node(scope, "Mul", x, graph.node(scope, "Add", erf, one))
    return graph.node(f"{scope}/half", "Mul", doubled, half)
