from dataclasses import replace
from itertools import product

import pytest

from tensorize.intrin.lanes import InLanes
from tensorize.intrin.nvidia.records import INSTRUCTIONS
from tensorize.intrin.operands import AXES
from tensorize.intrin.registry import instruction
from tensorize.support.errors import TensorizeError

MMA = instruction("mma.m16n8k16.f16.f32")


def test_the_layout_of_a_is_the_manuals():
    for lane, register in product(range(32), range(8)):
        row = lane // 4 + 8 * (register in (2, 3, 6, 7))
        column = lane % 4 * 2 + register % 2 + 8 * (register >= 4)
        assert [MMA.a.position(axis, lane, register) for axis in "mk"] == [row, column]


def test_register_of_inverts_every_known_layout():
    for record, name in product(INSTRUCTIONS, AXES):
        if isinstance(operand := getattr(record, name), InLanes):
            for lane, register in product(range(32), range(operand.registers)):
                element = {axis: operand.position(axis, lane, register) for axis in AXES[name]}
                assert operand.register_of(element) == register


def test_a_zero_step_holds_an_element_twice():
    twice = InLanes("float16", lane="m1 m2 m4 m8 0", register="k1 k2 k4 k8")
    assert replace(MMA, a=twice).a.position("m", 21, 0) == twice.position("m", 5, 0) == 5


@pytest.mark.parametrize("register", ["k1 m8", "k1 m8 m8", "k1 m8 k16", "k1 n8 k8", "k1 m8 k"])
def test_a_layout_that_misses_an_element_is_refused_when_the_record_is_made(register):
    with pytest.raises(TensorizeError, match="does not reach every element once"):
        replace(MMA, a=replace(MMA.a, register=register))
