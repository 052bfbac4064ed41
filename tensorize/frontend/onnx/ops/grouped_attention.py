"""ONNX Runtime's `GroupQueryAttention`, with its rotary positions, and its `RotaryEmbedding`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from tensorize.frontend.onnx.node import Expr, Invalid, Unsupported, Value, shape_of
from tensorize.frontend.onnx.ops.body import Body, defined
from tensorize.sizes import Extent, is_fixed
from tensorize.sizes.tir import to_expression
from tensorize.tir.expressions import cast

# The element at a batch, a head, a token and a depth, given the tensor that holds it.
Heads = Callable[..., Any]


def _rotated(
    x: Callable[[Any], Any], d: Any, angle: Callable[[Any], Sequence[Any]], pairs: int, mixed: bool
) -> Any:
    """`angle` gives a pair's cosine and sine. Elements beyond the pairs stay as they are."""

    def turned(own: Any, other: Any, pair: Any, sign: int) -> Any:
        cos, sin = (cast("float32", y) for y in angle(pair))
        straight, across = cast("float32", x(own)) * cos, cast("float32", x(other)) * sin
        return straight + across if sign > 0 else straight - across

    if mixed:
        first, second = (turned(d, d - sign, d // 2, sign) for sign in (-1, 1))
        return tirx.if_then_else(d % 2 == 0, first, second)
    return tirx.if_then_else(
        d < pairs, turned(d, d + pairs, d, -1), turned(d, d - pairs, d - pairs, 1)
    )


def _with_rest(rotated: Any, plain: Any, d: Any, pairs: int, depth: int) -> Any:
    rotated = rotated.astype(plain.ty.dtype)
    return rotated if 2 * pairs == depth else tirx.if_then_else(d < 2 * pairs, rotated, plain)


def _pairs(body: Body, at: int, depth: int) -> int:
    """How many of a head's elements the tables from that input on turn, in pairs."""
    shape = shape_of(body.value(at))
    body.node.expect(at + 1, shape)
    if len(shape) != 2 or not is_fixed(shape[1]) or not 0 < 2 * shape[1] <= depth:
        raise Invalid(f"its cosines, {list(shape)}, do not suit heads of {depth}")
    return shape[1]


class _Attention:
    def __init__(self, body: Body) -> None:
        self.body, self.node, self.dtype = body, body.node, body.node.dtype(0)
        self.heads, self.kv_heads = body.attribute("num_heads"), body.attribute("kv_num_heads")
        if len(shape := shape_of(body.value(0))) != 3 or not is_fixed(shape[2]):
            raise Invalid("its query should have three dimensions, and a fixed width")
        self.batch, self.count, width = shape
        parts = self.heads + (0 if body.has(1) else 2 * self.kv_heads)
        if min(self.heads, self.kv_heads) < 1 or self.heads % self.kv_heads or width % parts:
            raise Invalid(f"{width} columns do not make {self.heads} and {self.kv_heads} heads")
        self.depth = width // parts
        for at in (1, 2):
            self.node.expect(at, (self.batch, self.count, self.kv_heads * self.depth))
        if body.has(1) != body.has(2) or body.has(3) != body.has(4):
            raise Invalid("its keys and values should come together")
        self.past = shape_of(body.value(3))[2] if body.has(3) else 0
        for at in (3, 4):
            self.node.expect(at, (self.batch, self.kv_heads, self.past, self.depth))
        self.total, self.starts = self._lengths()

    def _lengths(self) -> tuple[Extent, Value]:
        """The longest sequence's, and where each one's new tokens start, unless all share that."""
        body, node, past = self.body, self.node, self.body.node.inputs[3]
        body.needs.single(shape_of(body.value(6)))
        (total,) = node.as_sizes(body.value(6), "total_sequence_length").flat
        self.ends = node.reshape(node.tensor(5, "int64"), (self.batch,))
        if isinstance(past, tvm.ir.Var) and past in node.emitter.caches:
            (last,) = node.as_sizes(body.value(5), "seqlens_k").flat
            for given in (total, last + 1):
                body.needs.zero(given - self.past - self.count, "a mask that hides no token")
            return self.past + self.count, None
        body.needs.at_most(self.count, total)

        def start(index: Sequence[Any], ends: Any) -> Any:
            is_first = to_expression(total) == to_expression(self.count)
            later = ends(*index) + 1 - to_expression(self.count)
            return tirx.Select(is_first, to_expression(0), later)

        starts = node.compute((self.batch,), start, self.ends)
        # A length that leaves the past, or the present, is then a bad index, and refused as one.
        most = body.needs.least(self.past, total - self.count)
        allowed = node.compute((body.needs.size(most) + 1,), lambda i: i[0].astype("int64"))
        checked = node.compute((self.batch,), lambda i, x, at: x(at(*i)), allowed, starts)
        return body.needs.size(total), checked

    def _at_positions(self, shape: Sequence[Extent], element: Heads, *operands: Value) -> Expr:
        """`element` gets the index, the position of the batch's first new token, and operands."""
        if self.starts is None:
            start = to_expression(self.past)
            return self.node.compute(shape, lambda i, *x: element(i, start, *x), *operands)
        return self.node.compute(
            shape, lambda i, starts, *x: element(i, starts(i[0]), *x), self.starts, *operands
        )

    def split(self, at: int) -> Expr:
        """Q, K or V, as [batch, head, token, depth]."""
        body, depth = self.body, self.depth
        first = 0 if body.has(1) else (0, self.heads, self.heads + self.kv_heads)[at]
        shape = self.batch, self.kv_heads if at else self.heads, self.count, depth
        heads = self.node.compute(
            shape,
            lambda i, x: x(i[0], i[2], (first + i[1]) * depth + i[3]),
            body.value(at if body.has(1) else 0),
        )
        heads = self._normalised(heads, at) if at < 2 and body.has(14 + at) else heads
        return self._rotary(heads) if at < 2 and body.attribute("do_rotary", 0) else heads

    def _normalised(self, heads: Expr, at: int) -> Expr:
        body, usual = self.body, self.body.attribute("qk_norm_epsilon", 1e-6)
        self.node.expect(14 + at, (self.depth,))
        epsilon = body.attribute(f"{'qk'[at]}_norm_epsilon", usual)
        wide, weight = self.node.cast(heads, "float32"), self.node.tensor(14 + at, "float32")
        mean = tvm.relax.op.mean(wide * wide, -1, keepdims=True)
        scaled = wide * tvm.relax.op.rsqrt(mean + tvm.relax.const(epsilon, "float32")) * weight
        return self.node.cast(scaled, self.dtype)

    def _rotary(self, heads: Expr) -> Expr:
        body, pairs = self.body, _pairs(self.body, 7, self.depth)
        is_mixed = bool(body.attribute("rotary_interleaved", 0))
        if self.starts is None and not body.has(9):
            body.needs.at_most(self.total, shape_of(body.value(7))[0])
        self.node.expect(9, (self.batch, self.count))

        def element(index: Sequence[Any], start: Any, x: Any, cos: Any, sin: Any, *ids: Any) -> Any:
            b, h, t, d = index
            at = ids[0](b, t) if ids else start + t
            turned = _rotated(
                lambda i: x(b, h, t, i), d, lambda i: (cos(at, i), sin(at, i)), pairs, is_mixed
            )
            return _with_rest(turned, x(*index), d, pairs, self.depth)

        ids = [self.node.tensor(9, "int64")] if body.has(9) else []
        return self._at_positions(shape_of(heads), element, heads, *map(body.value, (7, 8)), *ids)

    def present(self, at: int) -> str:
        """The past may be a longer buffer, in which the new rows replace some."""
        body, new = self.body, self.split(at)
        if self.starts is None:
            return body.add("Concat", at + 2, new, axis=2)

        def element(index: Sequence[Any], start: Any, new: Any, *past: Any) -> Any:
            b, h, key, d = index
            value = tirx.const(0, self.dtype)
            if past:
                is_past = tirx.all(key < start, key < to_expression(self.past))
                value = tirx.if_then_else(is_past, past[0](*index), value)
            is_new = tirx.all(key >= start, key < start + to_expression(self.count))
            return tirx.if_then_else(is_new, new(b, h, key - start, d), value)

        shape = self.batch, self.kv_heads, self.keys, self.depth
        past = [body.value(at + 2)] if self.past != 0 else []
        return body.add("Identity", self._at_positions(shape, element, new, *past))

    @property
    def keys(self) -> Extent:
        return self.total if self.starts is None else self.body.needs.most(self.total, self.past)

    def _in_sight(self) -> Expr:
        window, is_causal = (
            self.body.attribute("local_window_size", -1),
            self.body.attribute("causal", 1),
        )

        def element(index: Sequence[Any], start: Any, *ends: Any) -> Any:
            b, _, _, t, key = index
            tests = [key <= start + t] * is_causal + [key > start + t - window] * (window > 0)
            tests += [key <= x(b) for x in ends]
            return tirx.all(*tests) if tests else tirx.const(True, "bool")

        ends = [] if self.starts is None else [self.ends]
        return self._at_positions((self.batch, 1, 1, self.count, self.keys), element, *ends)

    def _number(self, value: float) -> np.ndarray:
        return np.array(value, self.dtype)

    def _by_group(self, at: int, element: Heads, *last: Extent) -> Expr:
        group = self.heads // self.kv_heads
        return self.node.compute(
            (self.batch, self.kv_heads, group, self.count, *last),
            lambda i, x: element(x, i[0], i[1] * group + i[2], *i[3:]),
            self.split(0) if at == 0 else self.body.value(at),
        )

    def _shares(self, scores: str) -> str:
        """A sink is one more score, whose share goes to no value."""
        body = self.body
        if not (body.attribute("smooth_softmax", 0) == 1 or body.has(11)):
            return body.add("Softmax", scores, axis=-1)
        self.node.expect(11, (self.heads,))
        if body.has(11):
            sink = self._by_group(11, lambda x, b, h, *_: x(h), 1)
        else:
            sink = self._by_group(5, lambda *_: tirx.const(0, self.dtype), 1)
        shares = body.add("Softmax", body.add("Concat", scores, sink, axis=-1), axis=-1)
        return body.add("Slice", shares, *(np.array([n]) for n in (0, -1, -1)))

    def _bias(self) -> Expr:
        if len(shape := shape_of(self.body.value(10))) != 4:
            raise Invalid("its attention_bias should have four dimensions")
        self.body.needs.spread((self.batch, self.heads), shape[:2])
        self.body.needs.at_most(self.count, shape[2])
        self.body.needs.at_most(self.total, shape[3])

        def element(x: Any, b: Any, h: Any, t: Any, key: Any) -> Any:
            last = to_expression(shape[3] - 1)
            return x(b * (shape[0] != 1), h * (shape[1] != 1), t, tirx.min(key, last))

        return self._by_group(10, element, self.keys)

    def results(self) -> Sequence[str]:
        body, presents = self.body, [self.present(1), self.present(2)]
        q = self._by_group(0, lambda x, *index: x(*index), self.depth)
        k, v = (body.add("Unsqueeze", x, np.array([2])) for x in presents)
        scores = body.add("MatMul", q, body.add("Transpose", k, perm=[0, 1, 2, 4, 3]))
        scale = body.attribute("scale", 0.0) or self.depth**-0.5
        scores = body.add("Mul", scores, self._number(scale))
        if cap := body.attribute("softcap", 0.0):
            scores = body.add("Tanh", body.add("Div", scores, self._number(cap)))
            scores = body.add("Mul", scores, self._number(cap))
        scores = body.add("Add", scores, self._bias()) if body.has(10) else scores
        scores = body.add("Where", self._in_sight(), scores, self._number(-math.inf))
        heads = body.add("MatMul", self._shares(scores), v)
        joined = body.add("Transpose", heads, perm=[0, 3, 1, 2, 4])
        return body.add("Reshape", joined, np.array([0, 0, self.heads * self.depth])), *presents


def _group_query_attention(body: Body) -> Sequence[str]:
    for name in ("sliding_window_cache", "qk_output", "kv_cache_bit_width"):
        if body.attribute(name, 0):
            raise Unsupported(f"the attribute {name} is not supported", "Export it without that")
    for name in ("k_quant_type", "v_quant_type"):
        body.node.choice(name, "NONE")
    for name in ("rotary_interleaved", "qk_norm_epsilon"):  # they count only with other things
        body.attribute(name, 0)
    for at in filter(body.has, (7, 8, 9)):
        body.value(at)
    return _Attention(body).results()


def _rotary_embedding(body: Body) -> str:
    """One position alone is that of the first token."""
    shape, ids = shape_of(body.value(0)), body.node.tensor(1, "int64")
    if body.attribute("is_packed_batching", 0) or body.attribute("scale", 1.0) != 1:
        raise Unsupported("it has a scale, or packed batches")
    if len(shape) not in (3, 4) or not is_fixed(shape[-1]):
        raise Invalid("its input should have three or four dimensions, and a fixed width")
    heads, stated = body.attribute("num_heads", 0), body.attribute("rotary_embedding_dim", 0)
    depth = shape[-1] // heads if heads else 2 * shape_of(body.value(2))[-1]
    depth = shape[-1] if len(shape) == 4 else depth
    pairs, is_mixed = _pairs(body, 2, 2 * shape[-1]), bool(body.attribute("interleaved", 0))
    pairs = stated // 2 or min(pairs, depth // 2)
    if not 0 < 2 * pairs <= depth or shape[-1] % depth or pairs > shape_of(body.value(2))[1]:
        raise Invalid(f"its heads of {depth} do not suit its width or its cosines")
    is_first = shape_of(ids) in ((), (1,))
    if not is_first:
        body.node.expect(1, (shape[0], shape[-2]))

    def element(index: Sequence[Any], x: Any, ids: Any, cos: Any, sin: Any) -> Any:
        *outer, column = index
        d, t = column % depth, outer[-1]
        at = ids(*[0] * len(ids.shape)) + t if is_first else ids(outer[0], t)
        turned = _rotated(
            lambda i: x(*outer, column - d + i),
            d,
            lambda i: (cos(at, i), sin(at, i)),
            pairs,
            is_mixed,
        )
        return _with_rest(turned, x(*index), d, pairs, depth)

    operands = body.value(0), ids, body.value(2), body.value(3)
    return body.add("Identity", body.node.compute(shape, element, *operands))


OPERATORS = {
    "GroupQueryAttention": defined(_group_query_attention),
    "RotaryEmbedding": defined(_rotary_embedding),
}
