"""What one launch computes and moves. An artifact records it, for `bench --profile`."""

from __future__ import annotations

from collections import Counter
from typing import Any

import tvm_ffi

from tensorize.graph.ir import Opaque
from tensorize.intrin.lanes import InWarp
from tensorize.kernels.kernel import Code, Kernel
from tensorize.rules.contraction import operands
from tensorize.sizes import Extent, typical
from tensorize.tir.expressions import (
    Axis,
    Buffer,
    Expr,
    bytes_of,
    dtype_of,
    extent_of,
    loads_in,
    size_of,
    vars_in,
)


def work_of(kernel: Kernel | Opaque, code: Code) -> dict[str, Any]:
    """As JSON, with sizes where they vary. What is not known is left out."""
    moved, weights = bytes_moved(kernel)
    work: dict[str, Any] = {"bytes": moved, "weight_bytes": weights}
    if isinstance(kernel, Opaque):
        return work if kernel.products else work | {"macs": 0}
    work["macs"] = _macs(kernel) if code.macs is None else code.macs
    if totals := [x.total for x in kernel.stages if x.origin]:
        work["summed_in"] = dtype_of(totals[0])
    for mapping in kernel.mappings[:1]:
        work["shape"] = [mapping.roles.batches, *mapping.roles.shape]
        record = next(iter(code.instructions), mapping.instruction)
        work["instruction"] = record and record.name
    return work


def _macs(kernel: Kernel) -> Extent:
    """Without the zeros that fill a ragged tile."""
    if kernel.mappings:
        return sum(mapping.roles.macs for mapping in kernel.mappings)
    return extent_of(kernel.rows) * sum(x.points for x in kernel.stages if x.origin)


def bytes_moved(kernel: Kernel | Opaque) -> tuple[int, int]:
    """In all, and of constants. An element counts once, and only if the kernel touches it."""
    if isinstance(kernel, Opaque):
        return sum(map(bytes_of, set(kernel.arguments))), 0
    if kernel.parts:
        moved_by_each, weights = zip(*map(bytes_moved, kernel.parts), strict=True)
        return sum(moved_by_each), sum(weights)
    touched: Counter[Buffer] = Counter()
    packed, floats = 0, kernel.constants.difference(kernel.quantised)
    for stage in kernel.stages:
        axes, expressions = kernel.rows + stage.all_axes, stage.expressions
        if kernel.mapping and (record := kernel.mapping.instruction):
            expressions = [stage.value]
            for value, operand in zip(operands(stage), (record.a, record.b), strict=True):
                if all(read.source in floats for read in loads_in(value)):
                    # It is stored in the instruction's type.
                    bits = operand.bits if isinstance(operand, InWarp) else 8 * operand.staged_bytes
                    packed += _points(value, axes) * bits // 8
                else:
                    expressions.append(value)
        for read in {tvm_ffi.structural_hash(x): x for x in loads_in(expressions)}.values():
            touched[read.source] += _points(read, axes)
        touched[stage.output] = extent_of(kernel.rows + stage.axes)
    whole = {x: bytes_of(x) for x in kernel.parameters}
    whole |= {x: record.nbytes for x, record in kernel.quantised.items()}
    moved = {x: _share(nbytes, touched[x], size_of(x)) for x, nbytes in whole.items()}
    return packed + sum(moved.values()), packed + sum(moved[x] for x in kernel.constants)


def _share(nbytes: Extent, count: Extent, size: Extent) -> Extent:
    return nbytes if typical(count) >= typical(size) else count * typical(nbytes) // typical(size)


def _points(value: Expr, axes: tuple[Axis, ...]) -> int:
    used = vars_in(value)
    return extent_of(axis for axis in axes if axis.var in used)
