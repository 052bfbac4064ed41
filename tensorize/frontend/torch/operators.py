"""The operators that we claim. PyTorch decomposes all others into these, where it can."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import _decomp
from torch.utils._pytree import tree_leaves

from tensorize.frontend.torch.arrays import TYPES, type_name


def named(names: str) -> frozenset[Any]:
    """A name with no overload stands for `default`, and one with a star for tensors and scalars."""
    found = []
    for name in names.split():
        space = torch.ops.prims if name.startswith("prims:") else torch.ops.aten
        packet, _, overload = name.removeprefix("prims:").rstrip("*").partition(".")
        overloads = ("Tensor", "Scalar") if name.endswith("*") else (overload or "default",)
        found += [getattr(getattr(space, packet), x) for x in overloads]
    return frozenset(found)


# Their operands are promoted to one type first.
COMPARISONS = named("eq* ne* lt* le* gt* ge*")
LOGICAL = named("logical_and logical_or logical_xor logical_not")
POINTWISE = COMPARISONS | LOGICAL | named("""
    add* sub* mul* div* div.Tensor_mode div.Scalar_mode fmod* remainder* neg abs sign reciprocal
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar sqrt rsqrt exp exp2 expm1 log log2 log10 log1p
    sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf ceil floor round trunc
    maximum minimum clamp clamp.Tensor hardtanh relu leaky_relu elu gelu sigmoid silu mish
    true_divide.Tensor hardsigmoid hardswish where.self isnan isinf
    bitwise_and* bitwise_or* bitwise_xor* bitwise_not
""")  # fmt: skip
# They share their input's memory.
VIEWS = named("""
    view _unsafe_view permute transpose.int t expand squeeze.dims unsqueeze select.int slice.Tensor
    split_with_sizes alias diagonal unfold as_strided
""")
REDUCTIONS = named("""
    sum.dim_IntList mean mean.dim prod prod.dim_int amax amin any any.dim any.dims var.correction
    max min max.dim min.dim argmax argmin cumsum _softmax _log_softmax
""")
ATTENTIONS = named("""
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
""")
PRODUCTS = named("mm bmm addmm convolution")
# Only their first result is computed.
FIRST_ONLY = ATTENTIONS | named("""
    _native_batch_norm_legit_no_training max_pool2d_with_indices max_pool3d_with_indices
""")
CLAIMED = POINTWISE | VIEWS | REDUCTIONS | PRODUCTS | FIRST_ONLY | named("""
    prims:convert_element_type
    clone _to_copy copy lift_fresh_copy cat flip repeat constant_pad_nd slice_scatter
    reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
    embedding index_select gather index.Tensor index_put scatter.src scatter.value scatter_add
    arange.start_step full full_like scalar_tensor nonzero topk sort sort.stable
    empty.memory_format empty_permuted empty_strided native_layer_norm
    avg_pool2d avg_pool3d grid_sampler_2d
    upsample_nearest2d upsample_bilinear2d upsample_bicubic2d
    upsample_nearest2d.vec upsample_bilinear2d.vec
""")  # fmt: skip
# Beyond those that make PyTorch's core set.
_DECOMPOSED = """
    _adaptive_avg_pool2d native_group_norm native_batch_norm _native_batch_norm_legit
    _native_batch_norm_legit_functional _batch_norm_no_update
    _batch_norm_with_update_functional linalg_vector_norm addmv
    upsample_nearest1d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d dist
    view_copy permute_copy narrow_copy
"""


@functools.cache
def decompositions() -> dict[Any, Any]:
    further = [getattr(torch.ops.aten, name) for name in _DECOMPOSED.split()]
    table = _decomp._core_aten_decompositions_post_autograd() | _decomp.get_decompositions(further)
    table[torch.ops.aten.var_mean.correction] = _variance_and_mean
    # A random one would then draw other numbers from the same seed.
    kept = {x for x in table if x in CLAIMED or _is_random(x)}
    return {x: function for x, function in table.items() if x not in kept}


def _variance_and_mean(x: Any, dim: Any = None, *, keepdim: bool = False, **options: Any) -> Any:
    """PyTorch's own goes down to primitives that nothing translates."""
    return torch.var(x, dim, keepdim=keepdim, **options), torch.mean(x, dim, keepdim)


def _is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def tensors_of(node: torch.fx.Node) -> Iterator[torch.Tensor]:
    """What it makes, and what it reads."""
    values = tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
    return (x for x in values if isinstance(x, torch.Tensor))


def arguments_of(node: torch.fx.Node) -> dict[str, Any]:
    """By name, with the defaults."""
    declared = node.target._schema.arguments
    named = {x.name: x.default_value for x in declared if x.has_default_value()}
    named |= dict(zip((x.name for x in declared), node.args, strict=False)) | dict(node.kwargs)
    return {x.name: named.get(x.name) for x in declared}


def why_not(node: torch.fx.Node) -> str | None:
    """For a call that gives tensors."""
    if node.target is operator.getitem:
        return None
    if node.target not in CLAIMED:
        is_random = _is_random(node.target)
        return "it draws random numbers, as after `train()`" if is_random else "it is not supported"
    for tensor in tensors_of(node):
        if tensor.dtype not in TYPES:
            return f"tensors of type {type_name(tensor.dtype)} are not supported"
        if tensor.layout != torch.strided or tensor.is_neg() or tensor.is_nested:
            return "only plain, dense tensors are supported"
    if node.target in FIRST_ONLY and any(x.args[1] and x.users for x in node.users):
        return "only its first result is supported"
    return None
