"""One contraction, written in many ways, gets one match and one answer on every family."""

import functools
import random

import numpy as np
import pytest
from support.every_family import FAMILIES, MORE_CHIPS, Case, assert_exact
from support.onnx_graphs import model, node
from support.small_models import roles, small_integers
from tvm import relax, te
from tvm.relax import op
from tvm.script import tirx as T

import tensorize

SCALE = -4


class Rewriter:
    """Draws `out[b,m,n] = SCALE * s[n] * sum(A[b,m,k,l] * B[b,n,k,l])`, and ways to write it."""

    def __init__(self, seed, dtype):
        self.random, self.dtype = random.Random(seed), dtype
        self.wide = "int32" if "int" in dtype else "float32"
        choices = {"b": [1, 2, 3], "m": [5, 16, 19], "n": [7, 17, 32], "k": [3, 8], "l": [1, 4, 7]}
        self.sizes = {name: self.random.choice(among) for name, among in choices.items()}
        self.is_gram = self.random.random() < 0.25
        self.sizes["n"] = self.sizes["m"] if self.is_gram else self.sizes["n"]
        self.a = small_integers(self.shape("bmkl"), dtype, seed)
        self.b = self.a if self.is_gram else small_integers(self.shape("bnkl"), dtype, seed + 1)
        self.s = small_integers(self.shape("n"), self.wide, seed + 2)
        a, b, s = (x.astype("float64") for x in (self.a, self.b, self.s))
        self.expected = SCALE * np.einsum("bmkl,bnkl,n->bmn", a, b, s)

    def shape(self, names):
        return [self.sizes[name] for name in names]

    def shuffled(self, items):
        return self.random.sample(list(items), len(items))

    def associated(self, factors, multiply):
        """The product in some order, with some brackets."""
        factors = self.shuffled(factors)
        while len(factors) > 1:
            at = self.random.randrange(len(factors) - 1)
            factors[at : at + 2] = [multiply(*factors[at : at + 2])]
        return factors[0]

    def case(self, style):
        """Each operand is stored with its axes in any order."""
        orders = [self.shuffled(range(4)) for _ in range(1 if self.is_gram else 2)]
        stored = [x.transpose(order) for x, order in zip((self.a, self.b), orders, strict=False)]
        seed = self.random.random()

        def body(builder, s, *operands):
            self.random.seed(seed)
            pairs = zip(operands, orders, strict=True)
            a, *b = (builder.emit(op.permute_dims(x, np.argsort(y).tolist())) for x, y in pairs)
            return style(self, builder, a, *(b or [a]), s)

        name = f"{style.__name__} of {self.dtype} {self.sizes}"
        return Case(name, body, [self.s, *stored], self.expected)

    def spread(self, x, names, order):
        """With an axis, of extent 1 if it has none, for each name in `order`."""
        x = op.permute_dims(x, [names.index(name) for name in order if name in names])
        return op.reshape(x, [self.sizes[name] if name in names else 1 for name in order])

    def scale(self):
        return relax.const(SCALE, self.wide)

    def finished(self, total, order, *factors):
        total = op.permute_dims(total, [[x for x in order if x in "bmn"].index(y) for y in "bmn"])
        return self.associated([total, *factors], op.multiply)

    def matmul(self, builder, a, b, *factors):
        k = self.sizes["k"] * self.sizes["l"]
        a, b = (op.reshape(x, [*self.shape("b" + y), k]) for x, y in ((a, "m"), (b, "n")))
        (a, first), (b, second) = self.shuffled([(a, "m"), (b, "n")])
        total = op.matmul(a, op.permute_dims(b, [0, 2, 1]), self.wide)
        return self.finished(total, "b" + first + second, *factors)

    def matmul_then_scaled(self, builder, a, b, s):
        return self.matmul(builder, a, b, s, self.scale())

    def matmul_of_scaled_operands(self, builder, a, b, s):
        a = op.multiply(op.astype(a, self.wide), self.scale())
        b = op.multiply(self.spread(s, "n", "bnkl"), op.astype(b, self.wide))
        return self.matmul(builder, a, b)

    def loops(self, builder, a, b, s):
        def compute(a, b, s):
            reducing = {x: te.reduce_axis((0, self.sizes[x]), x) for x in self.shuffled("kl")}
            k, l = reducing["k"], reducing["l"]  # noqa: E741

            def element(*at):
                i, m, n = (at[order.index(name)] for name in "bmn")
                factors = [a[i, m, k, l].astype(self.wide), b[i, n, k, l].astype(self.wide), s[n]]
                term = self.associated([*factors, te.const(SCALE, self.wide)], lambda x, y: x * y)
                return te.sum(term, list(reducing.values()))

            return te.compute(self.shape(order), element)

        order = self.shuffled("bmn")
        return self.finished(builder.emit_te(compute, a, b, s), order)

    def broadcast(self, builder, a, b, s):
        order = self.shuffled("bmnkl")
        a, b = (
            self.spread(op.astype(x, self.wide), y, order) for x, y in ((a, "bmkl"), (b, "bnkl"))
        )
        terms = self.associated([a, b, self.spread(s, "n", order), self.scale()], op.multiply)
        return self.finished(op.sum(terms, [order.index(name) for name in "kl"]), order)

    def broadcast_in_the_operands_type(self, builder, a, b, s):
        """Bytes would wrap, which is another sum."""
        order, dtype = self.shuffled("bmnkl"), self.wide if "int" in self.dtype else self.dtype
        a, b = (self.spread(op.astype(x, dtype), y, order) for x, y in ((a, "bmkl"), (b, "bnkl")))
        terms = op.astype(self.associated([a, b], op.multiply), self.wide)
        total = op.sum(op.negative(terms), [order.index(name) for name in "kl"])
        return self.finished(total, order, op.negative(s), self.scale())

    STYLES = (
        matmul_then_scaled,
        matmul_of_scaled_operands,
        loops,
        broadcast,
        broadcast_in_the_operands_type,
    )


def match_of(blocks):
    (block,) = blocks
    extents = roles(block)
    shape = extents["batch"], sorted([extents["m"], extents["n"]]), extents["k"]
    return block.status, block.instruction, block.macs, shape


@functools.cache
def drawn(seed):
    rewriter = Rewriter(seed, ("bfloat16", "int8")[seed % 2])
    return [rewriter.case(style) for style in Rewriter.STYLES]


def assert_one_match(cases, target):
    first, *others = (match_of(case.blocks(target)) for case in cases)
    assert first[0] == "matched"
    for case, match in zip(cases[1:], others, strict=True):
        assert match == first, case.name


@pytest.mark.parametrize("target", FAMILIES)
def test_equivalent_forms_match_alike_and_agree(target):
    seed = list(FAMILIES).index(target)
    assert_one_match(drawn(seed), target)
    assert_one_match(drawn(seed + 1), target)
    assert_exact(drawn(seed), target)


@pytest.mark.slow
@pytest.mark.parametrize("target", [*FAMILIES, *MORE_CHIPS])
def test_more_equivalent_forms(target):
    first = 10 + 2 * [*FAMILIES, *MORE_CHIPS].index(target)
    for seed in range(first, first + 4):
        assert_one_match(drawn(seed), target)
    assert_exact(drawn(first) + drawn(first + 1), target)


@T.prim_func(s_tir=True)
def scaled_loops(
    A: T.Buffer((24, 40), "int8"), B: T.Buffer((32, 40), "int8"), out: T.Buffer((24, 32), "int32")
):
    for j, i in T.grid(32, 24):
        out[i, j] = 0
        for k in range(40):
            out[i, j] += T.int32(B[j, k]) * (3 * T.int32(A[i, k]))


def test_every_front_end_gets_the_same_match():
    inputs = {"A": small_integers((24, 40), "int8"), "B": small_integers((32, 40), "int8", 1)}
    widened = [node("Cast", x, x.lower(), to=6) for x in "AB"]
    constants = {"three": np.int32(3), "one": np.array([1]), "two": np.array([2])}
    graphs = [
        [node("Einsum", "b three a", "out", equation="jk,,ik->ij")],
        [
            node("Unsqueeze", "a one", "rows"),
            node("Mul", "three b", "columns"),
            node("Mul", "rows columns", "terms"),
            node("ReduceSum", "terms two", "out", keepdims=0),
        ],
    ]
    sized = {"sizes": "i=24,j=32,k=40", "dtype": "int8"}
    forms = [("out[i,j] += A[i,k] * 3 * B[j,k]", sized), (scaled_loops, {})]
    forms += [(model(widened + nodes, inputs, constants, "out"), {}) for nodes in graphs]
    for target in FAMILIES:
        matches = [match_of(tensorize.check(x, target, **options).blocks) for x, options in forms]
        assert matches == [("matched", matches[0][1], 24 * 32 * 40, (1, [24, 32], 40))] * len(forms)
    for form, options in forms:
        got = tensorize.compile(form, **options).run(inputs)["out"]
        np.testing.assert_array_equal(got, 3 * inputs["A"].astype(int) @ inputs["B"].T)
