"""PyTorch's own samples agree with eager, for every operator that we claim."""

import pytest
import torch
from support.torch_samples import INFOS, assert_agrees

from tensorize.frontend.torch.calls import CONVERTERS
from tensorize.frontend.torch.operators import ATTENTIONS, CLAIMED

aten = torch.ops.aten
# A GPU's share the processor's converter.
NEED_A_GPU = ATTENTIONS - {aten._scaled_dot_product_flash_attention_for_cpu.default}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((x, torch.float32) for x in ("addmm", "sort", "index_put", "remainder", "expm1", "var")),
        ("nn.functional.scaled_dot_product_attention", torch.float32),
        ("nn.functional.interpolate_nearest", torch.float32),
        ("nn.functional.conv_transpose2d", torch.float32),
        ("div_floor_rounding", torch.int64),
        ("max_reduction_with_dim", torch.bool),
        ("nn.functional.layer_norm", torch.bfloat16),
    ],
    ids=str,
)
def test_some_samples(name, dtype):
    assert assert_agrees(name, dtype, most=6)


@pytest.mark.slow
def test_every_operator_in_float32():
    seen = set().union(*(assert_agrees(name, torch.float32, most=8) for name in INFOS))
    seen |= set().union(*(assert_agrees(x, torch.int64, 8) for x in INFOS if "bitwise" in x))
    # No sample is of these overloads. They are translated as the ones for tensors are.
    unseen = {x for x in CLAIMED - seen - NEED_A_GPU if "Scalar" not in x._overloadname}
    assert not unseen and CONVERTERS.keys() <= CLAIMED


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.bfloat16], ids=str)
def test_other_types(dtype):
    assert len(set().union(*(assert_agrees(name, dtype, most=2) for name in INFOS))) > 50
