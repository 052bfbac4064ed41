"""Write several expressions that differ only in their constants as one."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.graph.ir import Graph
from tensorize.tir.expressions import (
    Axis,
    Buffer,
    Expr,
    call_name,
    children,
    constant,
    dtype_of,
    is_float,
    load,
    new_buffer,
    rebuild,
    shape_of,
)

# Each leaves every float as it is, the sign of zero included.
_IDENTITIES = {tirx.Mul: 1.0, tirx.Div: 1.0, tirx.Add: -0.0}
_NUMBERS = (tirx.FloatImm, tirx.IntImm)


class UnlikeError(Exception):
    """They differ in more than their constants."""


class Unifier:
    """Finds one expression that is each of several, at its own value of the `member` axis.

    It adds stacked constants to the graph. `tables` has those made so far, by their parts, so that
    layers that share their weights still do.
    """

    def __init__(self, graph: Graph, member: Axis, tables: dict[Hashable, Buffer]) -> None:
        self.constants, self.member, self.tables = graph.constants, member, tables

    def unified(self, forms: Sequence[Expr]) -> Expr:
        first = forms[0]
        if len({dtype_of(x) for x in forms}) > 1:
            raise UnlikeError
        if all(tvm_ffi.structural_equal(first, x) for x in forms):
            return first
        if all(map(self._is_constant, forms)):
            return self._table(forms)
        if len({(type(x), call_name(x), len(children(x))) for x in forms}) > 1:
            return self.unified(self._padded(forms))
        if isinstance(first, TensorLoad | tirx.Var | tirx.Let):
            raise UnlikeError
        return rebuild(first, [self.unified(x) for x in zip(*map(children, forms), strict=True)])

    def _is_constant(self, value: Expr) -> bool:
        is_read = isinstance(value, TensorLoad) and value.source in self.constants
        return is_read or isinstance(value, _NUMBERS)

    def _padded(self, forms: Sequence[Expr]) -> list[Expr]:
        """Give a scale or a bias that changes nothing to those that lack one."""
        for kind, identity in _IDENTITIES.items() if is_float(dtype_of(forms[0])) else ():
            for model in (x for x in forms if isinstance(x, kind)):
                number = constant(identity, dtype_of(model))
                if self._is_constant(model.b):
                    return [x if isinstance(x, kind) else kind(x, number) for x in forms]
                if self._is_constant(model.a) and kind is not tirx.Div:
                    return [x if isinstance(x, kind) else kind(number, x) for x in forms]
        raise UnlikeError

    def _table(self, forms: Sequence[Expr]) -> Expr:
        reads = [x for x in forms if isinstance(x, TensorLoad)]
        shape, at = (shape_of(reads[0].source), list(reads[0].indices)) if reads else ((), [])
        if not all(
            shape_of(x.source) == shape and tvm_ffi.structural_equal(x.indices, reads[0].indices)
            for x in reads
        ):
            raise UnlikeError
        dtype = dtype_of(forms[0])
        parts = (dtype, *(x.source if isinstance(x, TensorLoad) else repr(x.value) for x in forms))
        if parts not in self.tables:
            self.tables[parts] = new_buffer([len(forms), *shape], dtype, "stacked")
            self.constants[self.tables[parts]] = np.stack(
                [
                    self.constants[x.source]
                    if isinstance(x, TensorLoad)
                    else np.full(shape, x.value, dtype)
                    for x in forms
                ]
            )
        return load(self.tables[parts], [self.member.var, *at])
