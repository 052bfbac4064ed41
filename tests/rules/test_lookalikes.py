"""What has a contraction's loops and is none is refused with its reason, and still right."""

import numpy as np
import pytest
from support.every_family import FAMILIES, Case, assert_exact
from support.small_models import floats, relax_model, small_integers
from tvm import relax, te
from tvm.relax import op
from tvm.script import tirx as T

import tensorize

M, N, K = 18, 20, 12
A, B = small_integers((M, K)), small_integers((K, N), seed=1)
INDEX = np.random.default_rng(0).integers(0, K, (M, K), "int32")


def loops(name, reducer, term, expected, *more):
    def compute(*tensors):
        k = te.reduce_axis((0, K), "k")
        return te.compute((M, N), lambda i, j: reducer(term(i, j, k, *tensors), k))

    return Case(name, lambda builder, *x: builder.emit_te(compute, *x), [A, B, *more], expected)


def broadcast(name, body, expected):
    return Case(name, lambda _, a, b: body(op.expand_dims(a, -1), b), [A, B], expected)


PAIRS = A[..., None], B
CASES = [
    loops("semiring", te.max, lambda i, j, k, a, b: a[i, k] + b[k, j], np.add(*PAIRS).max(1)),
    broadcast("semiring", lambda a, b: op.min(a * b, 1), np.multiply(*PAIRS).min(1)),
    broadcast("distance", lambda a, b: op.sum(op.abs(a - b), 1), abs(np.subtract(*PAIRS)).sum(1)),
    loops(
        "distance",
        te.sum,
        lambda i, j, k, a, b: (a[i, k] - b[k, j]) * (a[i, k] - b[k, j]),
        (np.subtract(*PAIRS) ** 2).sum(1),
    ),
    loops(
        "indirect",
        te.sum,
        lambda i, j, k, a, b, index: a[i, k] * b[index[i, k], j],
        (A[..., None] * B[INDEX]).sum(1),
        INDEX,
    ),
    Case(
        "indirect",
        lambda _, a, b, index: op.sum(op.expand_dims(a, -1) * op.take(b, index, 0), 1),
        [A, B, INDEX],
        (A[..., None] * B[INDEX]).sum(1),
    ),
    loops(
        "inseparable",
        te.sum,
        lambda i, j, k, a, b: te.max(a[i, k], b[k, j]) * b[k, j],
        (np.maximum(*PAIRS) * B).sum(1),
    ),
    loops(
        "masked",
        te.sum,
        lambda i, j, k, a, b: te.if_then_else(k <= i, a[i, k] * b[k, j], 0.0),
        np.tril(A) @ B,
    ),
]


@pytest.mark.parametrize("target", FAMILIES)
def test_no_flag_puts_a_look_alike_on_the_unit(target):
    for case in CASES:
        (block,) = case.blocks(target, precision="bf16", instruction=FAMILIES[target])
        assert (block.status, block.instruction, block.macs) == ("unmatched", None, M * N * K)
        assert (block.reason.code, block.reason.fix) == (case.name, None)


@pytest.mark.parametrize(
    "target", ["host", *(pytest.param(x, marks=pytest.mark.slow) for x in FAMILIES)]
)
def test_look_alikes_are_still_right(target):
    assert_exact(CASES, target, precision="bf16")


def test_nearby_floats_keep_their_distance():
    """Expanded to products, this distance would be lost in their rounding."""
    a, b = np.full((M, K), 4096, "float32"), np.full((K, N), 4096.25, "float32")
    case = CASES[3]
    assert_exact([Case("near", case.body, [a, b], np.full((M, N), K / 16))], "host")


def test_gathered_rows_still_make_a_contraction():
    case = loops(
        "rows", te.sum, lambda i, j, k, a, b, x: a[x[i, 0], k] * b[k, j], A[INDEX[:, 0]] @ B, INDEX
    )
    assert [block.status for block in case.blocks("x86:avx2")] == ["matched"]
    assert_exact([case], "host")


@T.prim_func(s_tir=True)
def recurrence(A: T.Buffer((M, K)), W: T.Buffer((K, K)), H: T.Buffer((M, K))):
    previous = T.sblock_alloc_buffer((K,))
    for j in range(K):
        previous[j] = T.float32(0)
    for t in range(M):
        for j in range(K):
            H[t, j] = A[t, j]
            for k in range(K):
                H[t, j] += previous[k] * W[k, j]
        for j in range(K):
            previous[j] = T.min(T.max(H[t, j], -3), 3)


def test_a_recurrence_is_named():
    (block,) = tensorize.check(recurrence, "cuda:sm_80", precision="fp16").blocks
    assert (block.status, block.macs) == ("unmatched", M * K * K)
    assert "recurrence" in block.reason.message
    w, expected = small_integers((K, K)), A.copy()
    for t in range(1, M):
        expected[t] += expected[t - 1].clip(-3, 3) @ w
    model = tensorize.compile(recurrence)
    inputs = {"A": A, "W": w, "H": np.zeros_like(A)}
    np.testing.assert_array_equal(
        model.run({x.name: inputs[x.name] for x in model.inputs})["H"], expected
    )


@pytest.mark.parametrize(
    "body",
    [
        lambda x, y: op.nn.softmax(x + op.sum(y, 1, keepdims=True)),
        lambda x, y: op.nn.layer_norm(x + y, *[relax.const(floats(16))] * 2, -1),
        lambda x, y: op.nn.max_pool1d(x, 3),
        lambda x, y: op.sum(x * x, -1),
        lambda x, y: op.mean(x * op.sigmoid(x), -1),
        lambda x, y: op.nn.avg_pool1d(
            x * op.strided_slice(op.reshape(y, (6, 1, 16)), [0], [0], [4]), 3
        ),
    ],
)
def test_ordinary_reductions_are_not_listed(body):
    model = relax_model(lambda _, x, y: body(x, y), {"x": floats(4, 1, 16), "y": floats(1, 6, 16)})
    assert tensorize.check(model).blocks == []
