"""Walks over TVM's IR.

TVM's own take callbacks only, and work out the callbacks' types anew on each call, which takes
longer than walking a small expression does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tvm_ffi import _ffi_api, core
from tvm_ffi.structural import WalkOrder

_INNERMOST_FIRST = int(WalkOrder.POSTORDER)


@functools.cache
def _type_numbers(kind: Any) -> tuple[int, ...]:
    kinds = kind if isinstance(kind, tuple) else (kind,)
    return tuple(core.TypeSchema.from_annotation(x).origin_type_index for x in kinds)


def collect(node: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    callbacks = [(number, found.append) for number in _type_numbers(kind)]
    _ffi_api.StructuralWalk(node, callbacks, [], _INNERMOST_FIRST)
    return found


def mapped(node: Any, *changes: tuple[Any, Callable[[Any], Any]]) -> Any:
    """Apply each change to every node of its kind, innermost first."""
    raised: list[BaseException] = []

    def guarded(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """An exception that passes through TVM's map can corrupt the heap."""

        def call(old: Any) -> Any:
            try:
                return old if raised else change(old)
            except BaseException as error:
                raised.append(error)
                return old

        return call

    callbacks = [(n, guarded(change)) for kind, change in changes for n in _type_numbers(kind)]
    result = _ffi_api.StructuralMap(node, callbacks, [], _INNERMOST_FIRST)
    if raised:
        raise raised[0]
    return result
