"""Longer products, sums of products, and what must be left as it is written."""

import itertools
import math
import random

import numpy as np
import pytest
from support.every_family import Case, assert_exact
from support.onnx_graphs import floats, single
from support.small_models import prepare, relax_model, small_integers
from tvm import relax, te
from tvm.relax import op

import tensorize

CHIP = "x86:sapphirerapids"


def blocks(text, **sizes):
    return tensorize.check(text, "x86:avx2", sizes=sizes).blocks


def test_a_chain_is_multiplied_from_its_narrow_end():
    first, second = blocks("ik,kj,j->i", i=100, k=100, j=100)
    assert [(x.source, x.macs) for x in (first, second)] == [("out.1", 100**2), ("out", 100**2)]


def test_the_order_is_better_than_cheapest_pair_first():
    """The cheapest pair is the middle one, and starting there takes 1.6 times the work."""
    found = blocks("ab,bc,cd,de->ae", a=1000, b=100, c=10, d=90, e=1000)
    assert sum(x.macs for x in found) == 1000 * 100 * 10 + 10 * 90 * 1000 + 1000 * 10 * 1000


def test_a_very_long_chain_is_still_ordered():
    names = "abcdefghijklmn"
    text = ",".join(map("".join, itertools.pairwise(names))) + "->an"
    found = blocks(text, **dict.fromkeys(names, 64) | {"n": 2})
    assert [x.macs for x in found] == [64 * 64 * 2] * 12


def test_an_exemption_covers_every_step_of_its_product():
    options = {"sizes": dict.fromkeys("abcd", 32), "precision": "bf16"}
    for glob, expected in (("out", [False, False]), ("out.1", [False, True])):
        report = tensorize.check("ab,bc,cd->ad", CHIP, keep_precision=glob, **options)
        assert [x.status == "matched" for x in report.blocks] == expected


def test_the_steps_of_an_einsum_node_keep_its_name():
    model, _ = single("Einsum", *[floats(8, 8)] * 3, equation="ab,bc,cd->ad")
    assert [x.source for x in tensorize.check(model).blocks] == ["Einsum_y0"] * 2


def drawn_einsum(seed):
    draw = random.Random(seed)
    sizes = {name: draw.choice([1, 2, 3, 5, 17]) for name in "abcde"}
    terms = [draw.choices("abcde", k=draw.randint(0, 3)) for _ in range(draw.randint(3, 5))]
    used = sorted({name for term in terms for name in term})
    kept = draw.sample(used, draw.randint(0, min(3, len(used))))
    dtype, wide = draw.choice([("float64", "float64"), ("int8", "int32")])
    arrays = [small_integers([sizes[x] for x in term], dtype, at) for at, term in enumerate(terms)]
    is_fixed = [at > 0 and draw.random() < 0.3 for at in range(len(terms))]

    def compute(*tensors):
        summed = {x: te.reduce_axis((0, sizes[x]), x) for x in used if x not in kept}

        def element(*at):
            value = dict(zip(kept, at, strict=True)) | summed
            pairs = zip(tensors, terms, strict=True)
            first, *others = (x(*map(value.get, term)).astype(wide) for x, term in pairs)
            term = math.prod(others, start=first)
            return te.sum(term, list(summed.values())) if summed else term

        return te.compute([sizes[x] for x in kept], element)

    def body(builder, *variables):
        given, pairs = iter(variables), zip(arrays, is_fixed, strict=True)
        return builder.emit_te(compute, *(relax.const(x) if y else next(given) for x, y in pairs))

    text = ",".join(map("".join, terms)) + "->" + "".join(kept)
    inputs = [x for x, fixed in zip(arrays, is_fixed, strict=True) if not fixed]
    return Case(
        f"{text} {sizes}", body, inputs, np.einsum(text, *(x.astype(float) for x in arrays))
    )


@pytest.mark.parametrize(
    "seeds", [range(25), pytest.param(range(25, 200), marks=pytest.mark.slow)], ids=str
)
def test_drawn_einsums_of_many_operands(seeds):
    assert_exact(list(map(drawn_einsum, seeds)), "host")


def rows_and_columns(dtype, high=5):
    draw = np.random.default_rng(0)
    return [draw.integers(0, high, shape).astype(dtype) for shape in ((20, 1, 24), (1, 18, 24))]


def summed(name, term, expected, dtype, high=5):
    a, b = rows_and_columns(dtype, high)
    return Case(name, lambda _, a, b: op.sum(term(a, b), -1), [a, b], expected(a, b))


def test_a_rounding_or_a_wrap_that_changes_the_sum_is_kept():
    def wide(x):
        return op.astype(x, "int32")

    cases = [
        summed(
            "bytes wrap before they are widened",
            lambda a, b: wide(a * b),
            lambda a, b: (a * b).astype("int32").sum(-1),
            "int8",
            high=100,
        ),
        summed(
            "a difference of bytes wraps",
            lambda a, b: wide(a - b) * wide(a - b),
            lambda a, b: ((a - b).astype("int32") ** 2).sum(-1),
            "uint8",
        ),
        summed(
            "float32 products are rounded on purpose",
            lambda a, b: op.astype(op.astype(a * b, "float16"), "float32"),
            lambda a, b: (a * b).astype("float16").astype(float).sum(-1),
            "float32",
            high=200,
        ),
        summed(
            "products are cut to whole numbers",
            lambda a, b: wide(a * b * relax.const(0.25)),
            lambda a, b: (a * b // 4).sum(-1),
            "float32",
        ),
    ]
    for case in cases:
        assert "matched" not in [x.status for x in case.blocks(CHIP, precision="bf16")], case.name
    assert_exact(cases, "host")


def test_what_is_exact_in_another_form_is_rewritten():
    def squared_difference(a, b):
        difference = op.astype(a, "int32") - op.astype(b, "int32")
        return difference * difference

    cases = [
        summed(
            "bytes that stay bytes wrap alike",
            op.multiply,
            lambda a, b: (a * b).sum(-1, "int8"),
            "int8",
            high=100,
        ),
        summed(
            "the distance of integers",
            squared_difference,
            lambda a, b: ((a.astype(int) - b) ** 2).sum(-1),
            "uint8",
            high=256,
        ),
        summed(
            "a divisor",
            lambda a, b: a * b / relax.const(4.0),
            lambda a, b: (a * b).sum(-1) / 4,
            "float32",
        ),
        summed(
            "a divisor that changes with the sum's index",
            lambda a, b: a * b / relax.const(np.resize(np.float32([1, 2, 4]), 24)),
            lambda a, b: (a * b / np.resize([1, 2, 4], 24)).sum(-1),
            "float32",
        ),
    ]
    for case in cases:
        (block,) = case.blocks(CHIP, precision="bf16")
        assert (block.status, block.macs) == ("matched", 20 * 18 * 24), case.name
    assert_exact(cases, "host")


def test_a_sum_of_products_is_one_contraction_for_each():
    case = summed(
        "complex",
        lambda a, b: a * b - op.abs(a) * op.flip(b, -1),
        lambda a, b: (a * b - abs(a) * b[..., ::-1]).sum(-1),
        "float32",
    )
    assert [x.status for x in case.blocks("x86:avx2")] == ["matched"] * 2
    assert_exact([case], "host")


def test_the_broadcast_product_is_never_stored():
    a, b = rows_and_columns("float32")
    model = relax_model(lambda _, a, b: op.nn.relu(op.mean(a * b, -1)), {"a": a, "b": b})
    (kernel,) = prepare(model, "x86:avx2").kernels
    assert kernel.mapping.roles.macs == 20 * 18 * 24


def test_a_product_that_is_also_a_result_is_still_written():
    a, b = rows_and_columns("float32")

    def body(builder, a, b):
        terms = builder.emit(a * b)
        return terms + op.sum(terms, -1, keepdims=True)

    assert_exact([Case("both", body, [a, b], a * b + (a * b).sum(-1, keepdims=True))], "host")
