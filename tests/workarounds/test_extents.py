from tvm import te

from tensorize.sizes import Symbol
from tensorize.sizes.tir import to_expression, to_extent
from tensorize.workarounds.extents import as_looped

HALVED_TWICE = ((Symbol("n").size + 1) // 2 + 1) // 2


def loops_cover_the_tensor(extent):
    function = te.create_prim_func([te.compute([extent], lambda i: i)])
    return to_extent(function.body.block.body.extent) == to_extent(extent)


def test_tvm_loops_over_another_formula_than_the_tensors():
    assert not loops_cover_the_tensor(to_expression(HALVED_TWICE))
    assert loops_cover_the_tensor(*as_looped([HALVED_TWICE]))
