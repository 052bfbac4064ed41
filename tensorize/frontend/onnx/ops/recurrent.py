"""RNN, GRU and LSTM, unrolled over their static length."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from tvm import relax

from tensorize.frontend.limits import check_nodes
from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import (
    Expr,
    Invalid,
    Node,
    Shape,
    Unsupported,
    Value,
    scalar,
    shape_of,
)
from tensorize.frontend.onnx.ops.movement import Span, picked, sliced

_NODES_IN_A_STEP = 20
_X, _W, _R, _BIAS, _LENGTHS, _HIDDEN, _CELL = range(7)
_ACTIVATIONS = {"Sigmoid": relax.op.sigmoid, "Tanh": relax.op.tanh, "Relu": relax.op.nn.relu}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


class _Pass:
    """One direction through the sequence. A state is the hidden tensor, and an LSTM's cell."""

    def __init__(self, node: Node, direction: int) -> None:
        self.node, self.direction = node, direction
        self.dtype, self.width = node.work_type, node.shape(_R)[2]
        count = len(_USUAL[node.operator])
        names = (node.attribute("activations") or _USUAL[node.operator] * 2)[direction * count :]
        if not set(names) <= set(_ACTIVATIONS):
            raise Unsupported(f"activations={names} is not supported", "Use Sigmoid, Tanh or Relu")
        self.activations: list[Callable[[Expr], Expr]] = [_ACTIVATIONS[x] for x in names[:count]]
        rows = node.shape(_R)[1]
        bias = self.own(_BIAS) if node.has(_BIAS) else np.zeros(2 * rows, self.dtype)
        self.input_bias = self.gates(bias, 0, rows // self.width)
        self.recurrent = self.transposed(_R)
        self.recurrent_bias = self.gates(bias, rows // self.width, 2 * rows // self.width)

    def own(self, index: int, axis: int = 0) -> Expr:
        """This direction's part of an input."""
        part = picked(self.node, self.node.value(index), axis, self.direction)
        return self.node.cast(part, self.dtype)

    def transposed(self, index: int) -> Expr:
        return self.node.emit(relax.op.permute_dims(self.own(index)))

    def gates(self, x: Value, start: int, stop: int) -> Expr:
        x = self.node.emit(x)
        span = Span(start * self.width, (stop - start) * self.width)
        return sliced(self.node, x, {len(shape_of(x)) - 1: span})

    def initial(self, index: int, batch: int) -> Expr:
        if self.node.has(index):
            return self.own(index, self.node.attribute("layout", 0))
        return self.node.emit(np.zeros((batch, self.width), self.dtype))

    def step(self, x: Expr, state: Sequence[Expr]) -> list[Expr]:
        """`x` is the input's share of every gate."""
        hidden, (f, *others) = state[0], self.activations
        if self.node.operator == "GRU":
            return [self._gru(x, hidden)]
        total = self.node.emit(x + relax.op.matmul(hidden, self.recurrent) + self.recurrent_bias)
        if self.node.operator == "RNN":
            return [f(total)]
        enter, leave, keep, new = (self.gates(total, n, n + 1) for n in range(4))
        cell = self.node.emit(f(keep) * state[1] + f(enter) * others[0](new))
        return [f(leave) * others[1](cell), cell]

    def _gru(self, x: Expr, hidden: Expr) -> Expr:
        f, g = self.activations

        def recurrence(h: Expr, start: int, stop: int) -> Expr:
            product = relax.op.matmul(h, self.gates(self.recurrent, start, stop))
            return product + self.gates(self.recurrent_bias, start, stop)

        both = self.node.emit(f(self.gates(x, 0, 2) + recurrence(hidden, 0, 2)))
        keep, reset = self.gates(both, 0, 1), self.gates(both, 1, 2)
        if self.node.attribute("linear_before_reset"):
            carried = reset * recurrence(hidden, 2, 3)
        else:
            carried = recurrence(reset * hidden, 2, 3)
        return (scalar(1, self.dtype) - keep) * g(self.gates(x, 2, 3) + carried) + keep * hidden

    def run(self, x: Expr, backwards: bool) -> list[Expr]:
        """The hidden tensors of all steps, then the last state."""
        node, (steps, batch, _) = self.node, shape_of(x)
        check_nodes(f"A layer of {steps:,} steps ({node.operator})", steps * _NODES_IN_A_STEP)
        shares = node.emit(relax.op.matmul(x, self.transposed(_W)) + self.input_bias)
        state = [self.initial(i, batch) for i in (_HIDDEN, _CELL)[: 1 + (node.operator == "LSTM")]]
        hidden = {}
        for t in reversed(range(steps)) if backwards else range(steps):
            state = [node.emit(part) for part in self.step(picked(node, shares, 0, t), state)]
            hidden[t] = state[0]
        return [relax.op.stack([hidden[t] for t in range(steps)]), *state]


def _shapes_due(node: Node) -> list[Shape]:
    """For the inputs after the first."""
    if not all(node.has(at) and len(node.shape(at)) == 3 for at in (_X, _R)):
        raise Invalid("its X and R should have three dimensions")
    x, batch_first = node.shape(_X), node.attribute("layout", 0)
    width = node.attribute("hidden_size", node.shape(_R)[2])
    passes = 1 + (node.attribute("direction") == "bidirectional")
    rows, batch = width * _GATES[node.operator], x[not batch_first]
    state = (batch, passes, width) if batch_first else (passes, batch, width)
    return [(passes, rows, x[2]), (passes, rows, width), (passes, 2 * rows), (batch,), state, state]


def _recurrent(node: Node) -> tuple[Expr, ...]:
    for at, due in enumerate(_shapes_due(node), _W):
        node.expect(at, due)
    batch_first, dtype = node.attribute("layout", 0), node.dtype(_X)
    node.attribute("output_sequence")  # the outputs tell
    x = node.tensor(_X, node.work_type)
    x = node.emit(relax.op.permute_dims(x, [1, 0, 2])) if batch_first else x
    if node.has(_LENGTHS) and (node.constant(_LENGTHS) != shape_of(x)[0]).any():
        raise Unsupported("its sequences differ in length", "Export it without sequence_lens")
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    orders = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    passes = [_Pass(node, number).run(x, backwards) for number, backwards in enumerate(orders)]
    sequences, *states = zip(*passes, strict=True)
    whole = relax.op.stack(list(sequences), 1)
    whole = relax.op.permute_dims(whole, [2, 0, 1, 3]) if batch_first else whole
    last = [relax.op.stack(list(state), batch_first) for state in states]
    return tuple(node.cast(result, dtype) for result in (whole, *last))


OPERATORS = dict.fromkeys(("GRU", "LSTM", "RNN"), Operator(_recurrent))
