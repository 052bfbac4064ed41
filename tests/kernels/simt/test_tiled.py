"""The tiled kernel, emulated lane by lane."""

import random
from dataclasses import replace

import numpy as np
import pytest
from support.simt_kernels import Emulated, Product, assert_exact, generate, target

from tensorize.emulate.simt.device import KernelFault
from tensorize.intrin.instruction import Form
from tensorize.intrin.nvidia import records as nvidia
from tensorize.kernels.simt.tiles import Swizzled

# The other forms need scales or sparse weights, and have tests of their own.
INSTRUCTIONS = [x for x in nvidia.INSTRUCTIONS if x.form is Form.PLAIN]
BY_NAME = {record.name: record for record in INSTRUCTIONS}
MMA, WMMA = BY_NAME["mma.m16n8k16.f16.f32"], BY_NAME["wmma.m16n16k16.f16.f32"]
SHAPES = sorted({record.name.rsplit(".", 2)[0] for record in INSTRUCTIONS})
# Four warps, and enough tiles along k to go round the pipeline.
PIPELINED = {
    "tile_m": 32,
    "tile_n": 32,
    "warps_m": 2,
    "warps_n": 2,
    "warps_k": 1,
    "steps": 2,
    "stages": 3,
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_instruction_is_exact_on_aligned_ragged_and_transposed_shapes(shape):
    records = [x for x in INSTRUCTIONS if x.name.startswith(shape + ".")]
    for (chip,) in {record.needs for record in records}:
        products = [
            product
            for record in records
            if chip in record.needs
            for product in (
                Product(record, (64, 64, 128)),
                Product(record, (37, 21, 75), constant="b"),
                Product(record, (48, 80, 50), order="km,kn,nm"),
            )
        ]
        for product, counts in zip(
            products, assert_exact([(x, {}) for x in products], chip), strict=True
        ):
            assert set(counts.executed) == {product.kernel.mapping.instruction.name}


@pytest.mark.parametrize("chip", ["sm_75", "sm_80"])
def test_a_mapping_without_an_instruction_gets_plain_tiles(chip):
    cases = [
        (Product(None, shape, order, dtype=dtype, batch=2), {})
        for dtype in ("float32", "float64", "int32", "int64")
        for shape, order in [((32, 48, 64), "mk,kn,mn"), ((19, 7, 45), "km,nk,nm")]
    ]
    assert not any(counts.executed for counts in assert_exact(cases, chip))


def random_cases(chip, seed, count):
    draw = random.Random(seed)
    records = [None, *(x for x in INSTRUCTIONS if x.needs <= target(chip).chip.features)]
    while count:
        record = draw.choice([*records, *records[:2] * 6])
        sizes = [1, 2, 7, 16, 34, 60, 64, 97, 128, 136]
        shape = draw.choice(sizes), draw.choice(sizes), draw.choice([*sizes, 264, 515])
        order = ",".join(draw.choice([x, x[::-1]]) for x in ("mk", "nk", "mn"))
        constant = draw.choice(["", "", "a", "b"])
        product = Product(record, shape, order, constant, draw.choice([1, 3]), "float32")
        space = target(chip).space(product.kernel)
        if config := space.normalise({name: draw.choice(x) for name, x in space.knobs.items()}):
            count -= 1
            yield product, config


@pytest.mark.parametrize("chip", ["sm_75", "sm_89"])
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(i, marks=pytest.mark.slow) for i in range(1, 9))]
)
def test_any_valid_configuration_is_exact(chip, seed):
    assert_exact(list(random_cases(chip, seed, 16)), chip)


@pytest.mark.parametrize("order", ["mk,kn,mn", "mk,nk,mn", "km,kn,mn"])
def test_the_large_default_has_no_spills_and_no_bank_conflicts(order):
    product = Product(MMA, (4096, 4096, 4096), order)
    code = generate(product, "sm_80")
    built = target("sm_80").build({"large": code.function}, [], emit=True)
    assert built.facts["kernels"]["large"]["spill_bytes"] == 0
    for mnemonic in (b"HMMA.16816.F32", b"LDSM", b"LDGSTS"):
        assert mnemonic in built.listings["kernels0.s"]
    _, counts = Emulated([code], "sm_80").run(0, product.kernel, product.inputs, block_limit=1)
    assert counts.executed[MMA.name] > 0
    assert counts.conflicts.total() == 0


def test_without_the_swizzle_banks_conflict(monkeypatch):
    monkeypatch.setattr(
        Swizzled, "parts", lambda self, _, line, at: (line * self.line_bytes + at, 0)
    )
    (counts,) = assert_exact([(Product(MMA, (64, 64, 160)), PIPELINED)], "sm_80")
    assert counts.conflicts["matrix load"] > 0


@pytest.mark.parametrize(
    ("operand", "change"),
    [
        ("a", {"register": "k1 k8 m8"}),
        ("a", {"lane": "k4 k2 m1 m2 m4"}),
        ("b", {"lane": "k2 k4 n2 n1 n4"}),
        ("c", {"register": "m8 n1"}),
    ],
)
def test_a_corrupt_layout_gives_wrong_numbers(operand, change):
    corrupt = replace(MMA, **{operand: replace(getattr(MMA, operand), **change)})
    with pytest.raises(AssertionError, match="not equal"):
        assert_exact([(Product(corrupt, (32, 32, 64)), {})], "sm_80")


def without(text, number):
    def edit(source):
        parts = source.split(text)
        return text.join(parts[: number + 1]) + text.join(parts[number + 1 :])

    return edit


@pytest.mark.parametrize(
    ("record", "text", "number"),
    [
        (MMA, "__syncthreads();", 0),
        (MMA, "__syncthreads();", 1),
        (MMA, "  await_copies_1();", 1),
        (WMMA, "__syncthreads();", 2),
        (WMMA, "__syncthreads();", 3),
    ],
)
def test_each_barrier_and_wait_is_needed(record, text, number):
    product = Product(record, (64, 64, 160))
    code = generate(product, "sm_80", **PIPELINED)
    with pytest.raises(KernelFault) as fault:
        Emulated([code], "sm_80", without(text, number)).run(0, product.kernel, product.inputs)
    assert fault.value.kind in ("race", "unwritten", "not-awaited")


@pytest.mark.parametrize(("k", "copy"), [(64, 16), (68, 8), (66, 4), (67, None)])
def test_copies_are_as_wide_as_the_rows_are_aligned(k, copy):
    product = Product(MMA, (32, 32, k))
    emulated = Emulated([generate(product, "sm_80")], "sm_80")
    assert [n for n in (4, 8, 16) if f"copy_async_{n}" in emulated.source] == [copy] * bool(copy)
    np.testing.assert_array_equal(
        emulated.run(0, product.kernel, product.inputs)[0], product.expected
    )


def test_tf32_rounds_alike_at_compile_time_and_at_run_time():
    products = [Product(BY_NAME["mma.m16n8k8.tf32.f32"], (8, 8, 8), constant=x) for x in ("", "b")]
    emulated = Emulated([generate(product, "sm_80") for product in products], "sm_80")
    steps = np.arange(64, dtype=np.float32)
    inputs = [np.eye(8, dtype=np.float32).reshape(-1), 1 + steps / 4096, np.zeros(8, np.float32)]
    expected = (1 + np.floor(steps / 4 + 0.5) / 1024).reshape(8, 8).T.reshape(-1)
    for number, product in enumerate(products):
        np.testing.assert_array_equal(emulated.run(number, product.kernel, inputs)[0], expected)
