import pytest
from every_family import FAMILIES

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
