"""Make one launch of the products that round the same rows to bytes, and of what makes the rows.

So a decoder's norm, its projections and its gate need one pass over the rows, and one barrier.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import tvm_ffi

from tensorize.frontend.actions import Extend
from tensorize.graph.ir import Control, Opaque
from tensorize.graph.reads import reads_of
from tensorize.kernels.kernel import Kernel
from tensorize.rules.blocks import InBlocks
from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Buffer,
    Expr,
    Var,
    extent_of,
    loads_in,
    size_of,
    substitute,
    unravel,
)

Launch = Kernel | Opaque | Control
MOST_PRODUCTS = 4
# A product is moved past at most so many launches that it does not depend on.
FARTHEST_MOVE = 8


def joined_by_rows(launches: Iterable[Launch]) -> list[Launch]:
    joined: list[Launch] = []
    for new in launches:
        is_product = isinstance(new, Kernel) and isinstance(new.mapping, InBlocks)
        at = _host(joined, new) if isinstance(new, Kernel) and is_product else None
        if at is None:
            joined.append(new)
        else:
            joined[at] = _with_part(joined[at], new)  # type: ignore[arg-type]
    return joined


def point_of(product: Kernel, row: Expr, column: Expr, k: Expr) -> dict[Var, Expr]:
    assert product.mapping
    roles = product.mapping.roles
    return unravel(row, roles.m) | unravel(column, roles.n) | unravel(k, roles.k)


def chains_of(products: Sequence[Kernel]) -> list[list[Kernel]]:
    """A product whose epilogue reads another's result follows it, tile by tile."""
    chains: list[list[Kernel]] = []
    for product in products:
        followed = [x for x in chains if _written(x).intersection(product.parameters)]
        if followed:
            followed[0].append(product)
        else:
            chains.append([product])
    return chains


def _written(kernels: Iterable[Kernel]) -> set[Buffer]:
    return {stage.output for kernel in kernels for stage in kernel.stages}


def _host(earlier: Sequence[Launch], new: Kernel) -> int | None:
    for at in reversed(range(max(0, len(earlier) - FARTHEST_MOVE), len(earlier))):
        launch = earlier[at]
        if isinstance(launch, Control) and isinstance(launch.action, Extend):
            continue
        if not isinstance(launch, Kernel):
            return None
        if _shares_rows(launch, new) or _makes_rows(launch, new):
            return at
        if _written([launch]).intersection(new.parameters):
            return None
    return None


def _with_part(host: Kernel, new: Kernel) -> Kernel:
    return Kernel(
        host.stages + new.stages,
        tuple(dict.fromkeys(host.parameters + new.parameters)),
        host.constants | new.constants,
        quantised={**host.quantised, **new.quantised},
        parts=(*(host.parts or [host]), new),
    )


class _Point:
    """The same element of several products."""

    def __init__(self, product: Kernel) -> None:
        assert product.mapping
        axes = [Axis.new("at", extent) for extent in product.mapping.roles.shape]
        self.at, self.bounds = [x.var for x in axes], Bounds(axes)

    def of(self, product: Kernel, value: Expr) -> Expr:
        return self.bounds.simplify(substitute(value, point_of(product, *self.at)))


def _makes_rows(launch: Kernel, new: Kernel) -> bool:
    """Whether each row of A needs no more of that launch than its own row."""
    assert new.mapping
    rows, made, point = extent_of(launch.rows), _written([launch]), _Point(new)
    if launch.mappings or not launch.rows or rows != new.mapping.roles.shape.m:
        return False
    reads = [x for x in loads_in(point.of(new, new.stages[0].term.a)) if x.source in made]
    for read in reads:
        length = size_of(read.source) // rows
        offset = point.bounds.simplify_index(read.indices[0] - point.at[0] * length)
        if not point.bounds.is_within(offset, length):
            return False
    return bool(reads)


def _shares_rows(launch: Kernel, new: Kernel) -> bool:
    first, products = launch.leader, [x for x in launch.parts or [launch] if x.mapping]
    if not isinstance(first.mapping, InBlocks) or len(products) >= MOST_PRODUCTS:
        return False
    if _staging(first) != _staging(new):
        return False
    point, (stage,) = _Point(new), new.stages
    if not tvm_ffi.structural_equal(*(point.of(x, x.stages[0].term.a) for x in (first, new))):
        return False
    followed = [x for x in chains_of(products) if _written(x).intersection(new.parameters)]
    assert new.mapping
    return len(followed) <= 1 and all(
        other.mappings[0].roles.shape == new.mapping.roles.shape
        and tvm_ffi.structural_equal(point.of(new, read), point.of(other, other.stages[0].written))
        for chain in followed
        for other in chain
        for read in reads_of(stage, other.stages[0].output)
    )


def weights_of(product: Kernel) -> Expr:
    (read,) = loads_in(product.stages[0].term.b)
    return read


def _staging(product: Kernel) -> tuple[object, ...]:
    """All that A's bytes depend on."""
    mapping, record = product.mapping, product.quantised[weights_of(product).source]
    assert isinstance(mapping, InBlocks)
    m, _, k = mapping.roles.shape
    zero = record.codes.dtype, record.zeros is None, record.shared_zero
    return m, k, mapping.block, mapping.bits, mapping.instruction, mapping.dot, zero
