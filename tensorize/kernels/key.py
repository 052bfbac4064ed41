"""Names for kernels: one that tuning records are filed under, and one that finds equal kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm.ir import TensorLoad

from tensorize.graph.mapping import Mapping
from tensorize.kernels.kernel import Kernel
from tensorize.kernels.sized import at_typical_sizes, symbols_of
from tensorize.kernels.strides import IRREGULAR, stride_in
from tensorize.rules.blocks import InBlocks
from tensorize.rules.contraction import operands
from tensorize.rules.winograd.choice import Winograd
from tensorize.tir.expressions import Axis, Expr, as_choice, dtype_of, loads_in


def contraction_key(kernel: Kernel) -> str:
    """The instruction, the extents, and how each operand lies in memory; not the epilogue.

    Databases store it, so its spelling must not change.
    """
    kernel = at_typical_sizes(kernel)
    assert kernel.mapping is not None
    (stage,), roles, record = kernel.stages, kernel.mapping.roles, kernel.mapping.instruction
    # Among several that were requested, the choice is a configuration's.
    record = next(iter(kernel.mapping.requested), record)
    a, b = operands(stage)

    def strides(read: Expr, axes: Sequence[Axis]) -> str:
        steps = (stride_in(read.indices[0], axis) for axis in axes)
        return ",".join("?" if step == IRREGULAR else str(step) for step in steps)

    def operand(value: Expr, axes: Sequence[Axis]) -> str:
        reads = loads_in(value)
        if all(read.source in kernel.constants for read in reads):
            return "quantised" if any(x.source in kernel.quantised for x in reads) else "constant"
        form = (
            "" if isinstance(value, TensorLoad) else "padded:" if as_choice(value) else "computed:"
        )
        return f"{form}{dtype_of(reads[-1])}[{strides(reads[-1], axes)}]"

    # Its configurations are of another kind, and so must be its records.
    return _method(kernel.mapping) + " ".join(
        [
            record.name if record else f"plain.{dtype_of(a)}",
            *(
                f"{x}={'x'.join(str(i.extent) for i in axes) or 1}"
                for x, axes in roles.classes.items()
            ),
            f"a={operand(a, roles.batch + roles.m + roles.k)}",
            f"b={operand(b, roles.batch + roles.k + roles.n)}",
            f"c=[{strides(stage.written, roles.batch + roles.m + roles.n)}]",
        ]
    )


def _method(mapping: Mapping) -> str:
    if isinstance(mapping, InBlocks):
        return f"blocks{mapping.block}.{mapping.bits}."
    return "winograd." if isinstance(mapping, Winograd) else ""


class Signature:
    """Equal for kernels that differ only in which buffers they are given."""

    def __init__(self, kernel: Kernel) -> None:
        def axes(among: Sequence[Axis]) -> list[Any]:
            return [[axis.var, str(axis.extent)] for axis in among]

        parts: list[Any] = [list(kernel.parameters), list(kernel.temporaries), axes(kernel.rows)]
        parts.append([kernel.may_flush, *(x in kernel.constants for x in kernel.parameters)])
        forms = {buffer: record.form for buffer, record in kernel.quantised.items()}
        parts.append([forms.get(buffer, "") for buffer in kernel.parameters])
        for part in kernel.parts:
            parts += [len(part.stages), list(part.temporaries), axes(part.rows)]
        for stage in kernel.stages:
            parts += [axes(stage.axes), stage.output, list(stage.indices)]
            if reduction := stage.reduction:
                parts += [str(reduction.combiner), axes(reduction.axes), reduction.total]
                parts.append(reduction.is_unread_elsewhere)
            if softmax := stage.softmax:
                parts += [axes([softmax.query, softmax.value, *softmax.product.axes])]
                parts += [
                    bool(softmax.part),
                    softmax.share,
                    softmax.reciprocal,
                    softmax.product.total,
                ]
                parts += [softmax.drops_nan, str(softmax.causal and softmax.causal.fill)]
            parts.append(stage.expressions)
        for mapping in kernel.mappings:
            parts += map(axes, mapping.roles.classes.values())
            parts.append(mapping.instruction.name if mapping.instruction else "")
            parts += [_method(mapping), mapping.may_skip_padding, mapping.padded, mapping.promotes]
            parts.append(mapping.is_symmetric)
        parts += [symbol.key for symbol in symbols_of(kernel)]  # TVM would take any for another
        # TVM compares the types of free variables, and so the buffers' shapes.
        self._parts = tvm_ffi.Array(parts)
        self._hash = int(tvm_ffi.structural_hash(self._parts, map_free_vars=True))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Signature) and bool(
            tvm_ffi.structural_equal(self._parts, other._parts, map_free_vars=True)
        )
