import json
import subprocess
import sys

import pytest
from support.every_family import FAMILIES

import tensorize
from tensorize.workloads import catalog

PROGRAMS = catalog.members("programs")


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * ("tccg" in x)) for x in PROGRAMS]
)
def test_each_program_agrees_with_its_numpy_form(name):
    result = tensorize.verify(name)
    assert (result.ok, result.reference, result.notes) == (True, "numpy", ())


@pytest.mark.slow
@pytest.mark.parametrize("target", FAMILIES)
def test_each_program_has_a_block_that_is_matched_or_explained(target):
    blocks = tensorize.check("programs", target, precision="bf16").blocks
    assert {block.source for block in blocks} == set(PROGRAMS)
    assert all((block.status == "matched") == (block.reason is None) for block in blocks)


def drive(name, *arguments):
    module = f"tensorize.workloads.benchmarks.{name}"
    command = [sys.executable, "-m", module, *arguments, "--threads", "1", "--seconds", "0.01"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def test_the_driver_names_what_ran_and_times_each_form():
    (program,) = drive("programs", "programs/template_match")["programs"]
    assert program["targets"]["cuda:sm_80"]["instructions"] == ["mma.m16n8k32.u8u8.s32"]
    (run,) = program["runs"]
    assert set(run["median_ms"]) == {"default", "bf16", "none", "numpy"}
    assert (run["ran"]["none"]["units"], run["ran"]["none"]["banded"]) == (["loops"], False)


@pytest.mark.slow
def test_the_driver_compares_the_choice_of_a_band_with_both_times():
    record = drive("bands", "--first", "1")
    for case in record["filters"]:
        times = case["median_ms"]
        assert (case["loss"] == 1) == (case["chose_band"] == (times["band"] < times["none"]))
    assert len(record["filters"]) == 3
