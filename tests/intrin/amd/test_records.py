from collections import defaultdict

import numpy as np
import pytest
import tvm
from support.hand_schedules import through_shared_memory
from support.rocm_kernels import CHIPS, instructions_of, with_layouts
from support.small_models import prepare, run_program, small_integers
from tvm import s_tir

import tensorize
from tensorize.intrin.amd.records import INSTRUCTIONS


@pytest.mark.parametrize("chip", CHIPS)
def test_layouts_agree_with_amds_element_by_element(chip):
    for record, table in with_layouts(chip):
        assert record.shape == (table["m"], table["n"], table["k"])
        for name, operand, axes in zip(
            "ABD", (record.a, record.b, record.c), ("mk", "kn", "mn"), strict=True
        ):
            places = defaultdict(list)
            for lane, register in np.ndindex(table["lanes"], operand.registers):
                element = tuple(operand.position(axis, lane, register) for axis in axes)
                places[element].append([lane, *divmod(register * operand.bits, 32)])
            theirs = {(i, j): x for i, row in enumerate(table[name]) for j, x in enumerate(row)}
            assert places == theirs, (record.name, name)


@pytest.mark.parametrize(
    ("chip", "types"),
    [
        ("gfx908", "bfloat16 float16 float32 int8"),
        ("gfx90a", "bfloat16 float16 float32 float64 int8"),
        ("gfx942", "bfloat16 float16 float32 float64 float8_e4m3fnuz float8_e5m2fnuz int8 tf32"),
        ("gfx950", "bfloat16 float16 float32 float64 float8_e4m3fn float8_e5m2 int8"),
        ("gfx1100", "bfloat16 float16 int4 int8 uint4 uint8"),
        ("gfx1201", "bfloat16 float16 float8_e4m3fn float8_e5m2 int4 int8 uint4 uint8"),
    ],
)
def test_each_chip_has_its_types_in_both_shapes(chip, types):
    sides = defaultdict(set)
    for record in instructions_of(chip):
        sides[record.a.dtype].add(record.shape.m)
    assert sorted(sides) == types.split()
    for dtype, found in sides.items():
        assert found == ({16} if dtype == "float64" or chip.startswith("gfx1") else {16, 32})


def test_every_record_has_a_tensor_intrin():
    assert len({record.name for record in INSTRUCTIONS}) == len(INSTRUCTIONS)
    for record in INSTRUCTIONS:
        description = s_tir.TensorIntrin.get(record.tensor_intrin()).desc
        assert tuple(map(int, description.params[2].ty.shape)) == record.shape[:2]


@pytest.mark.parametrize(
    ("chip", "name", "index"),
    [
        ("gfx942", "mfma.m32n32k8.f16.f32", "int32"),
        ("gfx1100", "rdna3-wmma.m16n16k16.s8s8.s32", "int64"),
    ],
)
def test_a_hand_written_schedule_can_use_the_intrinsic(chip, name, index):
    record = tensorize.instruction(name)
    (m, n, k), narrow, wide = record.shape, record.a.dtype, record.c.dtype
    schedule = through_shared_memory(record, record.c.lanes, index)

    program = prepare(tvm.IRModule({"main": schedule.mod["main"]}), chip)
    x, y = small_integers((2 * m, 2 * k), narrow), small_integers((n, 2 * k), narrow, seed=1)
    result = run_program(program, {"A": x, "B": y})
    np.testing.assert_array_equal(result, x.astype(wide) @ y.astype(wide).T)
