"""Copy a large product's operand once, where a GPU would convert or gather it for every tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.graph.ir import Graph, Reduction, Stage
from tensorize.intrin.instruction import Form, Unit
from tensorize.intrin.lanes import operand_of
from tensorize.kernels.grouping import tiled_kernel
from tensorize.kernels.simt.device import VECTOR_BYTES
from tensorize.kernels.sized import symbols_of
from tensorize.kernels.strides import by_stride, main_address, stride_in
from tensorize.sizes import is_fixed, typical
from tensorize.support.integers import round_up
from tensorize.targets.target import Target
from tensorize.tir.dtypes import converted, unpadded
from tensorize.tir.expressions import (
    Axis,
    Expr,
    cast,
    constant,
    dtype_of,
    extent_of,
    load,
    loads_in,
    new_buffer,
    ravel,
    rewrite,
    shape_of,
    size_of,
    sizes_in,
    substitute,
    unravel,
    vars_in,
)
from tensorize.tir.indices import fused
from tensorize.tir.storage import loaded, stored

# A launch costs about as much as so many multiply-accumulates on a matrix unit. A copy pays where
# each element is then multiplied so many times.
LEAST_MACS, LEAST_USES, LEAST_QUERIES = 1 << 27, 384, 256
# For an image: the same, and how much larger padding alone may make its channels.
LEAST_IMAGE_MACS, LEAST_FILTERS, MOST_PADDING = 1 << 22, 16, 1.34


def _is_on_matrix_unit(stage: Stage) -> bool:
    record = stage.mapping and stage.mapping.instruction
    is_whole = record and record.unit is Unit.MATRIX and operand_of(record, "a").bits >= 8
    return bool(record and is_whole and record.form is not Form.SCALED) and not stage.softmax


def copy_operands(graph: Graph, target: Target) -> None:
    """On a flattened graph."""

    def copied(stage: Stage) -> Sequence[Stage]:
        if not (stage.mapping and _is_on_matrix_unit(stage) and is_fixed(stage.points)):
            return [stage]
        copies = []
        for name, uses in zip("ba", stage.mapping.roles.shape, strict=False):
            value = getattr(stage.term, name)
            if stage.points < LEAST_MACS or uses < LEAST_USES or graph.is_constant(value):
                continue
            kernel = tiled_kernel(stage, graph)
            if not symbols_of(kernel) and not target.takes_as_it_lies(kernel, name):
                assert kernel.mapping
                *made, stage = _with_copy(stage.remapped(kernel.mapping), name)
                copies += made
        return [*copies, stage]

    if target.device:
        graph.rewrite(copied)


def copy_keys(graph: Graph, target: Target) -> None:
    """K and V, if they are computed or converted. On a flattened graph."""
    if target.device:
        graph.rewrite(lambda x: _with_narrow_keys(x) if x.softmax and is_fixed(x.points) else x)


def _with_narrow_keys(stage: Stage) -> list[Stage]:
    softmax, copies = stage.softmax, []
    assert softmax
    if (
        4 * stage.points // softmax.value.extent < LEAST_MACS
        or softmax.query.extent < LEAST_QUERIES
    ):
        return [stage]

    def narrow(product: Reduction) -> Expr:
        record = product.mapping and product.mapping.instruction
        if not record or record.b.staged_bytes != 2:
            return product.term
        value = stored(product.term.b, record.b.dtype)
        if isinstance(value, TensorLoad) or sizes_in(value):
            return product.term
        axes = by_stride(
            (x for x in stage.all_axes if x.var in vars_in(value)), main_address(value)
        )
        tensor = new_buffer([extent_of(axes)], dtype_of(value), "operand")
        copies.append(copy := Stage(tensor, (fused(axes),), axes, value, stage.source))
        return tirx.Mul(product.term.a, cast("float32", loaded(copy.written, record.b.dtype)))

    first, second = map(narrow, stage.products)
    softmax = replace(softmax, product=replace(softmax.product, term=first))
    stage = stage.with_reduction(term=second, softmax=softmax)
    return [*(x.on_new_axes({}).simplified() for x in copies), stage.simplified()]


def _with_copy(stage: Stage, name: str) -> list[Stage]:
    """Its lines run as the tensor's do, if a tile may lie that way, and end in zeros."""
    mapping = stage.mapping
    assert mapping and mapping.instruction
    operand, roles = mapping.operand(name), mapping.roles
    value = stored(getattr(stage.term, name), operand.staged_dtype)
    rows, k = roles.m if name == "a" else roles.n, roles.k
    batch = tuple(x for x in roles.batch if x.var in vars_in(value))
    points = extent_of(batch + rows + k)
    if not (rows and k) or points > 2 * sum(size_of(x.source) for x in loads_in(value)):
        return [stage]  # a window, which a copy would blow up
    is_across = operand.bits == 16 and stride_in(main_address(value), rows[-1]) == 1
    lines, along = (k, rows) if is_across else (rows, k)
    length = extent_of(along)
    column = Axis.new("column", round_up(length, VECTOR_BYTES // operand.staged_bytes))
    outer = (*batch, *lines)
    tensor = new_buffer([extent_of(outer) * column.extent], operand.carrier, "operand")
    value = substitute(value, unravel(column.var, along))
    if length < column.extent:
        value = tirx.if_then_else(column.var < length, value, constant(0, operand.carrier))
    axes = tuple(x for x in (*outer, column) if x.extent > 1)
    copy = Stage(tensor, (fused(axes),), axes, value, stage.source).on_new_axes({}).simplified()
    read = load(tensor, [ravel([fused(outer), fused(along)], [extent_of(outer), column.extent])])
    factors = {"a": stage.term.a, "b": stage.term.b}
    factors[name] = cast(dtype_of(stage.term), loaded(read, operand.staged_dtype))
    stage = stage.with_reduction(term=tirx.Mul(*factors.values()))
    return [copy, stage.remapped(replace(mapping, padded=mapping.padded + name)).simplified()]


def widen_images(graph: Graph, target: Target) -> None:
    """Before the layouts are chosen."""
    if target.device:
        graph.rewrite(lambda x: _with_wide_pixels(x, graph) if _is_on_matrix_unit(x) else x)


def _with_wide_pixels(stage: Stage, graph: Graph) -> Sequence[Stage]:
    """Each pixel gets whole runs in the instruction's type: its channels and zeros, or those of a
    line of taps.
    """
    mapping = stage.mapping
    assert mapping and mapping.instruction
    value, conditions = unpadded(stage.term.a)
    roles, reads, operand = mapping.roles, loads_in([value, *conditions]), mapping.operand("a")
    is_large = typical(stage.points) >= LEAST_IMAGE_MACS and typical(roles.shape.n) >= LEAST_FILTERS
    if len(reads) != 1 or graph.is_constant(value) or not (is_large and is_fixed(roles.shape.k)):
        return [stage]
    (read,), pixels = reads, {axis.var for axis in roles.m}
    if not vars_in(rewrite(value, TensorLoad, lambda x: constant(0, dtype_of(x)))) <= set():
        return [stage]
    used = [vars_in(at) for at in read.indices]
    taps = [x for own in used if own & pixels for x in roles.k if x.var in own]
    inner, run = [x for x in roles.k if x not in taps], VECTOR_BYTES // operand.staged_bytes
    dtype = "float32" if operand.dtype == "tf32" else operand.dtype
    is_ready = extent_of(inner) % run == 0 and dtype_of(read) == dtype
    if is_ready or not taps or len(set(taps)) < len(taps):
        return [stage]
    while taps and round_up(extent_of(inner), run) > MOST_PADDING * extent_of(inner):
        inner.insert(0, taps.pop())
    kept, folded = ({axis.var for axis in axes} for axes in (taps, inner))
    if any(own & kept and own & folded for own in (*used, *map(vars_in, conditions))):
        return [stage]

    # The image keeps each dimension along which a tap still slides, and the axes of the others.
    inside = [x for x in conditions if not vars_in(x) & kept]
    outside = [x for x in conditions if vars_in(x) & kept]
    axes, places, indices = [], [], []
    for at, own, extent in zip(read.indices, used, shape_of(read.source), strict=True):
        free = [x for x in roles.batch + roles.m if x.var in own and x not in axes]
        axes += [Axis.new("line", extent)] if own & kept else free
        places += [at] if own & kept else [x.var for x in free]
        indices.append(axes[-1].var if own & kept else at)
    if not vars_in(inside) <= {axis.var for axis in (*axes, *inner)}:
        return [stage]
    channel = Axis.new("channel", round_up(extent_of(inner), run))
    exists, split = channel.var < extent_of(inner), unravel(channel.var, inner)
    element = converted(rewrite(value, TensorLoad, lambda x: load(x.source, indices)), dtype)
    element = _or_zero(substitute(element, split), [exists, *substitute(inside, split)])
    image = Stage.of(element, [*axes, channel], "image", stage.source).on_new_axes({})

    a = _or_zero(cast(dtype_of(stage.term), load(image.output, [*places, channel.var])), outside)
    b, k = _or_zero(substitute(stage.term.b, split), [exists]), (*taps, channel)
    stage = stage.with_reduction(axes=k, term=tirx.Mul(a, b))
    stage = stage.remapped(replace(mapping, roles=replace(roles, k=k)))
    return image.simplified(), stage.simplified()


def _or_zero(value: Expr, conditions: Sequence[Expr]) -> Expr:
    for condition in reversed(conditions):
        value = tirx.if_then_else(condition, value, constant(0, dtype_of(value)))
    return value
