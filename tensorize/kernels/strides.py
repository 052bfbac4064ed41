"""How an address moves with an axis. These guide choices; no result depends on them."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from tensorize.graph.evaluate import evaluate
from tensorize.sizes import typical
from tensorize.sizes.tir import to_expression
from tensorize.tir.expressions import (
    Axis,
    Expr,
    dtype_of,
    extent_of,
    index,
    linear_form,
    loads_in,
    size_of,
    sizes_in,
    substitute,
    vars_in,
)

IRREGULAR = 1 << 40


@functools.lru_cache(maxsize=16)
def _at_typical_sizes(address: Expr) -> Expr:
    """With a size of 1, a stride that varies would pass for a neighbour's."""
    sizes = {to_expression(x.size): max(x.typical, 2) for x in set(sizes_in(address))}
    return substitute(address, sizes) if sizes else address


def stride_in(address: Expr, axis: Axis) -> int:
    """The distance between the first two points of an axis, with all other axes at 0."""
    used = vars_in(address)
    if axis.var not in used:
        return 0
    address = _at_typical_sizes(address)
    if linear := linear_form(address, [axis]):
        return abs(linear[0][0]) or IRREGULAR
    reads = loads_in(address)
    if any(axis.var in vars_in(read) for read in reads):
        return IRREGULAR
    tables = {read.source: np.zeros(1, dtype_of(read)) for read in reads}
    origin = {var: np.array(0) for var in used - tables.keys()}
    first, second = (
        int(evaluate(address, [], tables, origin | {axis.var: np.array(step)})) for step in (0, 1)
    )
    # Such an axis is divided: it moves, but not at the first step.
    return abs(second - first) or IRREGULAR


def by_stride(axes: Iterable[Axis], address: Expr) -> tuple[Axis, ...]:
    """The axes, with the one that moves the address least last."""
    return tuple(sorted(axes, key=lambda axis: -(stride_in(address, axis) or IRREGULAR)))


def neighbours(axes: Sequence[Axis], address: Expr) -> Sequence[Axis]:
    """The last axes, as far as they step through neighbouring elements together."""
    first = len(axes)
    while first and stride_in(address, axes[first - 1]) == typical(extent_of(axes[first:])):
        first -= 1
    return axes[first:]


def main_read(value: Expr) -> Expr | None:
    """A value's load of its largest tensor."""
    return max(loads_in(value), key=lambda x: typical(size_of(x.source)), default=None)


def main_address(value: Expr) -> Expr:
    return index(0) if (read := main_read(value)) is None else read.indices[0]
