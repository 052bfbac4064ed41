"""RNN, GRU and LSTM, as one loop for both directions.

The input's share of every gate is one product for all steps. In a step, the directions are the
batch of one product with the recurrent weights, and each gate is an expression over its result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from tensorize.frontend.onnx.bodies import Step, repeated
from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import Expr, Invalid, Node, Shape, Unsupported, Value, shape_of
from tensorize.frontend.onnx.ops.integer_products import integer_product
from tensorize.frontend.onnx.ops.movement import Span, sliced
from tensorize.frontend.onnx.ops.quantisation import dynamically_quantised, zero_point
from tensorize.frontend.onnx.ops.reductions import reduced
from tensorize.frontend.onnx.ops.tables import clipped
from tensorize.sizes import Extent, is_fixed
from tensorize.sizes.tir import to_expression
from tensorize.workarounds.activations import elu, softplus

_X, _W, _R, _BIAS, _LENGTHS, _HIDDEN, _CELL, _PEEPHOLES, _W_SCALE, _, _R_SCALE = range(11)
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
# Each with the defaults of its alpha and its beta, if it takes them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (lambda x: tirx.Select(x < 0, _like(0, x), x), ()),
    "tanh": (tirx.tanh, ()),
    "sigmoid": (tirx.sigmoid, ()),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1, 0)),
    "leakyrelu": (lambda x, alpha: tirx.Select(x < 0, alpha * x, x), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: tirx.Select(x > alpha, x, _like(0, x)), (1,)),
    "scaledtanh": (lambda x, alpha, beta: alpha * tirx.tanh(beta * x), (1, 1)),
    "hardsigmoid": (lambda x, alpha, beta: _between(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "elu": (elu, (1,)),
    "softsign": (lambda x: x / (tirx.abs(x) + _like(1, x)), ()),
    "softplus": (softplus, ()),
}


def _like(number: float, x: Any) -> Any:
    return tirx.const(number, str(x.ty.dtype))


def _between(x: Any, low: float, high: float) -> Any:
    bottom, top = _like(low, x), _like(high, x)
    return tirx.Select(x < bottom, bottom, tirx.Select(x > top, top, x))


class _Layer:
    """Inside it a tensor's axes are the step if any, the direction, the batch and the feature."""

    def __init__(self, node: Node, kind: str) -> None:
        self.node, self.kind, self.dtype = node, kind, node.work_type
        self.is_quantised = kind != node.operator
        if not all(node.has(at) and len(node.shape(at)) == 3 for at in (_X, _R)):
            raise Invalid("its X and R should have three dimensions")
        self.direction = node.choice("direction", "forward", "reverse", "bidirectional")
        self.passes, self.batch_first = (
            1 + (self.direction == "bidirectional"),
            node.attribute("layout", 0),
        )
        self.width = node.attribute("hidden_size", node.shape(_R)[2 - self.is_quantised])
        self.rows = self.width * _GATES[kind]
        self.steps, self.batch = node.shape(_X)[:2][:: -1 if self.batch_first else 1]
        for at, due in enumerate(self._shapes_due(), _W):
            node.expect(at, due)
        self.activations, self.clip = self._activations(), node.attribute("clip")
        self.resets_later = kind == "GRU" and node.attribute("linear_before_reset", 0)
        self.is_coupled = kind == "LSTM" and node.attribute("input_forget", 0)
        self.lengths = self._lengths()
        self._given_lengths = [] if self.lengths is None else [self.lengths]

    def _shapes_due(self) -> list[Shape]:
        passes, rows, width, batch = self.passes, self.rows, self.width, self.batch
        state = (batch, passes, width) if self.batch_first else (passes, batch, width)
        order = -1 if self.is_quantised else 1
        weights = [(passes, *(rows, n)[::order]) for n in (self.node.shape(_X)[2], width)]
        return [*weights, (passes, 2 * rows), (batch,), state, state, (passes, 3 * width)]

    def _activations(self) -> list[tuple[Any, ...]]:
        """For each of them in each direction, the function and its numbers."""
        count = len(usual := _USUAL[self.kind]) * self.passes
        names = (self.node.attribute("activations") or usual * 2)[:count]
        if len(names) < count or not {x.lower() for x in names} <= _ACTIVATIONS.keys():
            raise Unsupported(f"activations={names} is not supported", f"Name {count} of ONNX's")
        given = [iter(self.node.attribute(f"activation_{x}") or ()) for x in ("alpha", "beta")]
        listed = (_ACTIVATIONS[name.lower()] for name in names)
        return [(function, *map(next, given, defaults)) for function, defaults in listed]

    def _lengths(self) -> Expr | None:
        node, given = self.node, self.node.value(_LENGTHS)
        if given is None or (isinstance(given, np.ndarray) and np.all(given == self.steps)):
            return None
        lengths, steps = node.tensor(_LENGTHS, "int64"), to_expression(self.steps)
        faults = node.elementwise(lambda n: tirx.any(n < 0, n > steps).astype("int64"), lengths)
        wording = f"each of its sequence_lens to be from 0 to {self.steps}"
        node.needs.at_most(node.counted(reduced(node, te.sum, faults, [0])), 0, wording)
        return lengths

    def activated(self, number: int, direction: Any, x: Any, is_clipped: bool = True) -> Any:
        x = _between(x, -self.clip, self.clip) if self.clip and is_clipped else x
        own = dict.fromkeys(self.activations[number :: len(_USUAL[self.kind])])
        first, *other = (function(x, *(_like(n, x) for n in numbers)) for function, *numbers in own)
        return tirx.Select(direction == 0, first, *other) if other else first

    def time(self, direction: Any, step: Any, length: Any) -> Any:
        """Where a direction is at a step, and the reverse."""
        is_back = {"forward": 0, "reverse": 1, "bidirectional": direction}[self.direction]
        return step + is_back * (length - 1 - 2 * step)

    def product(self, node: Node, x: Expr, at: int, first: int = 0, gates: int = 0) -> Expr:
        """With W or R, or with some of R's gates. `x` may lack the axis of directions."""
        span = Span(first * self.width, gates * self.width or self.rows)
        if not self.is_quantised:
            weights = sliced(node, node.tensor(at, self.dtype), {1: span})
            return node.emit(relax.op.matmul(x, relax.op.permute_dims(weights, [0, 2, 1])))
        scale = _W_SCALE if at == _W else _R_SCALE
        scales, zeros = (
            None
            if table is None
            else node.reshape(table, (self.passes, 1, math.prod(shape_of(table)[1:])))
            for table in (node.value(scale), zero_point(node, scale + 1))
        )
        codes, step, zero = dynamically_quantised(node, x, kept=len(shape_of(x)) - 2)
        sums = integer_product(node, codes, node.tensor(at), zero, zeros)
        return node.emit(node.cast(sums, "float32") * (step * scales))

    def shares(self) -> Expr:
        """Of the input and the biases in every gate. With lengths, in the order of the steps."""
        node, (steps, batch, rows) = self.node, (self.steps, self.batch, self.rows)
        x = node.tensor(_X, self.dtype)
        x = node.emit(relax.op.permute_dims(x, [1, 0, 2])) if self.batch_first else x
        shares = self.product(node, node.reshape(x, (steps * batch, shape_of(x)[2])), _W)
        if node.has(_BIAS):

            def bias(index: Sequence[Any], given: Any) -> Any:
                own, other = given(index[0], index[2]), given(index[0], rows + index[2])
                is_held_back = index[2] >= (2 * self.width if self.resets_later else rows)
                return tirx.Select(is_held_back, own, own + other)

            shares = shares + node.compute(
                (self.passes, 1, rows), bias, node.tensor(_BIAS, self.dtype)
            )
        return self.reordered(node.reshape(shares, (self.passes, steps, batch, rows)), 1, False)

    def reordered(self, x: Expr, axis: int, is_result: bool) -> Expr:
        """From the order of time to that of the steps, or back, along one of the first two axes."""
        if self.lengths is None and not is_result:
            return x  # a step finds its own place

        def element(index: Sequence[Any], source: Any, *lengths: Any) -> Any:
            length = lengths[0](index[2]) if lengths else to_expression(self.steps)
            at = self.time(index[1 - axis], index[axis], length)
            at = clipped(at, 0, self.steps - 1) if lengths else at
            value = source(*index[:axis], at, *index[axis + 1 :])
            return tirx.Select(index[axis] < length, value, _like(0, value)) if lengths else value

        return self.node.compute(shape_of(x), element, x, *self._given_lengths)

    def initial(self, index: int) -> Expr:
        node = self.node
        if not node.has(index):
            shape = self.passes, self.batch, self.width
            return node.compute(shape, lambda _: tirx.const(0, self.dtype))
        state = node.tensor(index, self.dtype)
        return node.emit(relax.op.permute_dims(state, [1, 0, 2])) if self.batch_first else state

    def step(self, node: Node, shares: Expr, at: Extent, state: list[Value]) -> Step:
        def share(index: Sequence[Any], given: Any) -> Any:
            time = to_expression(at)
            time = self.time(index[0], time, self.steps) if self.lengths is None else time
            return given(index[0], time, *index[1:])

        def held(index: Sequence[Any], new: Any, old: Any, lengths: Any) -> Any:
            return tirx.Select(at < lengths(index[1]), new(*index), old(*index))

        own = node.compute((self.passes, self.batch, self.rows), share, shares)
        cells: dict[str, Any] = {"RNN": self._rnn, "GRU": self._gru, "LSTM": self._lstm}
        new = cells[self.kind](node, own, *state)
        if self.lengths is not None:
            pairs = zip(new, state, strict=True)
            new = [node.compute(shape_of(x), held, x, old, self.lengths) for x, old in pairs]
        return Step(new, new[:1] if node.wants(0) else ())

    def _gated(self, node: Node, formula: Callable[..., Any], *operands: Value) -> Expr:
        """`formula` takes the direction, and for each operand what reads one of its gates."""

        def element(index: Sequence[Any], *tensors: Any) -> Any:
            def reader(x: Any) -> Callable[..., Any]:
                outer = index[: len(x.shape) - 1]
                return lambda gate=0: x(*outer, gate * self.width + index[2])

            return formula(index[0], *map(reader, tensors))

        return node.compute((self.passes, self.batch, self.width), element, *operands)

    def _rnn(self, node: Node, share: Expr, hidden: Expr) -> list[Expr]:
        total = self.product(node, hidden, _R) + share
        return [self._gated(node, lambda d, x: self.activated(0, d, x()), total)]

    def _gru(self, node: Node, share: Expr, hidden: Expr) -> list[Expr]:
        act, gates = self.activated, 3 if self.resets_later else 2
        sums = self.product(node, hidden, _R, 0, gates)

        def gate(number: int, d: Any, x: Any, sums: Any) -> Any:
            return act(0, d, x(number) + sums(number))

        if self.resets_later:
            bias = node.tensor(_BIAS, self.dtype) if node.has(_BIAS) else None
            bias = np.zeros((self.passes, 2 * self.rows), self.dtype) if bias is None else bias
            last = self._gated(
                node, lambda d, x, s, b: gate(1, d, x, s) * (s(2) + b(5)), share, sums, bias
            )
        else:
            reset = self._gated(
                node, lambda d, x, s, h: gate(1, d, x, s) * h(), share, sums, hidden
            )
            last = self.product(node, reset, _R, 2, 1)

        def blended(d: Any, x: Any, sums: Any, last: Any, old: Any) -> Any:
            keep = gate(0, d, x, sums)
            return (_like(1, keep) - keep) * act(1, d, x(2) + last()) + keep * old()

        return [self._gated(node, blended, share, sums, last, hidden)]

    def _lstm(self, node: Node, share: Expr, hidden: Expr, cell: Expr) -> list[Expr]:
        act, totals = self.activated, node.emit(self.product(node, hidden, _R) + share)
        peepholes = [node.tensor(_PEEPHOLES, self.dtype)] if node.has(_PEEPHOLES) else []

        def gate(number: int, d: Any, total: Any, seen: Any, *peeps: Any) -> Any:
            return act(0, d, total(number) + peeps[0](number) * seen() if peeps else total(number))

        def remembered(d: Any, total: Any, old: Any, *peeps: Any) -> Any:
            enter = gate(0, d, total, old, *peeps)
            keep = _like(1, enter) - enter if self.is_coupled else gate(2, d, total, old, *peeps)
            return keep * old() + enter * act(1, d, total(3))

        def shown(d: Any, total: Any, new: Any, *peeps: Any) -> Any:
            return gate(1, d, total, new, *peeps) * act(2, d, new(), is_clipped=False)

        cell = self._gated(node, remembered, totals, cell, *peepholes)
        return [self._gated(node, shown, totals, cell, *peepholes), cell]

    def finished(self, state: Expr) -> Expr:
        """As in ONNX Runtime, a sequence with no steps leaves zeros."""

        def element(index: Sequence[Any], x: Any, *lengths: Any) -> Any:
            length = lengths[0](index[1]) if lengths else to_expression(self.steps)
            return tirx.Select(length > 0, x(*index), tirx.const(0, self.dtype))

        if self.lengths is not None or not is_fixed(self.steps):
            state = self.node.compute(shape_of(state), element, state, *self._given_lengths)
        return relax.op.permute_dims(state, [1, 0, 2]) if self.batch_first else state


def recurrent(node: Node, kind: str = "") -> tuple[Value, ...]:
    layer = _Layer(node, kind or node.operator)
    node.attribute("output_sequence")  # the outputs tell
    shares, initial = (
        layer.shares(),
        map(layer.initial, (_HIDDEN, _CELL)[: 1 + (layer.kind == "LSTM")]),
    )
    results = repeated(
        node, lambda *x: layer.step(x[0], shares, *x[1:]), list(initial), layer.steps
    )
    whole = layer.reordered(results.pop(), 0, True) if node.wants(0) else None
    if whole is not None and layer.batch_first:
        whole = relax.op.permute_dims(whole, [2, 0, 1, 3])
    made = whole, *(layer.finished(node.emit(x)) for x in results)
    return tuple(None if x is None else node.cast(x, node.dtype(_X)) for x in made)


OPERATORS = dict.fromkeys(("GRU", "LSTM", "RNN"), Operator(recurrent))
