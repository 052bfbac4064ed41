"""Which tiles Winograd's form computes well enough, by the bound of `rules/winograd/floor.py`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from tensorize.graph.ir import Combiner, Constants, Reduction, Stage
from tensorize.kernels.code import UNROLLED
from tensorize.kernels.cpu.loops import write_stage
from tensorize.kernels.cpu.vectors import CpuWriter
from tensorize.kernels.cpu.winograd.plan import Plan
from tensorize.kernels.kernel import Argument, Packer, Scratch
from tensorize.rules.winograd.choice import Slide
from tensorize.rules.winograd.floor import LEVELS, MOST_CONTRAST, Floor
from tensorize.tir.dtypes import f32
from tensorize.tir.expressions import (
    Axis,
    Buffer,
    Expr,
    Var,
    bytes_of,
    constant,
    extent_of,
    index,
    load,
    new_buffer,
    shared,
    substitute,
)
from tensorize.tir.indices import fused

# Beyond these, a sum of squares may have lost its digits.
LEAST_ENERGY, MOST_ENERGY = constant(1e-30, "float32"), constant(1e30, "float32")


class Guard:
    """An energy is a sum of squares. Each window allows its tile's data a certain energy."""

    def __init__(self, writer: CpuWriter, plan: Plan) -> None:
        self.writer, self.problem, self.tiled = writer, plan.problem, plan.convolution
        tiled = self.tiled
        self.floor = new_buffer([2 * len(LEVELS) + extent_of(tiled.channels)], "float32", "floor")
        # Of the padded image, and of the results.
        self.pixels = [*tiled.images, *(Axis.new("pixel", x.reach) for x in (tiled.y, tiled.x))]
        self.windows = [*tiled.images, tiled.y.position, tiled.x.position]
        self.sizes, self.squares, self.energies, self.allowed = scratch = [
            new_buffer([extent_of(axes)], "float32", name)
            for axes, names in ((self.pixels, "sizes squares"), (self.windows, "energies allowed"))
            for name in names.split()
        ]
        self.arguments: dict[Buffer, Argument] = {
            self.floor: Packer(bytes_of(self.floor), self._pack_floor)
        }
        self.arguments |= {buffer: Scratch(bytes_of(buffer)) for buffer in scratch}

    def _pack_floor(self, constants: Constants, into: np.ndarray) -> None:
        floor = Floor.of(self.tiled.filters(self.problem.stage.term.b, constants))
        into.view("float32")[:] = np.concatenate([floor.gains, floor.losses, floor.scales])

    def prepare(self, parallel: bool) -> None:
        writer, tiled = self.writer, self.tiled
        *_, down, across = self.pixels
        slides = (tiled.y, down), (tiled.x, across)
        # The data depends on a position and its tap through one place, so the tap can reach all.
        at_pixel = {x.position.var: index(0) for x, _ in slides} | {
            x.tap.var: y.var for x, y in slides
        }
        scale = load(self.floor, [2 * len(LEVELS) + fused(tiled.channels)])
        data = substitute(self.problem.stage.term.a, at_pixel) * scale
        for row in writer.points(self.pixels[:-1], parallel):
            for into, term in (self.sizes, tirx.abs(data)), (self.squares, data * data):
                self._sum(into, self.pixels, row, term, tiled.channels)

        in_window = {y.var: x.position.var * x.stride + x.tap.var for x, y in slides}
        pixel, taps = substitute(fused(self.pixels), in_window), [tiled.y.tap, tiled.x.tap]
        for row in writer.points(self.windows[:-1], parallel):
            self._sum(self.energies, self.windows, row, load(self.squares, [pixel]), taps)
            self._sum(self.allowed, self.windows, row, load(self.sizes, [pixel]), taps, self._limit)

    def _sum(
        self,
        into: Buffer,
        axes: Sequence[Axis],
        row: dict[Var, Expr],
        term: Expr,
        over: Sequence[Axis],
        result: Callable[[Expr], Expr] = lambda total: total,
    ) -> None:
        total = tirx.Var("total", "float32")
        reduction = Reduction(Combiner.SUM, tuple(over), term, total)
        stage = Stage(into, (fused(axes),), (axes[-1],), result(total), "", reduction)
        write_stage(self.writer, stage.substituted(row), self.problem.machine, parallel=False)

    def _limit(self, size: Expr) -> Expr:
        """Negative where the window's own norms are in doubt."""
        energy, levels = load(self.energies, [fused(self.windows)]), range(len(LEVELS))
        norm = tirx.sqrt(energy)
        bounds = (
            load(self.floor, [at]) * size - load(self.floor, [len(LEVELS) + at]) * norm
            for at in levels
        )
        most = functools.reduce(tirx.Max, bounds, f32(0))
        most = tirx.Min(most, norm * f32(MOST_CONTRAST))
        is_known = tirx.all(energy > LEAST_ENERGY, energy < MOST_ENERGY)
        unknown = tirx.Select(tirx.EQ(size, f32(0)), f32(0), f32(-1))
        return tirx.Select(is_known, shared(most, lambda x: x * x), unknown)

    def passes(self, corner: dict[Var, Expr]) -> Expr:
        """For the tile with that first result."""
        writer, y, x = self.writer, self.tiled.y, self.tiled.x

        def at(buffer: Buffer, *steps: int | Expr) -> Expr:
            moved = dict(corner)
            for slide, step in zip((y, x), steps, strict=True):
                moved[slide.position.var] += step
                if slide.position.extent % slide.outputs != 0:
                    last = index(slide.position.extent - 1)
                    moved[slide.position.var] = tirx.min(moved[slide.position.var], last)
            return load(buffer, [substitute(fused(self.windows), moved)])

        least = writer.allocate([1], "float32", "least", on_stack=True)
        writer.store(least, [0], MOST_ENERGY)
        with writer.loop(y.outputs, UNROLLED) as i, writer.loop(x.outputs, UNROLLED) as j:
            new, old = at(self.allowed, i, j), load(least, [0])
            writer.store(least, [0], tirx.Select(new < old, new, old))
        energies = (at(self.energies, i, j) for i in _covering(y) for j in _covering(x))
        verdict = writer.allocate([1], "int32", "passes", on_stack=True)
        is_met = functools.reduce(tirx.Add, energies) <= load(least, [0])
        writer.store(verdict, [0], tirx.Cast("int32", is_met))
        return load(verdict, [0]) > 0


def _covering(slide: Slide) -> list[int]:
    """A few of a tile's results, whose windows hold all its data between them."""
    step = max(1, slide.tap.extent // slide.stride)
    return sorted({*range(0, slide.outputs, step), slide.outputs - 1})
