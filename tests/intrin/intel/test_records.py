import re

import numpy as np
import pytest
import tvm
from support.hand_schedules import through_shared_memory
from support.intel_kernels import HAS_COMPILER, compiled, dpas, generate, source_of
from support.simt_kernels import Product
from support.small_models import prepare, run_program, small_integers

import tensorize
from tensorize.intrin.intel.records import INSTRUCTIONS
from tensorize.measure.instructions import verify_instruction
from tensorize.targets.parse import parse_target

QUICK = ("dpas.m8n16k16.bf16.f32", "dpas.m8n16k8.tf32.f32", "dpas.m8n8k64.u4s4.s32")


@pytest.mark.skipif(not HAS_COMPILER, reason="Intel's compiler needs an x86-64 processor")
@pytest.mark.parametrize("chip", ["dg2", "pvc"])
def test_each_binary_holds_its_own_instruction_and_no_other(chip):
    records = parse_target(chip).chip.instructions
    kernels = [Product(x, (*x.shape[:2], 2 * x.shape.k), constant="ab").kernel for x in records]
    listings = compiled(source_of(generate(kernel, chip) for kernel in kernels), chip)
    for number, record in enumerate(records):
        text, _ = listings[f"k{number}"]
        assert [x.name for x in INSTRUCTIONS if re.search(x.disassembly, text)] == [record.name]


@pytest.mark.parametrize(
    "record",
    [x if x.name in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in INSTRUCTIONS],
    ids=lambda record: record.name,
)
def test_it_equals_numpy_on_aligned_ragged_and_transposed_shapes(record):
    check = verify_instruction(record, parse_target("pvc" if record.shape.n == 16 else "dg2"), True)
    assert (check.ok, check.evidence) == (True, "emulated"), check.detail


def test_a_type_that_the_chip_lacks_falls_back_with_a_reason():
    sizes = {"m": 9, "n": 20, "k": 33}
    for chip, dtype, precision in [
        ("dg2", "float32", "tf32"),
        ("pvc", "float64", "keep"),
    ]:
        options = {"sizes": sizes, "dtype": dtype, "precision": precision}
        (block,) = tensorize.check("mk,kn->mn", chip, **options).blocks
        assert (block.status, block.reason.code) == ("unmatched", "dtype")
        a, b = small_integers((9, 33), dtype), small_integers((33, 20), dtype, seed=1)
        model = tensorize.compile("mk,kn->mn", chip, emulate=True, **options)
        np.testing.assert_array_equal(model.run({"A": a, "B": b})["out"], a @ b)


@pytest.mark.parametrize(("chip", "dtype"), [("pvc", "float16"), ("dg2", "int8")])
def test_a_hand_written_schedule_can_use_the_intrinsic(chip, dtype):
    record = dpas(chip, dtype)
    (m, n, k), wide = record.shape, record.c.dtype
    schedule = through_shared_memory(record, n, vector=4)

    program = prepare(tvm.IRModule({"main": schedule.mod["main"]}), chip)
    x, y = small_integers((2 * m, 2 * k), dtype), small_integers((n, 2 * k), dtype, seed=1)
    result = run_program(program, {"A": x, "B": y})
    np.testing.assert_array_equal(result, x.astype(wide) @ y.astype(wide).T)
