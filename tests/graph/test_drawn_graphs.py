"""Drawn chains of operators, to meet every mix of folding, fusion and layouts, against NumPy."""

import math
import random

import numpy as np
import pytest
from support.small_models import floats, run
from tvm import relax
from tvm.relax import op


def windows(x, size, stride, pad, fill):
    x = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)], constant_values=fill)
    view = np.lib.stride_tricks.sliding_window_view(x, (size, size), (2, 3))
    return view[:, :, ::stride, ::stride]


class Steps:
    """Each takes a variable and its value, and gives a new pair, or None if it does not fit."""

    def __init__(self, seed):
        self.random, self.seen = random.Random(seed), []

    def weight(self, *shape):
        return floats(*shape, seed=self.random.randrange(1000)) / np.float32(math.sqrt(shape[-1]))

    def axis(self, x):
        return self.random.randrange(x.ndim)

    def bias(self, v, x):
        w = self.weight(*(n if self.random.random() < 0.5 else 1 for n in x.shape))
        return op.add(v, relax.const(w)), x + w

    def relu(self, v, x):
        return op.nn.relu(v), np.maximum(x, 0)

    def gated(self, v, x):
        return op.multiply(v, op.tanh(v)), x * np.tanh(x)

    def residual(self, v, x):
        other, y = self.random.choice([pair for pair in self.seen if pair[1].shape == x.shape])
        return op.subtract(op.add(v, v), other), 2 * x - y

    def transpose(self, v, x):
        order = self.random.sample(range(x.ndim), x.ndim)
        return op.permute_dims(v, order), x.transpose(order)

    def reshape(self, v, x):
        shape, rest = [], x.size
        for _ in range(self.random.randint(1, 3)):
            shape.append(self.random.choice([n for n in range(1, 40) if rest % n == 0]))
            rest //= shape[-1]
        return op.reshape(v, [*shape, rest]), x.reshape(*shape, rest)

    def slice(self, v, x):
        axis, step = self.axis(x), self.random.choice([1, 2])
        start, end = self.random.randrange(x.shape[axis]) // 2, x.shape[axis]
        return op.strided_slice(v, [axis], [start], [end], [step]), x.take(
            range(start, end, step), axis
        )

    def flip(self, v, x):
        axis = self.axis(x)
        return op.flip(v, axis), np.flip(x, axis)

    def pad(self, v, x):
        widths = [(self.random.randint(0, 1), self.random.randint(0, 1)) for _ in x.shape]
        flat = [n for pair in widths for n in pair]
        return op.nn.pad(v, flat, pad_value=0.5), np.pad(x, widths, constant_values=0.5)

    def concat(self, v, x):
        axis = self.axis(x)
        return op.concat([v, op.abs(v)], axis), np.concatenate([x, abs(x)], axis)

    def softmax(self, v, x):
        axis = self.random.choice([-1, self.axis(x)])
        e = np.exp(x - x.max(axis, keepdims=True))
        return op.nn.softmax(v, axis), e / e.sum(axis, keepdims=True)

    def centre(self, v, x):
        axes = sorted({self.axis(x), self.random.choice([x.ndim - 1, self.axis(x)])})
        return op.subtract(v, op.mean(v, axes, True)), x - x.mean(tuple(axes), keepdims=True)

    def largest(self, v, x):
        axis = self.axis(x)
        return op.max(v, axis, True), x.max(axis, keepdims=True)

    def matmul(self, v, x):
        w = self.weight(self.random.choice([1, 3, 16, 40]), x.shape[-1])
        return op.matmul(v, op.permute_dims(relax.const(w))), x @ w.T

    def gram(self, v, x):
        if x.shape[-2] < 70:
            order = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
            return op.tanh(op.matmul(v, op.permute_dims(v, order))), np.tanh(x @ x.transpose(order))

    def conv(self, v, x):
        if x.ndim == 4:
            size, stride = self.random.choice([1, 3]), self.random.choice([1, 1, 2])
            groups = self.random.choice(
                [1, 1, *(n for n in (2, x.shape[1]) if x.shape[1] % n == 0)]
            )
            each, taken = self.random.choice([1, 4, 19]) if groups < 5 else 1, x.shape[1] // groups
            w = self.weight(groups * each, taken * size * size).reshape(-1, taken, size, size)
            seen = windows(x, size, stride, size // 2, 0)
            seen = seen.reshape(len(x), groups, taken, *seen.shape[2:])
            y = np.einsum("ngcyxrs,gfcrs->ngfyx", seen, w.reshape(groups, each, *w.shape[1:]))
            call = op.nn.conv2d(v, relax.const(w), stride, size // 2, groups=groups)
            return call, y.reshape(len(x), -1, *y.shape[3:])

    def pool(self, v, x):
        if x.ndim == 4:
            return op.nn.max_pool2d(v, 3, 2, 1), windows(x, 3, 2, 1, -np.inf).max((4, 5))


STEPS = [name for name in vars(Steps) if name not in ("weight", "axis") and name[0] != "_"]
STEPS += ["conv", "conv", "matmul"]


def check_one(seed):
    steps = Steps(seed)
    draw = steps.random.choice
    start = floats(draw([1, 2]), draw([3, 8, 20]), draw([5, 12]), draw([7, 16, 33]))

    def body(builder, v):
        steps.seen.append((v, start.astype("float64")))
        for _ in range(steps.random.randint(2, 9)):
            made = getattr(steps, draw(STEPS))(*steps.seen[-1])
            if made and made[1].size < 100_000:
                steps.seen.append((builder.emit(made[0]), made[1]))
        return op.negative(steps.seen[-1][0])

    got, wanted = run(body, {"x": start}), -steps.seen[-1][1]
    np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-4 * max(1, abs(wanted).max()))


@pytest.mark.parametrize("seed", range(60))
def test_drawn_graph_equals_numpy(seed):
    check_one(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60, 400))
def test_more_drawn_graphs_equal_numpy(seed):
    check_one(seed)
