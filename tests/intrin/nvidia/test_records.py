import re

import numpy as np
import pytest
import tvm
from support.hand_schedules import through_shared_memory
from support.simt_kernels import Product, generate, target
from support.small_models import prepare, run_program, small_integers
from tvm import s_tir

from tensorize.intrin.nvidia.records import INSTRUCTIONS
from tensorize.intrin.registry import instruction, select
from tensorize.targets.cuda import target as cuda
from tensorize.targets.cuda.chips import ARCHITECTURES

QUICK = ("sm_75", "sm_89")


@pytest.mark.parametrize(
    "chip",
    [
        x.name if x.name in QUICK else pytest.param(x.name, marks=pytest.mark.slow)
        for x in ARCHITECTURES
    ],
)
def test_each_cubin_holds_the_mnemonic_expected_on_its_chip(chip, monkeypatch):
    monkeypatch.setattr(cuda.CudaTarget, "kernels_per_unit", len(INSTRUCTIONS))
    records = {x.name.replace(".", "_"): x for x in target(chip).chip.instructions}
    functions = {
        symbol: generate(Product(x, (*x.shape[:2], 2 * x.shape.k), constant="ab"), chip).function
        for symbol, x in records.items()
    }
    listing = target(chip).build(functions, [], emit=True).listings["kernels0.s"].decode()
    sections = dict(part.split(":", 1) for part in listing.split("\n.text.")[1:])
    assert sections.keys() == records.keys()
    for symbol, record in records.items():
        assert re.search(record.disassembly_on(int(chip[3:])), sections[symbol]), record.name
        assert re.search(record.disassembly, sections[symbol]), record.name


def test_instructions_are_gated_by_compute_capability():
    names = {
        chip: {x.name for x in target(chip).chip.instructions} for chip in ("t4", "a100", "l4")
    }
    assert names["t4"] < names["a100"] < names["l4"]
    assert {"mma.m16n8k8.f16.f32", "mma.m8n8k16.s8s8.s32", "wmma.m16n16k16.f16.f32"} <= names["t4"]
    assert {"mma.m16n8k16.f16.f32", "wmma.m16n16k16.bf16.f32"} <= names["a100"] - names["t4"]
    assert "mma.m16n8k32.e4m3e4m3.f32" in names["l4"] - names["a100"]


def test_wgmma_has_every_width_that_the_specification_allows():
    def widths(types):
        return sorted(x.shape.n for x in select("wgmma") if x.name.endswith(types))

    assert widths(".bf16.f32") == widths(".tf32.f32") == list(range(8, 257, 8))
    assert widths(".e5m2e4m3.f32") == list(range(8, 177, 8))  # as far as the registers go
    assert widths(".u8s8.s32") == [8, 16, 24, *range(32, 257, 16)]
    assert (
        target("h100").chip.on_request == select("wgmma") and not target("rtx5090").chip.on_request
    )


def test_every_record_has_a_tensor_intrin():
    for record in INSTRUCTIONS:
        description = s_tir.TensorIntrin.get(record.tensor_intrin()).desc
        assert tuple(map(int, description.params[2].ty.shape)) == record.shape[:2]


@pytest.mark.parametrize(
    "name", ["mma.m16n8k16.f16.f32", "wmma.m16n16k16.f16.f32", "mma.m16n8k32.s8s8.s32"]
)
@pytest.mark.parametrize("index", ["int32", "int64"])
def test_a_hand_written_schedule_can_use_the_intrinsic(name, index):
    record = instruction(name)
    (m, n, k), narrow, wide = record.shape, record.a.dtype, record.c.dtype
    schedule = through_shared_memory(record, 32, index)

    program = prepare(tvm.IRModule({"main": schedule.mod["main"]}), "cuda:sm_80")
    x, y = small_integers((2 * m, 2 * k), narrow), small_integers((n, 2 * k), narrow, seed=1)
    result = run_program(program, {"A": x, "B": y})
    np.testing.assert_array_equal(result, x.astype(wide) @ y.astype(wide).T)


@pytest.mark.parametrize(
    "name, chip", [("wgmma.m64n24k16.f16.f32", "h100"), ("tcgen05.m128n32k16.f16.f32", "b200")]
)
def test_a_hand_written_schedule_can_use_a_warp_groups_instruction(name, chip):
    m, n, _ = (record := instruction(name)).shape
    schedule = through_shared_memory(record, 128)
    program = prepare(tvm.IRModule({"main": schedule.mod["main"]}), chip)
    x, y = small_integers((2 * m, 32), "float16"), small_integers((n, 32), "float16", seed=1)
    result = run_program(program, {"A": x, "B": y})
    np.testing.assert_array_equal(result, x.astype("float32") @ y.astype("float32").T)


@pytest.mark.parametrize(
    "name, chip, lanes",
    [("mma.m16n8k32.e4m3e4m3.f32", "l40s", 32), ("wgmma.m64n8k32.e4m3e4m3.f32", "h100", 128)],
)
def test_a_hand_written_schedule_keeps_small_fp8_products_after_large_ones(name, chip, lanes):
    m, n, k = (record := instruction(name)).shape
    schedule = through_shared_memory(record, lanes)
    program = prepare(tvm.IRModule({"main": schedule.mod["main"]}), chip)
    x, y = (np.ones((rows, 2 * k), "float8_e4m3fn") for rows in (2 * m, n))
    x[:, :k] = y[:, :k] = 64
    inputs = {"A": x.view("uint8"), "B": y.view("uint8")}
    assert (run_program(program, inputs) == k * 64 * 64 + k).all()
