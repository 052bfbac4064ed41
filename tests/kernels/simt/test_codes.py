"""Codes that each lane unpacks into its own registers."""

import itertools
import re

import numpy as np
import pytest
from support.onnx_graphs import model, node

import tensorize
from tensorize.compiler.passes import prepare
from tensorize.frontend.load import load_workload
from tensorize.graph.policy import Policy
from tensorize.kernels.key import contraction_key
from tensorize.kernels.sized import at_typical_sizes
from tensorize.targets.parse import parse_target


@pytest.fixture(autouse=True)
def small_matrices_stay_codes(monkeypatch):
    monkeypatch.setattr("tensorize.graph.quantised.scales.FEWEST_WEIGHTS", 0)


def product(n, k, bits, block, rows="rows"):
    """Every type holds its weights and its sums exactly. Codes of 8 bits have zero points."""
    random, by_block = np.random.default_rng(0), (k // block, n)
    codes = random.integers(-8 if bits == 4 else -60, 8 if bits == 4 else 60, (k, n), "int8")
    scales = random.choice([-2, 0.5, 1], by_block).astype("float32")
    zeros = random.integers(-9, 9, by_block, "int8") * np.int8(bits == 8)
    nodes = [
        node("DequantizeLinear", "c s z", "w", axis=0, block_size=block),
        node("MatMul", "x w"),
    ]
    weights = (codes - zeros.repeat(block, 0)) * scales.repeat(block, 0)
    return model(nodes, {"x": [rows, k]}, {"c": codes, "s": scales, "z": zeros}), weights


def assert_exact(compiled, weights, counts):
    for rows in counts:
        x = np.random.default_rng(rows).integers(-3, 4, (rows, len(weights))).astype("float32")
        np.testing.assert_array_equal(compiled.run({"x": x})["Y"], x @ weights)


def tiling_of(proto, target, precision):
    chip = parse_target(target)
    (kernel,) = prepare(load_workload(proto), chip, Policy.parse(precision)).kernels
    space = chip.space(at_typical_sizes(kernel))
    return kernel, space, space.tiling(space.default)


@pytest.mark.parametrize(
    ("target", "precision", "sizes"),
    [
        ("cuda:sm_80", "fp16", (77, 160, 4, 32)),
        ("cuda:sm_80", "tf32", (40, 48, 8, 8)),
        ("rocm:gfx942", "bf16", (77, 192, 4, 16)),
        ("intel:pvc", "fp16", (77, 160, 8, 32)),
        pytest.param("rocm:gfx942", "keep", (40, 64, 4, 32), marks=pytest.mark.slow),
        pytest.param("cuda:sm_75", "fp16", (77, 160, 8, 32), marks=pytest.mark.slow),
        pytest.param("intel:dg2", "bf16", (77, 160, 4, 32), marks=pytest.mark.slow),
    ],
)
def test_b_never_enters_shared_memory(target, precision, sizes):
    proto, weights = product(*sizes)
    tiling = tiling_of(proto, target, precision)[2]
    assert tiling.codes and len(tiling.layouts) == 1
    compiled = tensorize.compile(proto, target, precision=precision, emulate=True)
    assert compiled._artifact.weights.size < weights.size * (sizes[2] / 8 + 1)
    assert_exact(compiled, weights, (1, 37))


def test_the_machine_code_converts_no_integer_and_spills_nothing(tmp_path):
    tensorize.compile(
        product(1024, 1024, 4, 32, 64)[0], "cuda:sm_80", precision="fp16", emit=tmp_path
    )
    code = "".join(x.read_text() for x in tmp_path.glob("*.s"))
    assert "HMMA" in code and not re.search(r"\b(I2F|STL|LDL)", code)


@pytest.mark.slow
def test_warps_may_share_k(monkeypatch):
    proto, weights = product(77, 416, 4, 32)
    kernel, space, _ = tiling_of(proto, "cuda:sm_80", "fp16")
    for warps, steps, stages in itertools.product((1, 4), (2, 4), (2, 3)):
        sizes = {"warps_m": 1, "warps_n": 2, "warps_k": warps, "steps": steps, "stages": stages}
        if config := space.normalise(space.default | sizes):
            records = {contraction_key(kernel): [config]}
            monkeypatch.setattr("tensorize.reuse.store.best_configs", lambda *_, x=records: x)
            assert_exact(tensorize.compile(proto, "cuda:sm_80", precision="fp16"), weights, [21])
