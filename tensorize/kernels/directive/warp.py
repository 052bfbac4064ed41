"""A tile on a GPU: one warp, whose lanes fetch their own elements and keep the sums across k."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tvm import tirx

from tensorize.intrin.instruction import Instruction, Shape
from tensorize.intrin.lanes import InLanes
from tensorize.intrin.lanes_tir import bound_loop, fragments
from tensorize.intrin.operands import AXES
from tensorize.intrin.warp_emitters import WarpEmitter
from tensorize.kernels.code import UNROLLED, Writer
from tensorize.kernels.directive.tile import Tile
from tensorize.kernels.simt.device import Device
from tensorize.support.errors import TensorizeError
from tensorize.support.integers import ceil_div
from tensorize.tir.expressions import Axis, Buffer, Expr, constant, index, load, loads_in

# The side of the part of C that a warp holds at once.
PATCH = 32


class WarpTile:
    def __init__(self, tile: Tile, record: Instruction, device: Device) -> None:
        _check_scopes(tile)
        self.tile, self.record, self.dialect = tile, record, device.dialect
        self.writer, self.lane = Writer(), Axis.new("lane", self._layout("c").lanes)
        self.counts = Shape(*map(ceil_div, tile.shape, record.shape))
        rows, columns = (max(1, PATCH // step) for step in record.shape[:2])
        self.repeat = Shape(min(self.counts.m, rows), min(self.counts.n, columns), 1)
        self.columns = ceil_div(self.counts.n, self.repeat.n)
        self.patches = ceil_div(self.counts.m, self.repeat.m) * self.columns

    def statement(self, patch: Expr | None = None) -> Any:
        """For one of its `patches`, or for all of them in turn."""
        self.writer.bounds.add(self.lane)
        if patch is None:
            with self.writer.loop(self.patches, name="patch") as each:
                self._patch(each)
        else:
            self._patch(patch)
        body = self.writer.finish([]).body.block.body
        return bound_loop(self.lane.var, self.lane.extent, "threadIdx.x", body)

    def _layout(self, name: str) -> InLanes:
        layout = self.record.operands[name]
        assert isinstance(layout, InLanes)
        return layout

    def _patch(self, patch: Expr) -> None:
        writer, record, repeat = self.writer, self.record, self.repeat
        assert isinstance(record.emit, WarpEmitter)
        a, b, c = held = [fragments(record, name, repeat) for name in "abc"]
        for buffer in held:
            writer.emit(tirx.AllocBuffer(buffer))
        corner = {"m": patch // self.columns * repeat.m, "n": patch % self.columns * repeat.n}
        with self._carriers("c", c, corner) as (to, _):
            writer.emit(tirx.BufferStore(c, constant(0, record.c.dtype), to.indices))
        with writer.loop(self.counts.k, name="step") as step:
            self._fetch("a", a, self.tile.a, corner | {"k": step})
            self._fetch("b", b, self.tile.b, corner | {"k": step})
            with writer.loop(repeat.m, UNROLLED) as i, writer.loop(repeat.n, UNROLLED) as j:
                firsts = load(a, [i, 0, 0]), load(b, [j, 0, 0]), load(c, [i, j, 0])
                writer.emit(record.emit.multiply(record, *firsts))
        # All reads of C come before its writes, or TVM would put a barrier after each element.
        with self._carriers("c", c, corner) as (total, (at,)):
            update = tirx.BufferStore(c, self.tile.added(at, total), total.indices)
            writer.emit(self.tile.where(at, update))
        with self._carriers("c", c, corner) as (total, (at,)):
            writer.emit(self.tile.store(at, total))

    @contextmanager
    def _carriers(
        self, name: str, buffer: Buffer, corner: dict[str, Expr]
    ) -> Iterator[tuple[Expr, list[dict[str, Expr]]]]:
        """Each item of a lane's fragments, and the places in the tile of the elements in it."""
        layout = self._layout(name)
        axes = [Axis.new("fragment", getattr(self.repeat, role)) for role in AXES[name]]
        axes.append(Axis.new("carrier", layout.carriers))
        with self.writer.loops(axes, UNROLLED) as point:
            *numbers, carrier = point.values()

            def place(register: Expr) -> dict[str, Expr]:
                return {
                    role: self.writer.bounds.simplify_index(
                        (corner[role] + number) * getattr(self.record.shape, role)
                        + index(layout.position(role, self.lane.var, register))
                    )
                    for role, number in zip(AXES[name], numbers, strict=True)
                }

            registers = (carrier * layout.per_carrier + x for x in range(layout.per_carrier))
            yield load(buffer, point.values()), list(map(place, registers))

    def _fetch(self, name: str, buffer: Buffer, value: Expr, corner: dict[str, Expr]) -> None:
        layout = self._layout(name)

        def element(at: dict[str, Expr]) -> Expr:
            bits = self.tile.element(value, at, layout.staged_dtype)
            return self.dialect.round_to_tf32(bits) if layout.dtype == "tf32" else bits

        with self._carriers(name, buffer, corner) as (to, places):
            first, *others = map(element, places)
            high = (tirx.LShift(x, constant(layout.bits, layout.carrier)) for x in others)
            packed = functools.reduce(tirx.BitwiseOr, high, first)
            self.writer.emit(tirx.BufferStore(buffer, packed, to.indices))


def _check_scopes(tile: Tile) -> None:
    """Lanes share C out among themselves, so all must see it."""
    read = [x.source for x in loads_in([tile.a, tile.b]) if x.source.scope() != "local"]
    for buffer in (tile.output, *read):
        if buffer.scope() not in ("global", "shared", "shared.dyn"):
            raise TensorizeError(
                f"tensor_core cannot take the block {tile.settings.block} on a GPU: its buffer "
                f"{buffer.name} is in the scope {buffer.scope()}. Use shared or global; the "
                "directive makes its own fragments."
            )
