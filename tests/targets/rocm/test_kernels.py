"""The tiled kernel on AMD chips: emulated lane by lane, and read in the disassembly."""

import random
import re
from dataclasses import replace

import pytest
from support.rocm_kernels import (
    BY_NAME,
    CHIPS,
    MFMA,
    RDNA3,
    EmulatedRocm,
    assert_exact,
    first_on,
    generate,
    instructions_of,
)
from support.simt_kernels import Product
from support.small_models import prepare

from tensorize.compiler.build import build
from tensorize.emulate.simt.device import KernelFault
from tensorize.measure.instructions import verify_instruction
from tensorize.targets.parse import parse_target
from tensorize.targets.rocm.source import llvm_target
from tensorize.workarounds.llvm_process import run_llvm

SMALL = {"tile_m": 32, "tile_n": 32, "warps_m": 1, "warps_n": 1, "warps_k": 1, "steps": 2}
# Four waves, and with a long k enough tiles to go round the pipeline.
PIPELINED = SMALL | {"warps_m": 2, "warps_n": 2}
# What waits for a wave's accesses to the local data share.
WAIT = r"s_waitcnt .*lgkmcnt\(0\)|s_wait_\w*dscnt 0x0+\b"


def built(codes, chip):
    """Each kernel's facts and its instructions."""
    functions = {f"k{i}": code.function for i, code in enumerate(codes)}
    made = parse_target(chip).build(functions, [], emit=True)
    text = b"".join(x for name, x in made.listings.items() if name.endswith(".s")).decode()
    parts = re.split(r"^\w+ <(k\d+)>:$", text, flags=re.M)
    listings = dict(zip(parts[1::2], parts[2::2], strict=True))
    return [(made.facts["kernels"][symbol], listings[symbol]) for symbol in functions]


@pytest.mark.parametrize("chip", CHIPS)
def test_every_instruction_reaches_the_binary_and_is_exact(chip):
    records = first_on(chip)
    tiles = [PIPELINED | {"tile_m": x.shape.m, "tile_n": x.shape.n, "stages": 2} for x in records]
    products = [Product(record, (37, 35, 75), "km,nk,mn") for record in records]
    cases = list(zip(products, tiles, strict=True))
    for record, counts in zip(records, assert_exact(cases, chip), strict=True):
        assert set(counts.executed) == {record.name}
    codes = [generate(product, chip, **choices) for product, choices in cases]
    for record, (_, listing) in zip(records, built(codes, chip), strict=True):
        (mnemonic,) = set(re.findall(r"v_(?:mfma|wmma)\w+ ", listing))
        assert re.fullmatch(record.disassembly, mnemonic)


@pytest.mark.slow
@pytest.mark.parametrize(("chip", "name"), [(x, y.name) for x in CHIPS for y in first_on(x)])
def test_every_instruction_is_exact_on_aligned_ragged_and_transposed_shapes(chip, name):
    check = verify_instruction(BY_NAME[name], parse_target(chip), emulate=True)
    assert (check.ok, check.evidence) == (True, "emulated"), check.detail


def random_cases(chip, seed, count):
    draw, records = random.Random(seed), [None, *instructions_of(chip)]
    while count:
        record = draw.choice([*records, *records[:2] * 4])
        sizes = [1, 2, 7, 16, 34, 60, 64, 97, 128, 136]
        shape = draw.choice(sizes), draw.choice(sizes), draw.choice([*sizes, 264, 515])
        order = ",".join(draw.choice([x, x[::-1]]) for x in ("mk", "nk", "mn"))
        constant = draw.choice(["", "", "a", "b"])
        dtype = draw.choice(["float32", "float64", "int64"])
        product = Product(record, shape, order, constant, draw.choice([1, 3]), dtype)
        space = parse_target(chip).space(product.kernel)
        if config := space.normalise({name: draw.choice(x) for name, x in space.knobs.items()}):
            count -= 1
            yield product, config


@pytest.mark.parametrize(
    ("chip", "seed"),
    [
        ("gfx942", 0),
        ("gfx1100", 0),
        *(pytest.param(chip, seed, marks=pytest.mark.slow) for seed, chip in enumerate(CHIPS, 1)),
    ],
)
def test_any_valid_configuration_is_exact(chip, seed):
    assert_exact(list(random_cases(chip, seed, 14)), chip)


def test_the_optimised_code_is_exact_too():
    """An optimiser that exploits a false promise, of alignment or no overlap, would show here."""

    def optimised(source):
        target = llvm_target(parse_target("gfx942").architecture) | {"opt-level": 3}
        return run_llvm("assemble", source, target)["ll"].decode()

    cases = [
        (Product(MFMA, (70, 72, 200), "mk,kn,mn"), PIPELINED | {"stages": 1}),
        (Product(MFMA, (33, 20, 264), constant="b"), SMALL | {"warps_k": 2, "stages": 2}),
    ]
    assert_exact(cases, "gfx942", optimised)


@pytest.mark.parametrize("chip", CHIPS)
def test_the_large_default_has_no_scratch_and_waits_before_each_barrier(chip):
    product = Product(instructions_of(chip)[0], (4096, 4096, 4096), "mk,kn,mn")
    ((facts, listing),) = built([generate(product, chip)], chip)
    assert facts["spill_bytes"] == 0
    assert not re.search("scratch_|buffer_store", listing)
    assert not re.search(r"global_load_(ushort|u16|d16)|ds_(read|load)\w*_[bu](16|32|64)", listing)
    *before_barriers, _ = re.split(r"s_barrier(?:_signal)? ", listing)
    assert len(before_barriers) >= 2
    for code in before_barriers:
        since_last_access = re.split(r"\tds_", code)[1:][-1:]
        assert all(re.search(WAIT, rest) for rest in since_last_access)


@pytest.mark.parametrize(
    ("chip", "dtype"),
    [
        pytest.param(chip, dtype, marks=[pytest.mark.slow] * (chip != "gfx1201"))
        for chip in CHIPS
        for dtype in ("float64", "float32", "int8", "int4")
    ],
)
def test_no_type_needs_scratch_for_a_large_product(chip, dtype):
    program = prepare("ik,kj->ij", chip, sizes=dict.fromkeys("ijk", 4096), dtype=dtype)
    kernels = build(program, {})[0].plan.facts["kernels"].values()
    assert {facts["spill_bytes"] for facts in kernels} == {0}


def test_a_tile_is_multiplied_between_asking_for_the_next_and_waiting_for_it():
    product = Product(MFMA, (4096, 4096, 4096), "mk,kn,mn")
    ((_, listing),) = built([generate(product, "gfx942")], "gfx942")
    meanwhile = listing.partition("s_cbranch")[0].rpartition("global_load")[2].partition("vmcnt")[0]
    assert meanwhile.count("v_mfma") >= 32


@pytest.mark.parametrize("order", ["mk,nk,mn", "km,kn,mn"])
def test_the_large_default_has_no_bank_conflicts(order):
    config = parse_target("gfx942").space(Product(MFMA, (4096,) * 3, order).kernel).default
    (counts,) = assert_exact([(Product(MFMA, (256, 256, 128), order), config)], "gfx942")
    assert counts.conflicts.total() == 0


@pytest.mark.parametrize(
    ("record", "operand", "change", "fault"),
    [
        (MFMA, "a", {"lane": "m1 m2 m4 m8 k8 k4"}, "not equal"),
        (MFMA, "c", {"lane": "n1 n2 n4 n8 m1 m2", "register": "m4 m8"}, "not equal"),
        (RDNA3, "b", {"lane": "n1 n2 n4 0 n8"}, "must hold the same"),
    ],
)
def test_a_corrupt_layout_is_caught(record, operand, change, fault):
    corrupt = replace(record, **{operand: replace(getattr(record, operand), **change)})
    with pytest.raises((AssertionError, KernelFault), match=fault):
        cases = [(Product(corrupt, (32, 32, 128)), SMALL | {"stages": 2})]
        assert_exact(cases, "gfx942" if record is MFMA else "gfx1100")


@pytest.mark.parametrize(("stages", "number"), [(1, 0), (1, 1), (1, 2), (2, 1)])
def test_each_barrier_is_needed(stages, number):
    def without(source):
        parts = source.split(barrier := "  call void @llvm.amdgcn.s.barrier()\n")
        return barrier.join(parts[: number + 1]) + barrier.join(parts[number + 1 :])

    product = Product(MFMA, (64, 64, 256))
    code = generate(product, "gfx942", **PIPELINED, stages=stages)
    with pytest.raises(KernelFault) as fault:
        EmulatedRocm([code], "gfx942", without).run(0, product.kernel, product.inputs)
    assert fault.value.kind in ("race", "unwritten")
