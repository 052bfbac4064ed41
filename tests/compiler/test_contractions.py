"""Drawn contractions, compiled with drawn configurations, against NumPy."""

import math
import string
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.small_models import prepare, relax_model, run_program, small_integers
from tvm import relax, te

from tensorize.graph.policy import Policy

TYPES = [
    ("float32", "float32", "float32"),
    ("float32", "float32", "float32"),
    ("float16", "float16", "float32"),
    ("bfloat16", "bfloat16", "float32"),
    ("float64", "float64", "float64"),
    ("uint8", "int8", "int32"),
    ("int8", "uint8", "int32"),
    ("int8", "int8", "int32"),
    ("uint8", "uint8", "int32"),
    ("int32", "int32", "int32"),
    ("float32", "int8", "float32"),
]
TARGETS = ["host", "host", "x86:avx2", "x86:alderlake", "x86:znver4", "x86:sapphirerapids"]
EXTENTS = [1, 2, 3, 5, 7, 8, 13, 16, 31, 32, 33, 67, 130]
MOST_POINTS = 1 << 21


@dataclass
class Contraction:
    extents: dict
    # For each dimension of an operand, the factor of each index in it.
    a: list
    b: list
    out: list
    # A is read as if it had this many zeros before and after each compound dimension.
    padding: int
    types: tuple
    constant: str
    bias: bool

    def shape(self, operand, padding=0):
        return tuple(
            sum(step * (self.extents[i] - 1) for i, step in dimension.items())
            + 1
            - (2 * padding if len(dimension) > 1 else 0)
            for dimension in operand
        )


@st.composite
def contractions(draw):
    names = iter(string.ascii_lowercase)
    counts = {"batch": [0, 0, 1, 2], "m": [1, 1, 2, 0], "n": [1, 1, 2, 0], "k": [1, 1, 2, 3]}
    of = {
        role: [next(names) for _ in range(draw(st.sampled_from(n)))] for role, n in counts.items()
    }
    extents = {}
    for name in draw(st.permutations([name for group in of.values() for name in group])):
        room = MOST_POINTS // math.prod(extents.values())
        extents[name] = draw(st.sampled_from([n for n in EXTENTS if n <= room]))
    step = st.sampled_from([1, 1, 1, 2, 3])
    a = [{name: draw(step)} for name in of["batch"] + of["m"]]
    for name in of["k"]:
        windows = [x for x in a if len(x) == 1 and set(x) <= set(of["m"])]
        if windows and draw(st.booleans()):
            windows[0][name] = draw(step)
        else:
            a.append({name: 1})
    b = [{name: 1} for name in of["batch"] + of["n"] + of["k"]]
    out = of["batch"] + of["m"] + of["n"]
    if draw(st.booleans()):
        a, b, out = (list(draw(st.permutations(x))) for x in (a, b, out))
    types, constant = draw(st.sampled_from(TYPES)), draw(st.sampled_from(["", "", "A", "B", "B"]))
    made = Contraction(extents, a, b, out, 0, types, constant, draw(st.booleans()))
    if min(made.shape(a, 1), default=1) > 0:
        made.padding = draw(st.integers(0, 1))
    return made


def expected(c, a, b):
    a = np.pad(a, [(c.padding * (len(x) > 1),) * 2 for x in c.a]) if c.a else a
    letters, views = [], []
    for array, operand in ((a, c.a), (b, c.b)):
        array = array.astype("float64")
        steps = {
            i: s * n for x, n in zip(operand, array.strides, strict=True) for i, s in x.items()
        }
        shape = [c.extents[i] for i in steps]
        views.append(np.lib.stride_tricks.as_strided(array, shape, list(steps.values())))
        letters.append("".join(steps))
    total = np.einsum(f"{letters[0]},{letters[1]}->{''.join(c.out)}", *views)
    return np.maximum(total + 3, 0) if c.bias else total


def model(c, arrays):
    total = c.types[2]

    def compute(a, b):
        reducing = {i: te.reduce_axis((0, n), i) for i, n in c.extents.items() if i not in c.out}
        margins = [c.padding * (len(x) > 1) for x in c.a]

        def padded(*at):
            inside = [i - margin for i, margin in zip(at, margins, strict=True)]
            tests = [
                te.all(i >= 0, i < n) for i, n, m in zip(inside, a.shape, margins, strict=True) if m
            ]
            return te.if_then_else(te.all(*tests), a(*inside), te.const(0, a.dtype))

        wide = te.compute(c.shape(c.a), padded) if any(margins) else a

        def element(*at):
            value = dict(zip(c.out, at, strict=True)) | reducing
            x, y = (
                tensor(*(sum(value[i] * s for i, s in d.items()) for d in operand)).astype(total)
                for tensor, operand in ((wide, c.a), (b, c.b))
            )
            return te.sum(x * y, list(reducing.values()))

        out = te.compute([c.extents[i] for i in c.out], element)
        three, zero = te.const(3, total), te.const(0, total)
        return te.compute(out.shape, lambda *at: te.max(out(*at) + three, zero)) if c.bias else out

    inputs = {name: x for name, x in arrays.items() if name != c.constant}

    def body(builder, *variables):
        given = dict(zip(inputs, variables, strict=True))
        return builder.emit_te(
            compute,
            *(given[name] if name in given else relax.const(x) for name, x in arrays.items()),
        )

    return relax_model(body, inputs)


def check_one(c, target, forced, data):
    a = small_integers(c.shape(c.a, c.padding), c.types[0], seed=1)
    b = small_integers(c.shape(c.b), c.types[1], seed=2)
    arrays = {"A": a, "B": b}
    family = {"x86:sapphirerapids": "amx", "x86:avx2": "avx2"}.get(target) if forced else None
    program = prepare(model(c, arrays), target, Policy("bf16" if forced else "keep", (), family))
    config = None
    tiled = [kernel for kernel in program.kernels if kernel.mapping]
    if tiled and data.draw(st.booleans()):
        knobs = program.target.space(tiled[0]).knobs
        config = {name: data.draw(st.sampled_from(values), name) for name, values in knobs.items()}
    np.testing.assert_array_equal(run_program(program, arrays, config), expected(c, a, b))


def drawn(examples):
    def decorate(test):
        options = settings(
            max_examples=examples,
            derandomize=True,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        )
        return options(
            given(contractions(), st.sampled_from(TARGETS), st.booleans(), st.data())(test)
        )

    return decorate


@drawn(150)
def test_drawn_contractions_equal_numpy(c, target, forced, data):
    check_one(c, target, forced, data)


@pytest.mark.slow
@drawn(1000)
def test_many_more_drawn_contractions_equal_numpy(c, target, forced, data):
    check_one(c, target, forced, data)
