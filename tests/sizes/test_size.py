import itertools
import math
import operator
import random

import numpy as np
import pytest

from tensorize.graph.evaluate import evaluate
from tensorize.sizes import NotFixedError, Symbol, largest, proven, typical, value_of
from tensorize.sizes.tir import to_extent
from tensorize.sizes.to_tir import variable_of
from tensorize.support.integers import ceil_div
from tensorize.tir.expressions import Axis, Bounds, ravel, substitute, unravel

BATCH, LENGTH, PAST = Symbol("batch"), Symbol("length", 1, 512, 128), Symbol("past", 0, typical=7)
B, S, P = BATCH.size, LENGTH.size, PAST.size
POINTS = [
    dict(zip((BATCH, LENGTH, PAST), x, strict=True))
    for x in itertools.product((1, 2, 3), (1, 2, 5), (0, 1, 4))
]


def test_it_never_passes_for_a_number():
    assert S != 128 and S % 16 != 0 and S and typical(S * 3 + P) == 391
    assert S >= 1 and S <= 512 and not S > 512 and S * 32 % 16 == 0
    for use in (int, float, range, lambda x: x > 1, lambda x: min(x, 64), lambda x: x / 2):
        with pytest.raises(NotFixedError, match=r"fixed length.*--shape length=128"):
            use(S)


def test_products_divide_exactly():
    assert B * S * 384 // (S * 32) == B * 12
    assert (S + P) * (S + P) * 4 // (S + P) == (S + P) * 4
    assert to_extent((ceil_div(S + P, 6) * B).__tvm_ffi_object__()) == ceil_div(S + P, 6) * B
    assert largest(ceil_div(S, 6)) == 86


def drawn(rng, depth):
    """A size, and the same as a function of numbers."""
    if depth == 0:
        leaf = rng.choice([B, S, P, rng.randint(-3, 12)])
        return leaf, lambda at: value_of(leaf, at)
    (a, f), (b, g) = drawn(rng, depth - 1), drawn(rng, rng.randrange(depth))
    name = rng.choice(["add", "sub", "mul", "floordiv", "mod"] if proven(b - 1) else ["add", "mul"])
    apply = getattr(operator, name)
    return apply(a, b), lambda at: apply(f(at), g(at))


def test_drawn_arithmetic_agrees_with_numbers_and_no_proof_is_false():
    rng = random.Random(0)
    for _ in range(1500):
        size, number = drawn(rng, 4)
        values = [number(at) for at in POINTS]
        assert [value_of(size, at) for at in POINTS] == values, size
        assert largest(size) >= max(values)
        assert not proven(size - min(values) - 1) and not proven(max(values) - 1 - size), size


def reshaped(shapes):
    """The first shape's axes, and an element's address after passing through the others."""
    axes = [Axis.new("i", n) for n in shapes[0]]
    at = ravel([x.var for x in axes], shapes[0])
    for shape in shapes[1:]:
        through = [Axis.new("j", n) for n in shape]
        point = unravel(at, through)
        at = ravel([point[x.var] for x in through], shape)
    return axes, at


def test_reshapes_cancel():
    for shapes in [
        ([B, S, 12, 32], [B, S, 384]),
        ([B * S, 384], [B, S, 12, 32], [B * S * 384]),
        ([B, 12, S, S + P], [B * 12, S, S + P], [B, 4, 3, S, S + P]),
    ]:
        axes, address = reshaped(shapes)
        text = str(Bounds(axes).simplify_index(address))
        assert "//" not in text and "%" not in text, text


def test_drawn_transpositions_keep_their_addresses():
    rng = random.Random(0)
    for _ in range(60):
        factors = [B, S, S + P, 2, 3, 4]
        shapes = []
        for _ in range(3):
            rng.shuffle(factors)
            cuts = [0, *sorted(rng.sample(range(1, 6), rng.randint(1, 3))), 6]
            shapes.append([math.prod(factors[a:b]) for a, b in itertools.pairwise(cuts)])
        axes, at = reshaped(shapes[:1])
        for shape in shapes[1:]:
            through = [Axis.new("j", n) for n in shape]
            point, order = unravel(at, through), rng.sample(through, len(through))
            at = ravel([point[x.var] for x in order], [x.extent for x in order])
        simple = Bounds(axes).simplify_index(at)
        for sizes in rng.sample(POINTS, 2):
            fixed = [Axis(x.var, value_of(x.extent, sizes)) for x in axes]
            numbers = {variable_of(symbol): n for symbol, n in sizes.items()}
            got, wanted = (evaluate(substitute(x, numbers), fixed, {}) for x in (simple, at))
            np.testing.assert_array_equal(got, wanted)
