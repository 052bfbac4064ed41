"""Cut sums that would leave a GPU's processors idle into parts, and add those up afterwards.

Each part has a place of its own and they are added in order, so a result is the same in every run.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorize.compiler.attention import in_parts_of_keys
from tensorize.frontend.quantised import Quantised
from tensorize.graph.ir import Graph, Stage
from tensorize.intrin.instruction import Form
from tensorize.kernels.grouping import tiled_kernel
from tensorize.kernels.simt.device import Device
from tensorize.kernels.simt.spreading import parts_of_product, parts_of_reduction
from tensorize.kernels.strides import by_stride, main_address
from tensorize.rules.long_sums import in_parts
from tensorize.sizes import Extent, is_fixed, typical
from tensorize.support.integers import ceil_div, round_up
from tensorize.targets.target import Target
from tensorize.tir.expressions import Axis, extent_of, load, new_buffer, unravel
from tensorize.tir.indices import fused

# A part that is a multiple of this keeps its runs and its tiles whole.
WHOLE = 64


def spread_sums(graph: Graph, target: Target) -> None:
    if not (device := target.device):
        return

    def spread(stage: Stage) -> Sequence[Stage]:
        if not stage.reduced or (stage.reduction and stage.reduction.only_if is not None):
            return [stage]
        stage = replace(stage, axes=by_stride(stage.axes, stage.indices[0]))
        if stage.softmax:
            attention = tiled_kernel(stage, graph).attention
            assert attention
            return in_parts_of_keys(stage, target.parts_of_attention(attention))
        # Codes are packed for whole axes, and a product with few rows has narrow enough tiles.
        if any(isinstance(graph.constants.get(x), Quantised) for x in stage.reads):
            return [stage]
        if stage.mapping and stage.mapping.form is Form.SCALED:
            return [stage]
        if not stage.mapping:
            return _reduction(stage, device)
        return _product(stage, graph, device) if target.may_split(stage.mapping) else [stage]

    graph.rewrite(spread)


def _reduction(stage: Stage, device: Device) -> Sequence[Stage]:
    if (parts := parts_of_reduction(stage, device)) == 1:
        return [stage]
    axes = by_stride(stage.reduced, main_address(stage.term))
    terms = Axis.new("term", extent_of(axes))
    stage = stage.substituted(unravel(terms.var, axes)).with_reduction(axes=(terms,))
    return _cut(stage, terms, _length(terms.extent, parts, WHOLE))


def _product(stage: Stage, graph: Graph, device: Device) -> Sequence[Stage]:
    assert stage.mapping
    if (parts := parts_of_product(stage.mapping, device)) > 1:
        record, options = stage.mapping.instruction, [parts, parts // 2, 2 * parts]
        about, names = record.name if record else "plain", list(map(str, options))
        parts = int(graph.choices.pick("parts", about, stage.all_axes, names, [stage.source]))
    if parts == 1:
        return [stage]
    mapping = tiled_kernel(stage, graph).mapping
    assert mapping
    k = mapping.roles.k
    cuts = [(x, _length(x.extent, parts, WHOLE if x is k[-1] else 1)) for x in k]

    def rank(cut: tuple[Axis, int]) -> tuple[bool, bool, int]:
        axis, length = cut
        count = ceil_div(typical(axis.extent), length)
        return count < parts, bool(axis.extent % length), abs(count - parts)

    axis, length = min(cuts, key=rank)
    # A window that ends in padding could be neither copied in runs nor slid by TMA.
    is_whole = len(k) == 1 or not axis.extent % length
    return _cut(stage, axis, length) if is_whole and length < typical(axis.extent) else [stage]


def _length(extent: Extent, parts: int, step: int) -> int:
    """For at least about so many parts. Those of one length need no padding."""
    longest = max(step, round_up(ceil_div(typical(extent), parts), min(step, 8)) // step * step)
    if not is_fixed(extent):
        return longest
    for multiple in (step, min(step, 8)):
        for length in range(longest, longest * 2 // 3, -multiple):
            if extent % length == 0:
                return length
    return longest


def _cut(stage: Stage, axis: Axis, length: int) -> Sequence[Stage]:
    parts, joined = in_parts(stage, axis, length)
    flat = new_buffer([extent_of(parts.axes)], str(parts.output.ty.dtype), "parts")
    element = load(flat, [fused(parts.axes)])
    parts = replace(parts, output=flat, indices=tuple(element.indices))
    return parts.simplified(), joined.with_reduction(term=element).on_new_axes({}).simplified()
