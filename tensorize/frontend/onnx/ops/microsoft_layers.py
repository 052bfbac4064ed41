"""The operators that ONNX Runtime's optimiser writes for transformers, defined by standard ones."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np
import onnx

from tensorize.frontend.onnx.node import Invalid, Unsupported, dtype_of, shape_of
from tensorize.frontend.onnx.ops.body import Body, defined
from tensorize.sizes import Extent, is_fixed

_AS_EXPORTED = "Use the model as it was before optimisation"


def _whole(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def _extent(body: Body, tensor: int | str, axis: int) -> str:
    return body.add("Gather", body.add("Shape", tensor), np.array(axis, np.int64))


def _counting(body: Body, start: str | np.ndarray, end: str) -> str:
    return body.add("Range", start, end, np.array(1, np.int64))


def _last_extent(body: Body, index: int, ranks: Sequence[int]) -> int:
    shape = shape_of(body.value(index))
    if len(shape) not in ranks or not is_fixed(shape[-1]):
        raise Unsupported(f"its input number {index} has the shape {list(shape)}", _AS_EXPORTED)
    return int(shape[-1])


def _refuse_inputs(body: Body, *indices: int) -> None:
    for index in filter(body.has, indices):
        raise Unsupported(f"its input number {index} is not supported", _AS_EXPORTED)


class _Heads:
    """What `Attention` and `MultiHeadAttention` share."""

    def __init__(self, body: Body, bias_at: int | None, dtype: str) -> None:
        self.body, self.count = body, body.attribute("num_heads")
        self.bias_at, self.dtype = bias_at, np.dtype(dtype)

    def size(self, width: int) -> int:
        if self.count < 1 or width < 1 or width % self.count:
            raise Invalid(f"{width} columns do not make {self.count} heads")
        return width // self.count

    def split(self, rows: int | str, width: int) -> str:
        heads = self.body.add("Reshape", rows, _whole(0, 0, self.count, self.size(width)))
        return self.body.add("Transpose", heads, perm=[0, 2, 1, 3])

    def attend(
        self,
        q: str,
        k: str,
        v: str,
        widths: Sequence[int],
        past: int | str | None,
        mask: int | None,
        new_keys: Extent,
    ) -> str:
        body = self.body
        scale = body.attribute("scale", 0.0) or self.size(widths[0]) ** -0.5
        lowest = float(ml_dtypes.finfo(self.dtype).min)
        fill = body.attribute("mask_filter_value", -10000.0)
        fill = max(fill, lowest) if np.isfinite(fill) else fill
        product = body.add("MatMul", q, body.add("Transpose", k, perm=[0, 1, 3, 2]))
        scores, zero = body.add("Mul", product, self._number(scale)), np.array(0, np.int64)
        keys = _counting(body, zero, _extent(body, k, 2))
        added: str | np.ndarray = self._number(0)
        if mask and body.has(mask):
            added = body.add("Where", self._kept(mask, keys), added, self._number(fill))
        length = shape_of(body.value(0))[1]
        if body.attribute("unidirectional", 0) == 1 and length != 1:
            first = zero if past is None else _extent(body, past, 2)
            end = body.add("Add", first, _extent(body, q, 2))
            queries = body.add("Unsqueeze", _counting(body, first, end), _whole(1))
            in_sight = body.add("LessOrEqual", keys, queries)
            if new_keys != length:  # ONNX Runtime hides nothing from the last query
                is_last = body.add("Equal", body.add("Add", queries, _whole(1)), end)
                in_sight = body.add("Or", in_sight, is_last)
            added = body.add("Where", in_sight, added, self._number(lowest))
        if isinstance(added, str):
            scores = body.add("Add", scores, added)
        if self.bias_at and body.has(self.bias_at):
            scores = body.add("Add", scores, self.bias_at)
        heads = body.add("MatMul", body.add("Softmax", scores, axis=-1), v)
        joined = body.add("Transpose", heads, perm=[0, 2, 1, 3])
        return body.add("Reshape", joined, _whole(0, 0, widths[2]))

    def _number(self, value: float) -> np.ndarray:
        return np.array(value, self.dtype)

    def _kept(self, mask: int, keys: str) -> str:
        """From each sequence's end and perhaps its start, or from 0 and 1 for each key or pair."""
        body, shape = self.body, shape_of(self.body.value(mask))
        given = body.add("Cast", mask, to=onnx.TensorProto.INT64)
        batch = shape_of(body.value(0))[0]
        if shape != (2 * batch,):
            body.needs.alike(shape[:1] * (len(shape) == 1), [batch])
        if shape in ((batch,), (2 * batch,)):
            bounds = body.add("Reshape", given, _whole(shape[0] // batch, -1, 1, 1, 1))
            ends, starts = (body.add("Gather", bounds, np.array(at, np.int64)) for at in (0, -1))
            kept = body.add("Less", keys, ends)
            if shape == (batch,):
                return kept
            return body.add("And", kept, body.add("GreaterOrEqual", keys, starts))
        if len(shape) not in (2, 3):
            raise Unsupported(f"its mask has the shape {list(shape)}", _AS_EXPORTED)
        given = body.add("Unsqueeze", given, _whole(*range(1, 5 - len(shape))))
        return body.add("Greater", given, np.array(0, np.int64))


def _attention(body: Body) -> Sequence[str]:
    _refuse_inputs(body, 6)
    return packed_attention(body, body.add("MatMul", 0, 1), mask_at=3, past_at=4, bias_at=5)


def packed_attention(
    body: Body, projected: str, mask_at: int, past_at: int, bias_at: int | None
) -> Sequence[str]:
    """From the product of its first two inputs, which holds Q, K and V side by side."""
    for name in ("do_rotary", "past_present_share_buffer", "rotary_embedding_dim"):
        if body.attribute(name, 0):
            raise Unsupported(f"the attribute {name} is not supported", _AS_EXPORTED)
    heads, columns = (
        _Heads(body, bias_at, dtype_of(body.value(2 if bias_at is None else 0))),
        _last_extent(body, 1, [2]),
    )
    body.needs.alike(shape_of(body.value(0))[2:], shape_of(body.value(1))[:1])
    _last_extent(body, 0, [3])
    widths = list(body.attribute("qkv_hidden_sizes", [columns // 3] * 3))
    if len(widths) != 3 or sum(widths) != columns:
        raise Invalid(f"its {columns} columns of weights do not make Q, K and V")
    projected = body.add("Add", projected, 2) if body.has(2) else projected
    q, k, v = (heads.split(_part(body, projected, widths, at), n) for at, n in enumerate(widths))
    past = None
    if body.has(past_at):
        past, values = (body.add("Gather", past_at, np.array(at, np.int64)) for at in (0, 1))
        k, v = body.add("Concat", past, k, axis=2), body.add("Concat", values, v, axis=2)
    present = ""
    if widths[1] == widths[2]:
        present = body.add("Concat", *(body.add("Unsqueeze", x, _whole(0)) for x in (k, v)), axis=0)
    batch, length, _ = shape_of(body.value(0))
    total = length + sum(shape_of(body.value(past_at))[3:4]) if body.has(past_at) else length
    # One value for all of a sequence's keys counts as no mask.
    shape = shape_of(body.value(mask_at)) if body.has(mask_at) else ()
    mask = None if shape[1:] == (1,) and shape != (batch, total) else mask_at
    return heads.attend(q, k, v, widths, past, mask, length), present


def _part(body: Body, joined: int | str, widths: Sequence[int], at: int) -> str:
    start = sum(widths[:at])
    return body.add("Slice", joined, _whole(start), _whole(start + widths[at]), _whole(-1))


def _multi_head_attention(body: Body) -> Sequence[str]:
    _refuse_inputs(body, 8, 9)
    if not (body.has(1) and body.has(2)):
        raise Unsupported("its Q, K and V are packed in one input", _AS_EXPORTED)
    heads = _Heads(body, 5, dtype_of(body.value(0)))
    widths = [_last_extent(body, at, [3, 4] if at else [3]) for at in range(3)]
    are_split = [len(shape_of(body.value(at))) == 4 for at in range(3)]
    widths = [n * heads.count if x else n for n, x in zip(widths, are_split, strict=True)]

    def operand(at: int) -> str:
        if are_split[at]:  # a cache for cross-attention, whose bias has been added
            return body.add("Identity", at)
        rows = body.add("Add", at, _part(body, 3, widths, at)) if body.has(3) else at
        return heads.split(rows, widths[at])

    q, k, v = map(operand, range(3))
    if body.has(6) != body.has(7) or (body.has(6) and any(are_split)):
        raise Invalid("its past needs both keys and values, and new ones of three dimensions")
    if body.has(6) and not (body.wants(1) and body.wants(2)):
        raise Unsupported(
            "it has a past and no present, for which ONNX Runtime's result is undefined",
            "Give it the outputs present_key and present_value",
        )
    if body.has(6):
        k, v = body.add("Concat", 6, k, axis=2), body.add("Concat", 7, v, axis=2)
    past, new_keys = 6 if body.has(6) else None, shape_of(body.value(1))[-2]
    return heads.attend(q, k, v, widths, past, 4, new_keys), k, v


def _normalised(body: Body, total: str, scale: int) -> str:
    epsilon = body.attribute("epsilon", 1e-12)
    return body.add("LayerNormalization", total, scale, scale + 1, epsilon=epsilon)


def _skip_layer_normalization(body: Body) -> Sequence[str]:
    body.needs.alike(*(shape_of(body.value(at))[-1:] for at in range(3)))
    total = body.add("Add", body.add("Add", 0, 4) if body.has(4) else 0, 1)
    return _normalised(body, total, 2), "", "", total


def embedded(
    body: Body, rows: Callable[[int, int | str], str], positions: int | None
) -> tuple[str, str]:
    """The sum of the embeddings, and each sequence's length. `rows` reads the table of a number."""
    counted = positions or _counting(body, np.array(0, np.int64), _extent(body, 0, 1))
    total = body.add("Add", rows(2, 0), rows(3, counted))
    if body.has(1):
        total = body.add("Add", total, rows(4, 1))
    kept = body.add("Equal", 7, np.array(1, np.int32)) if body.has(7) else body.add("Less", 0, 0)
    ones = body.add("Cast", kept, to=onnx.TensorProto.INT32)
    return total, body.add("ReduceSum", ones, _whole(1), keepdims=0)


def _embed_layer_normalization(body: Body) -> Sequence[str]:
    body.attribute("mask_index_type", 0)  # it says only whether the second output is used
    total, lengths = embedded(
        body, functools.partial(body.add, "Gather"), 8 if body.has(8) else None
    )
    return _normalised(body, total, 5), lengths, total


def _fused_matmul(body: Body) -> str:
    ranks = [len(shape_of(body.value(at))) for at in (0, 1)]
    if body.attribute("transA", 0) and ranks[0] > ranks[1] == 1:
        raise Unsupported(
            "it has transA and a vector B, for which ONNX Runtime's result is undefined",
            _AS_EXPORTED,
        )

    def operand(index: int, name: str) -> int | str:
        order = list(range(ranks[index]))
        if body.attribute(f"transBatch{name}", 0):
            if len(order) < 3:
                raise Invalid(f"transBatch{name} needs three dimensions or more")
            order = [*order[1:-1], 0, order[-1]]
        if body.attribute(f"trans{name}", 0):
            order[-2:] = order[-2:][::-1]
        return index if order == sorted(order) else body.add("Transpose", index, perm=order)

    product, alpha = (
        body.add("MatMul", operand(0, "A"), operand(1, "B")),
        body.attribute("alpha", 1),
    )
    return body.add("Mul", product, np.array(alpha, dtype_of(body.value(0))))


def _gelu(approximate: str) -> Callable[[Body], str]:
    def define(body: Body) -> str:
        x = body.add("Add", 0, 1) if body.has(1) else 0
        return body.add("Gelu", x, approximate=approximate)

    return define


OPERATORS = {
    "Attention": defined(_attention),
    "BiasGelu": defined(_gelu("none")),
    "EmbedLayerNormalization": defined(_embed_layer_normalization),
    "FastGelu": defined(_gelu("tanh")),
    "FusedMatMul": defined(_fused_matmul),
    "Gelu": defined(_gelu("none")),
    "MultiHeadAttention": defined(_multi_head_attention),
    "SkipLayerNormalization": defined(_skip_layer_normalization),
}
