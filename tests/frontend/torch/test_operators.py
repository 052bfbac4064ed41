"""PyTorch's own samples agree with eager, for every operator that we claim."""

import pytest
import torch
from support.torch_samples import INFOS, assert_agrees
from torch.nn.functional import interpolate

import tensorize
from tensorize.frontend.torch.calls import CONVERTERS
from tensorize.frontend.torch.operators import ATTENTIONS, CLAIMED, named

aten = torch.ops.aten
# A GPU's share the processor's converter.
NEED_A_GPU = ATTENTIONS - {aten._scaled_dot_product_flash_attention_for_cpu.default}
# No sample gives these overloads. The next test does, or Dynamo where a float varies.
UNSAMPLED = named("""
    bitwise_and.Scalar bitwise_or.Scalar bitwise_xor.Scalar div.Scalar_mode scatter.value
    upsample_nearest2d.vec upsample_bilinear2d.vec _native_batch_norm_legit_no_training
    empty_strided prims:convert_element_type true_divide.Tensor
""")


def test_the_overloads_that_have_no_samples():
    class Module(torch.nn.Module):
        def forward(self, x, n):
            statistics = x[0, :, 0, 0], x[0, :, 1, 1].abs()
            return [
                *(n & 6, n | 6, n ^ 6, aten.div.Scalar_mode(n - 9, 4, rounding_mode="floor")),
                x.scatter(3, n.view(1, 1, 2, 3) % 5, 7.0),
                *(interpolate(x, scale_factor=(1.7, 2), mode=m) for m in ("nearest", "bilinear")),
                torch.nn.functional.batch_norm(x, *statistics),
                aten.empty_strided([2, 3], [1, 2]).fill_(4),
            ]

    example = torch.randn(2, 3, 4, 5), torch.arange(6) * 3
    assert tensorize.verify(Module(), example_inputs=example, tolerance=1e-5).ok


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
    unseen = CLAIMED - seen - NEED_A_GPU - UNSAMPLED
    assert not unseen and CONVERTERS.keys() <= CLAIMED


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.bfloat16], ids=str)
def test_other_types(dtype):
    assert len(set().union(*(assert_agrees(name, dtype, most=2) for name in INFOS))) > 50
