"""Damaged spellings of good input: each is taken, or refused with a TensorizeError."""

import random
import re

import numpy as np
import pytest
from support.onnx_graphs import model, node

import tensorize
from tensorize.frontend.expression.syntax import parse
from tensorize.frontend.load import load_workload
from tensorize.frontend.options import parse_dtypes, parse_shapes, parse_sizes
from tensorize.graph.policy import Policy
from tensorize.targets.parse import parse_target

PIECES = [
    *"[](){},.;:=+-*/%<>@#$&|~!?'\"\\ \t\n\0_xXijkmnAB0129",
    *["->", "+=", "//", "..", "...", "**", "1e999", "1j", "1.5", "0x10", "-1", "True", "None"],
    *["lambda", "if", "9" * 12, "9" * 19, "9" * 5000, "(" * 300, "-" * 3000, "a" * 300, "*2" * 40],
    *["é", "²", "٣", "→", "\ufeff", "\ud800", "\x1b[2J", "\u202e", "\x1c"],
]
EXPRESSIONS = [
    "O[n,f,y] += I[n,f//2*2+c,2*y+r] * W[f,c,r]",
    "C[i,j] += -2 * A[i,k] * B[k,(j+1)%3] * S[]",
    "bqd,bkd->bqk",
    "ii,ij,j",
]
SHAPES = ["X=2x8", "rows=2", "rows=1..4", "X=(2, 8),rows=2", "X=2,8 rows=2"]
TARGETS = [
    *["host", "x86:avx2", "cuda:sm_80", "a100", "rocm:gfx942", "intel:pvc", "aarch64:sme2"],
    *["nvidia/nvidia-a100", "llvm -mcpu=znver4 -mattr=+avx2,-fma", "cuda -arch=sm_80"],
    *["llvm -mtriple=aarch64-linux-gnu -mattr=+sme", "rocm -mcpu=gfx90a", "opencl -device=pvc"],
    '{"kind": "llvm", "mcpu": "skylake", "mattr": ["+avx2"]}',
    '{"kind": "cuda", "arch": "sm_80"}',
]
ODD_VALUES = [None, True, -1, 2.5, 10**40, b"x", [], [[]], {}, {1: 2}, object(), np.ones((2, 2))]
ODD_VALUES += [np.array(2), np.array(2.5), float("nan"), [None], ("a", 1), "", int]


def damaged(texts, count):
    rng = random.Random(count)
    for _ in range(count):
        words = re.findall(r"\w+|.", rng.choice(texts))
        for _ in range(rng.choice((1, 1, 2, 4))):
            at = rng.randrange(len(words) + 1)
            new = rng.choice([[], [rng.choice(PIECES)], rng.choices(words or PIECES)])
            words[at : at + rng.choice((0, 1, 1))] = new
        yield "".join(words)


def taken(function, values):
    """How many of the values it takes. Any other kind of error fails the test."""
    count, escaped = 0, {}
    for value in values:
        try:
            function(value)
            count += 1
        except tensorize.TensorizeError:
            pass
        except Exception as error:
            escaped.setdefault(repr(error)[:70], ascii(value)[:150])
    assert not escaped, "\n".join(f"{value}: {error}" for error, value in escaped.items())
    return count


def with_sizes(function):
    def call(text):
        try:
            variables = parse(text).variables
        except tensorize.TensorizeError:
            variables = "i"
        rng = random.Random(len(text))
        function(text, sizes={name: rng.choice((0, 1, 1, 2, 3, 3, 5, 10**6)) for name in variables})

    return call


@pytest.mark.parametrize("count", [1500, pytest.param(12000, marks=pytest.mark.slow)])
def test_expressions(count):
    assert count // 20 < taken(with_sizes(load_workload), damaged(EXPRESSIONS, count)) < count // 2
    assert taken(with_sizes(tensorize.check), damaged(EXPRESSIONS, count // 10)) > count // 200


@pytest.mark.parametrize("count", [1000, pytest.param(10000, marks=pytest.mark.slow)])
def test_shapes_sizes_and_types(count):
    proto = model([node("Relu", "X")], {"X": ["rows", 8]})

    def load(shapes):
        load_workload(proto, shapes=shapes, assume=True)

    def load_einsum(sizes):
        load_workload("ik,kj", sizes=sizes)

    assert taken(load, damaged(SHAPES, count)) > count // 20
    assert taken(load_einsum, damaged(["i=2,j=3,k=4", "i=2 j=3 k=4"], count)) > count // 50
    types = damaged(["A=uint8,B=int8", "torch.float16"], count)
    assert taken(lambda text: parse_dtypes(text, "AB"), types) > count // 50


@pytest.mark.parametrize("count", [1500, pytest.param(15000, marks=pytest.mark.slow)])
def test_targets(count):
    assert count // 20 < taken(parse_target, damaged(TARGETS, count)) < count // 2


def test_values_of_other_types():
    named = [{"X": value} for value in ODD_VALUES] + [{"X": [value]} for value in ODD_VALUES]
    for function in (
        parse_sizes,
        parse_shapes,
        lambda value: parse_dtypes(value, "X"),
        load_workload,
        Policy.parse,
        lambda value: tensorize.check("i,i", sizes="i=2", instruction=value),
    ):
        assert taken(function, ODD_VALUES + named) < len(ODD_VALUES + named)
    targets = [
        {"kind": kind, key: value}
        for kind in ("llvm", "cuda", "rocm", "opencl")
        for key in ("kind", "mcpu", "mattr", "mtriple", "arch", "device")
        for value in ODD_VALUES
    ]
    assert taken(parse_target, ODD_VALUES + targets) < len(targets)
