"""The kinds of emitter for an instruction that a warp issues. TVM loads once one is defined."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Any

from tensorize.intrin.instruction import Instruction, Shape
from tensorize.intrin.lanes import operand_of

if TYPE_CHECKING:
    from tensorize.intrin.lanes_tir import Copy


class WarpEmitter(ABC):
    """Emits an instruction on fragments. A fragment is passed as a load of its first carrier."""

    @abstractmethod
    def multiply(self, instruction: Instruction, a: Any, b: Any, c: Any) -> Any:
        """The statement for `c += a * b`. Further operands come as keywords."""

    def define(self, instruction: Instruction, repeat: Shape | None) -> tuple[Any, Any]:
        from tensorize.intrin import lanes_tir

        if repeat is None:
            return lanes_tir.on_tiles(instruction, self.on_tiles)
        return lanes_tir.on_fragments(instruction, self.multiply, repeat)

    def on_tiles(self, instruction: Instruction, copies: Mapping[str, Copy]) -> list[Any]:
        """The statements of one instruction on tiles in shared memory."""
        firsts = {name: copy.first for name, copy in copies.items()}
        return [
            *(copy.allocation for copy in copies.values()),
            *(self.move(instruction, copy, is_store=False) for copy in copies.values()),
            self.multiply(instruction, **firsts),
            self.move(instruction, copies["c"], is_store=True),
        ]

    def move(self, instruction: Instruction, copy: Copy, is_store: bool) -> Any:
        return copy.by_layout(is_store)


class FragmentEmitter(WarpEmitter):
    """Also moves opaque fragments. A pitch is the distance between a tile's lines, in elements."""

    @abstractmethod
    def can_transpose(self, instruction: Instruction, operand: str) -> bool:
        """Whether a tile of this operand may lie with its lines across k."""

    @abstractmethod
    def oriented(self, across: str) -> FragmentEmitter:
        """The emitter for tiles of which those named, "a" or "b" or both, have lines across k."""

    @abstractmethod
    def load(self, instruction: Instruction, operand: str, to: Any, tile: Any, pitch: Any) -> Any:
        """The statement that fills a fragment of "a", "b" or "c" from shared memory."""

    @abstractmethod
    def clear(self, instruction: Instruction, c: Any) -> Any: ...

    @abstractmethod
    def store(self, instruction: Instruction, tile: Any, pitch: Any, c: Any) -> Any: ...

    def move(self, instruction: Instruction, copy: Copy, is_store: bool) -> Any:
        # TVM takes an `address_of` for no access, so it would leave out the barriers, and for
        # one element, so it would shrink the fragment.
        first, start = copy.fragment.access_ptr("rw"), copy.tile.access_ptr("rw"[is_store])
        if is_store:
            return self.store(instruction, start, copy.pitch, first)
        return self.load(instruction, copy.name, first, start, copy.pitch)


def word_of(instruction: Instruction, name: str, first: Any) -> Any:
    """A further operand's fragment of up to four bytes, as a uint32."""
    from tensorize.intrin.lanes_tir import register_after
    from tensorize.tir.expressions import cast, constant

    bytes_ = range(operand_of(instruction, name).carriers)
    parts = (
        cast("uint32", register_after(first, at)) << constant(8 * at, "uint32") for at in bytes_
    )
    return reduce(or_, parts)
