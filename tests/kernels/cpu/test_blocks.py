"""Quantised weights times rows that are rounded by blocks, against the same arithmetic in NumPy."""

import itertools

import numpy as np
import pytest
from support.onnx_graphs import by_onnxruntime, model, node

import tensorize
from tensorize.compiler.passes import prepare
from tensorize.frontend.load import load_workload
from tensorize.graph.policy import Policy
from tensorize.kernels.key import contraction_key
from tensorize.kernels.sized import at_typical_sizes
from tensorize.support import host
from tensorize.targets.parse import parse_target


class Product:
    def __init__(self, name, n, k, bits=4, block=32, zeros=None, level=4):
        random, blocks = np.random.default_rng([n, k, bits]), k // block
        self.name, self.k, self.block, self.level = name, k, block, level
        codes = random.integers(0, 2**bits, (n, blocks, block))
        codes[0], codes[1] = 0, 2**bits - 1  # the largest sums
        scales = random.uniform(-1, 1, (n, blocks, 1)).astype("float32")
        points = random.uniform(0, 2**bits - 1, (n, blocks, 1)).astype("float32")
        points = {None: 2 ** (bits - 1), "whole": points.round(), "any": points}[zeros]
        self.weights = ((codes - points) * scales.astype("float64")).reshape(n, k)
        packed = codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4
        self.constants = {f"{name}_codes": packed.astype("uint8"), f"{name}_scales": scales[..., 0]}
        self.constants |= {f"{name}_zeros": points[..., 0]} if zeros else {}
        sizes = {"N": n, "K": k, "bits": bits, "block_size": block, "accuracy_level": level}
        given = " ".join([f"x{k}", *self.constants])
        self.node = node("MatMulNBits", given, name, domain="com.microsoft", **sizes)

    def expected(self, x):
        """And the size of each result's terms."""
        if self.level == 4:
            blocks = x.reshape(-1, self.block)
            peak, top = np.abs(blocks).max(1, keepdims=True), np.float32(127)
            x = (np.rint(blocks * (top / np.where(peak, peak, 1))) * (peak / top)).reshape(x.shape)
        return x @ self.weights.T, np.abs(x) @ np.abs(self.weights.T)


def products(level):
    return [
        Product("plain", 80, 64, level=level),
        Product("beside", 21, 64, level=level),
        Product("bytes", 37, 96, bits=8, level=level),
        Product("short", 16, 48, block=16, zeros="whole", level=level),
        Product("long", 48, 256, bits=8, block=128, zeros="any", level=level),
    ]


def model_of(chosen, rows="rows"):
    constants = {name: x for product in chosen for name, x in product.constants.items()}
    inputs, outputs = {f"x{x.k}": [rows, x.k] for x in chosen}, " ".join(x.name for x in chosen)
    return model([x.node for x in chosen], inputs, constants, outputs)


def inputs_for(chosen, rows):
    inputs = {f"x{x.k}": np.random.default_rng(rows).normal(size=(rows, x.k)) for x in chosen}
    for x in inputs.values():
        x[:1], x[1:2, :32], x[2:3, 5] = 3, 0, 1e20
    return {name: x.astype("float32") for name, x in inputs.items()}


def assert_right(compiled, chosen, counts):
    for rows in counts:
        results = compiled.run(inputs := inputs_for(chosen, rows))
        for product in chosen:
            wanted, terms = product.expected(inputs[f"x{product.k}"])
            assert results[product.name].shape == wanted.shape
            assert (np.abs(results[product.name] - wanted) <= 2e-6 * terms).all(), (
                product.name,
                rows,
            )


@pytest.mark.parametrize(
    ("target", "named", "used"),
    [
        ("x86:znver4", None, ["avx512.vnni.m1n16k4.u8s8.s32"]),
        ("x86:alderlake", None, ["avx2.vnni.m1n8k4.u8s8.s32"]),
        ("x86:avx2", None, ["avx2.madd.m1n8k2.s8s8.s32", "avx2.maddubs.m1n8k4.u4s8.s32"]),
        ("x86:sapphirerapids", None, ["amx.m16n16k64.s8u8.s32"]),
        ("aarch64:neoverse-n1", None, ["neon.dot.m1n4k4.s8s8.s32"]),
        ("aarch64:neoverse-v1", None, ["neon.mmla.m2n2k8.s8s8.s32"]),
        ("aarch64:sme2", "sme", ["sme.mopa.s8s8.s32"]),
    ],
)
def test_each_unit_sums_its_blocks_exactly(target, named, used):
    chosen = products(level=4)
    compiled = tensorize.compile(model_of(chosen), target, instruction=named)
    assert set(used) <= set(compiled._artifact.plan.instructions)
    assert_right(compiled, chosen, (1, 2, 3, 37, 0, 110))


@pytest.mark.parametrize("target", ["host", "x86:avx2", "aarch64:neon"])
def test_rows_stay_floats_unless_the_file_or_the_user_says_otherwise(target, monkeypatch):
    monkeypatch.setattr("tensorize.graph.quantised.scales.FEWEST_WEIGHTS", 0)
    chosen = products(level=0)
    assert_right(tensorize.compile(model_of(chosen), target), chosen, (1, 4, 5, 30))


def test_the_user_may_ask_for_it_or_forbid_it():
    (exact,), (rounded,) = (products(level)[:1] for level in (0, 4))
    asked = tensorize.compile(model_of([exact]), "x86:avx2", precision="int8")
    assert_right(asked, [rounded], [3])
    forbidden = tensorize.compile(model_of([rounded]), "x86:avx2", keep_precision="*")
    assert_right(forbidden, [exact], [3])


def test_it_rounds_as_onnxruntime_does():
    if host.architecture() != "x86_64":
        pytest.skip("ONNX Runtime has other kernels on this processor")
    proto, inputs = model_of(products(4)[:1], 9), {"x64": inputs_for(products(4), 12)["x64"][3:]}
    (wanted,), (got,) = by_onnxruntime(proto, inputs), tensorize.compile(proto).run(inputs).values()
    np.testing.assert_allclose(got, wanted, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_its_own_row_alone(rows, special):
    x = np.ones((rows, 64), "float32")
    x[1, 40] = special
    (got,) = tensorize.compile(model_of(products(4)[:1], rows)).run({"x64": x}).values()
    assert not np.isfinite(got[1]).any() and np.isfinite(np.delete(got, 1, 0)).all()


def test_products_of_the_same_rows_share_a_launch_even_if_one_reads_the_other():
    gate, up, other = Product("gate", 40, 64), Product("up", 40, 64), Product("other", 24, 64)
    proto = model_of([gate, up, other])
    proto.graph.node.append(node("Mul", "gate up", "both"))
    proto.graph.output[1].name = "both"
    compiled = tensorize.compile(proto, "x86:avx2")
    assert sum("contraction" in x.kernel for x in compiled._artifact.plan.steps) == 1
    for rows in 1, 50:
        x = np.random.default_rng(0).normal(size=(rows, 64)).astype("float32")
        wanted = gate.expected(x)[0] * up.expected(x)[0]
        np.testing.assert_allclose(
            compiled.run({"x64": x})["both"], wanted, atol=1e-5 * wanted.max()
        )


def test_a_product_that_reads_another_s_other_columns_waits_for_it():
    first, second = Product("first", 48, 64), Product("second", 48, 64)
    proto = model_of([first, second], 48)
    proto.graph.node.extend(
        [node("Transpose", "first", "turned"), node("Add", "turned second", "sum")]
    )
    proto.graph.output[1].name = "sum"
    x = np.random.default_rng(0).normal(size=(48, 64)).astype("float32")
    got = tensorize.compile(proto, "x86:avx2").run({"x64": x})["sum"]
    np.testing.assert_allclose(got, first.expected(x)[0].T + second.expected(x)[0], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["x86:znver4", "x86:avx2", "x86:sapphirerapids"])
def test_every_tile_is_right(target, monkeypatch):
    chosen, chip = products(4)[2:3], parse_target(target)
    kernel = prepare(load_workload(model_of(chosen)), chip, Policy()).kernels[0]
    space = chip.space(at_typical_sizes(kernel))
    for tile in itertools.product(space.knobs["rows"], space.knobs["columns"]):
        if config := space.normalise(
            space.default | dict(zip(("rows", "columns"), tile, strict=True))
        ):
            records = {contraction_key(kernel): [config]}
            monkeypatch.setattr("tensorize.reuse.store.best_configs", lambda *_, x=records: x)
            assert_right(tensorize.compile(model_of(chosen), target), chosen, (5, 101))
