"""Leave quantised operands narrow in memory, for their contraction to scale as it loads them."""

from collections.abc import Container
from dataclasses import replace

from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.frontend.quantised import SMALLEST_GROUP, Quantised
from tensorize.graph.ir import Graph, Stage
from tensorize.graph.reads import inline
from tensorize.sizes import typical
from tensorize.tir.dtypes import is_quantised
from tensorize.tir.expressions import (
    Buffer,
    Expr,
    children,
    dtype_of,
    extent_of,
    loads_in,
    size_of,
    vars_in,
)

ARITHMETIC = (tirx.Cast, tirx.Add, tirx.Sub, tirx.Mul)
# A smaller matrix stays in the cache as floats, which are read faster.
FEWEST_WEIGHTS = 1 << 16


def keep_codes(graph: Graph, every_operand: bool) -> None:
    """For large matrices of weights, or for every operand, even one that is no constant."""

    def marked(stage: Stage) -> Stage:
        if not stage.is_product:
            return stage
        if stage.mapping and stage.mapping.requested:  # it reads its operands as they lie
            return stage
        for read in loads_in(stage.term):
            is_codes = isinstance(graph.constants.get(read.source), Quantised)
            if is_codes and (every_operand or _is_large_matrix(read, stage)):
                return stage.with_reduction(reads_codes=True)
        return stage

    graph.rewrite(marked)
    if every_operand:
        _inline_scalings(graph)


def _is_large_matrix(read: Expr, stage: Stage) -> bool:
    used, mapping = vars_in(read), stage.mapping
    if mapping and not (len(mapping.roles.n) == 1 and mapping.roles.n[0].var in used):
        return False
    weights = typical(extent_of(axis for axis in stage.all_axes if axis.var in used))
    return len(stage.reduced) == 1 and weights >= FEWEST_WEIGHTS


def _inline_scalings(graph: Graph) -> None:
    """In each tiled product, put each dequantisation at run time in the place of its result."""
    scalings: dict[Buffer, Stage] = {}

    def inlined(stage: Stage) -> Stage:
        if stage.reduction is None and _may_scale(stage, scalings):
            if _is_scaling(opened := inline(stage, scalings)):
                scalings[stage.output] = opened
        elif stage.mapping and vars_in(stage.term) & scalings.keys():
            return replace(inline(stage, scalings), value=stage.value).simplified()
        return stage

    graph.rewrite(inlined)
    graph.remove_unused()


def _may_scale(stage: Stage, scalings: Container[Buffer]) -> bool:
    is_plain = all(isinstance(at, tirx.Var | tirx.IntImm) for at in stage.indices)
    return is_plain and any(x in scalings or is_quantised(dtype_of(x)) for x in stage.reads)


def _is_scaling(stage: Stage) -> bool:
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
