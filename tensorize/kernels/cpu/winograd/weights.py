"""The weights of a Winograd convolution, laid out at compile time."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

import numpy as np

from tensorize.graph.evaluate import evaluate_matrix
from tensorize.graph.ir import Constants
from tensorize.kernels.cpu.winograd.plan import Plan
from tensorize.rules.contraction import operands
from tensorize.rules.winograd.choice import Slide
from tensorize.rules.winograd.toom_cook import filter_matrix


def _by_point(slide: Slide) -> list[np.ndarray]:
    """For each point, the matrix that takes the taps to the phases that have a value there."""
    matrix = np.kron(filter_matrix(slide.outputs, slide.taps), np.eye(slide.phases))
    firsts = range(slide.phases, slide.products, slide.phases)
    return np.split(matrix[: slide.products, : slide.tap.extent], firsts)


@dataclass(frozen=True, eq=False)
class TransformedWeights:
    """[column block, point, panel, phase, word, column, channel], in the order of use."""

    plan: Plan

    @property
    def nbytes(self) -> int:
        return 4 * self.plan.convolution.steps * self.plan.panels * self.plan.width

    def pack(self, constants: Constants, into: np.ndarray) -> None:
        plan, tiled = self.plan, self.plan.convolution
        k = [tiled.y.tap, tiled.x.tap, *tiled.channels]
        values = evaluate_matrix(operands(plan.problem.stage)[1], [k, tiled.roles.n], constants)
        values = np.pad(values, [(0, 0), (0, plan.panels * plan.width - plan.problem.n)])
        values = values.reshape(-1, plan.channels, tiled.depth, plan.panels, plan.width)
        values = values.transpose(3, 0, 1, 4, 2)
        matrices = [np.kron(*pair) for pair in product(_by_point(tiled.y), _by_point(tiled.x))]
        rest = into.view(plan.dtype)
        for block in range(plan.column_blocks):
            own = values[plan.first_panel(block) : plan.first_panel(block + 1)]
            own = np.ascontiguousarray(own, "float64").reshape(*own.shape[:2], -1)
            for matrix in matrices:
                piece = (matrix @ own).ravel()
                rest[: piece.size], rest = piece, rest[piece.size :]


@dataclass(frozen=True, eq=False)
class WeightsAsWritten:
    """[k, column], in whole vectors."""

    plan: Plan

    @property
    def row(self) -> int:
        return self.plan.convolution.vectors * self.plan.convolution.lanes

    @property
    def nbytes(self) -> int:
        return 4 * self.plan.problem.k * self.row

    def pack(self, constants: Constants, into: np.ndarray) -> None:
        problem, roles = self.plan.problem, self.plan.problem.roles
        values = evaluate_matrix(operands(problem.stage)[1], [roles.k, roles.n], constants)
        into.view("float32").reshape(-1, self.row)[:, : problem.n] = values
