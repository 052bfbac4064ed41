"""Move a tile between a tensor and shared memory by TMA, a panel at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from tensorize.intrin.nvidia.wgmma_emitters import CHUNK_BYTES, Panels
from tensorize.kernels.ring import ptx
from tensorize.kernels.ring.feeds import MAP_TYPES, Feed
from tensorize.kernels.simt.program import Program
from tensorize.tir.expressions import Expr, Var, index


@dataclass(frozen=True, eq=False)
class Boxes:
    feed: Feed
    layout: Panels
    # The blocks of a cluster that share the tile. Each copies its part of the lines to them all.
    sharers: int = 1
    rounds_to_tf32: bool = False
    # Whether its bytes count on the barrier of the first block of a pair.
    tells_leader: bool = False

    @property
    def _sides(self) -> tuple[int, int]:
        """The rows and the k of a panel."""
        along = self.layout.line_bytes // self.feed.access.item_bytes
        return (along, self.layout.lines) if self.layout.across else (self.layout.lines, along)

    @cached_property
    def map(self) -> Expr:
        width, box = self.layout.line_bytes, list(self._sides)
        box[self.layout.across] //= self.sharers
        fields = {
            "dtype": "tf32" if self.rounds_to_tf32 else MAP_TYPES[self.feed.access.item_bytes],
            "swizzle": 0 if width == CHUNK_BYTES else width,
        }
        return ptx.tensor_map(self.feed.access.tensor, fields | self.feed.fields(*box))

    def cut(
        self, rows: int, depth: int, sharer: int | Expr = 0
    ) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Each box of such a tile: its first row and k, and its offset in elements."""
        own = sharer * (self.layout.lines // self.sharers)
        for first_row in range(0, rows, self._sides[0]):
            for first_k in range(0, depth, self._sides[1]):
                row, k = (
                    (first_row, first_k + own) if self.layout.across else (first_row + own, first_k)
                )
                yield index(row), index(k), self.layout.offset(row, k, self.feed.access.item_bytes)

    def copy(self, program: Program, to: Expr, barrier: Expr, point: Mapping[Var, Expr]) -> None:
        corner, taps = ([*map(program.simplified, x)] for x in self.feed.corner(point))
        program.emit(
            ptx.copy_box(to, self.map, barrier, corner, taps, self.sharers, self.tells_leader)
        )

    def store(self, program: Program, source: Expr, point: Mapping[Var, Expr]) -> None:
        corner, _ = self.feed.corner(point)
        program.emit(ptx.store_box(self.map, source, [*map(program.simplified, corner)]))
