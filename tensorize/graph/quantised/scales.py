"""Leave quantised operands narrow in memory, for their contraction to scale as it loads them."""

from collections.abc import Container
from dataclasses import replace

import numpy as np
from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.graph.dtypes import is_quantised
from tensorize.graph.expressions import (
    Buffer,
    Expr,
    cast,
    children,
    dtype_of,
    load,
    loads_in,
    new_buffer,
    rewrite,
    shape_of,
    size_of,
)
from tensorize.graph.fold import inline
from tensorize.graph.ir import Graph, Recipe, Stage
from tensorize.sizes import typical

ARITHMETIC = (tirx.Cast, tirx.Add, tirx.Sub, tirx.Mul)
# One scale serves at least this many elements.
SMALLEST_GROUP = 8
NARROWER = {
    "int8": ("int4",),
    "uint8": ("uint4",),
    "float32": ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
}
# Ordinary weights fail on their first few elements.
SAMPLE = 64


def scale_on_load(graph: Graph) -> None:
    """In each tiled product, put each dequantisation in the place of its result."""
    scalings: dict[Buffer, Stage] = {}
    for at, node in enumerate(graph.nodes):
        if not isinstance(node, Stage):
            continue
        if node.reduction is None and _may_scale(node, scalings):
            if is_scaling(opened := inline(node, scalings)):
                scalings[node.output] = opened
        elif node.reduction and node.mapping:
            read = {x.source for x in loads_in(node.reduction.term)}
            for buffer in read & graph.recipes.keys() - scalings.keys():
                recipe = _narrowed(graph.recipes[buffer])
                if is_scaling(recipe.stage):
                    scalings[buffer] = recipe.stage
                    graph.constants |= recipe.constants
            if read & scalings.keys():
                graph.nodes[at] = replace(inline(node, scalings), value=node.value).simplified()
    graph.remove_unused()


def _narrowed(recipe: Recipe) -> Recipe:
    """With its largest constant in the narrowest type that holds it. Importers widen codes."""
    wide = max(recipe.constants, key=size_of, default=None)
    if wide is None or len(recipe.constants) < 2:
        return recipe
    others = dict(recipe.constants)
    array = others.pop(wide)
    for dtype in NARROWER.get(dtype_of(wide), ()):
        if _fits(array.reshape(-1)[:SAMPLE], dtype) and _fits(array, dtype):
            codes = new_buffer(shape_of(wide), dtype, wide.name)

            def widened(read: Expr, codes: Buffer = codes) -> Expr:
                is_code = read.source.same_as(wide)
                return cast(dtype_of(wide), load(codes, read.indices)) if is_code else read

            stage = replace(recipe.stage, value=rewrite(recipe.stage.value, TensorLoad, widened))
            return Recipe(stage, others | {codes: array.astype(dtype)})
    return recipe


def _fits(array: np.ndarray, dtype: str) -> bool:
    with np.errstate(all="ignore"):
        return np.array_equal(array.astype(dtype).astype(array.dtype), array)


def _may_scale(stage: Stage, scalings: Container[Buffer]) -> bool:
    is_plain = all(isinstance(at, tirx.Var | tirx.IntImm) for at in stage.indices)
    return is_plain and any(x in scalings or is_quantised(dtype_of(x)) for x in stage.reads)


def is_scaling(stage: Stage) -> bool:
    """Whether it widens one tensor of codes, with scales and zero points that are far fewer."""
    sizes = {x.source: typical(size_of(x.source)) for x in loads_in(stage.value)}
    if not sizes or is_quantised(dtype_of(stage.output)) or not _is_arithmetic(stage.value):
        return False
    *scales, codes = sorted(sizes, key=sizes.__getitem__)
    are_few = all(sizes[x] * SMALLEST_GROUP <= sizes[codes] for x in scales)
    return is_quantised(dtype_of(codes)) and are_few


def _is_arithmetic(value: Expr) -> bool:
    if isinstance(value, TensorLoad):
        return not loads_in(value.indices)
    if isinstance(value, ARITHMETIC):
        return all(map(_is_arithmetic, children(value)))
    return isinstance(value, tirx.IntImm | tirx.FloatImm)
