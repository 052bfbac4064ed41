import numpy as np
import pytest
from support.every_family import FAMILIES, run_poisoned
from support.onnx_graphs import model as onnx_model
from support.onnx_graphs import node
from support.small_models import prepare, relax_model, run, small_integers
from tvm import relax
from tvm.relax import op

import tensorize

X = small_integers((19, 32))
WEIGHTS = [small_integers((32, 48), seed=seed) for seed in range(3)]
BIAS, OTHER_BIAS = small_integers(48, seed=4), small_integers(48, seed=5)


def heads(tensor):
    return op.permute_dims(op.reshape(tensor, (19, 3, 16)), (1, 0, 2))


def projections(builder, x):
    """One has no bias, one no scale, and two are scaled only once their heads are apart."""
    q, k, v = (op.matmul(x, relax.const(w)) for w in WEIGHTS)
    q = op.multiply(heads(op.add(q, relax.const(BIAS))), relax.const(2.0))
    k = op.multiply(heads(k), relax.const(-1.0))
    v = heads(op.add(v, relax.const(OTHER_BIAS)))
    # Sums, which no product takes as its epilogue.
    sums = [op.sum(q, 0), op.sum(op.multiply(q, k), 0), op.sum(k, 0), op.sum(v, 0)]
    return op.concat([builder.emit(x) for x in sums])


def expected():
    q, k, v = ((X @ w).reshape(19, 3, 16) for w in WEIGHTS)
    q, k, v = 2 * (q + BIAS.reshape(3, 16)), -k, v + OTHER_BIAS.reshape(3, 16)
    return np.concatenate([x.sum(1) for x in (q, q * k, k, v)])


def batches(body):
    kernels = prepare(relax_model(body, {"x": X}), "x86:avx2").kernels
    return [x.mapping.roles.batches for x in kernels if x.mapping and x.mapping.roles.shape.k == 32]


def test_projections_of_one_tensor_are_one_launch():
    assert batches(projections) == [3]
    np.testing.assert_array_equal(run(projections, {"x": X}), expected())


@pytest.mark.parametrize("target", FAMILIES)
def test_merged_projections_are_exact_on_every_family(target):
    def body(builder, x):
        q, k = (op.add(op.matmul(x, relax.const(w)), relax.const(w[0])) for w in WEIGHTS[:2])
        return op.concat([builder.emit(op.max(q, 0)), builder.emit(op.max(k, 0))])

    assert batches(body) == [2]
    model = tensorize.compile(relax_model(body, {"x": X}), target, precision="bf16")
    best = np.concatenate([(X @ w + w[0]).max(0) for w in WEIGHTS[:2]])
    np.testing.assert_array_equal(run_poisoned(model, {"x": X})[0], best)


def test_check_still_lists_each_with_its_share():
    blocks = tensorize.check(relax_model(projections, {"x": X}), "x86:avx2").blocks
    own = [x for x in blocks if x.macs == 19 * 32 * 48]
    assert len(own) == 3
    assert all(x.weight_bytes >= WEIGHTS[0].nbytes for x in own)


@pytest.mark.parametrize("unlike", ["activation", "shape", "operand"])
def test_products_that_differ_in_more_than_constants_stay_apart(unlike):
    second = WEIGHTS[1][:, :32] if unlike == "shape" else WEIGHTS[1]

    def body(builder, x):
        a = op.matmul(x, relax.const(WEIGHTS[0]))
        b = op.matmul(op.flip(x, 0) if unlike == "operand" else x, relax.const(second))
        b = builder.emit(op.abs(b) if unlike == "activation" else b)
        return op.concat([builder.emit(y) for y in (op.max(a, 1), op.max(b, 1), op.min(b, 1))])

    assert batches(body) == [1, 1]
    b = (X[::-1] if unlike == "operand" else X) @ second
    b = abs(b) if unlike == "activation" else b
    best = np.concatenate([(X @ WEIGHTS[0]).max(1), b.max(1), b.min(1)])
    np.testing.assert_array_equal(run(body, {"x": X}), best)


def test_layers_that_share_their_weights_store_them_once():
    weights = {name: small_integers((32, 32), seed=seed) for seed, name in enumerate("UV")}

    def compiled(layers):
        nodes = []
        for n in range(layers):
            for name in weights:
                nodes.append(node("MatMul", f"x{n} {name}", f"{name}{n}"))
                nodes.append(node("Softmax", f"{name}{n}", f"p{name}{n}"))
            nodes.append(node("Sub", f"pU{n} pV{n}", f"x{n + 1}"))
        proto = onnx_model(nodes, {"x0": X}, weights, f"x{layers}")
        assert [x.mapping.roles.batches for x in prepare(proto).kernels if x.mapping] == [
            2
        ] * layers
        return tensorize.compile(proto)._artifact

    assert compiled(6).weights.nbytes == compiled(2).weights.nbytes


def test_many_experts_share_a_few_kernels():
    experts = [small_integers((32, 48), seed=seed) for seed in range(17)]

    def body(builder, x):
        products = [builder.emit(op.matmul(x, relax.const(w))) for w in experts]
        return op.concat([builder.emit(op.max(y, 0)) for y in products])

    assert batches(body) == [4, 4, 4, 4, 1]
    model = tensorize.compile(relax_model(body, {"x": X}))
    assert len({step.kernel for step in model._artifact.plan.steps}) < 10
    best = np.concatenate([(X @ w).max(0) for w in experts])
    np.testing.assert_array_equal(run_poisoned(model, {"x": X})[0], best)
