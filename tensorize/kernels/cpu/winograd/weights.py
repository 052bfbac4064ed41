"""The weights of a Winograd convolution, laid out at compile time."""

from __future__ import annotations

from itertools import product

import numpy as np

from tensorize.graph.ir import Constants
from tensorize.kernels.cpu.winograd.plan import Plan
from tensorize.rules.winograd.choice import Slide
from tensorize.rules.winograd.toom_cook import filter_matrix


def _by_point(slide: Slide) -> list[np.ndarray]:
    """For each point, the matrix that takes the taps to the phases that have a value there."""
    matrix = np.kron(filter_matrix(slide.outputs, slide.taps), np.eye(slide.phases))
    firsts = range(slide.phases, slide.products, slide.phases)
    return np.split(matrix[: slide.products, : slide.tap.extent], firsts)


def pack_transformed(plan: Plan, constants: Constants, into: np.ndarray) -> None:
    """[column block, point, panel, phase, word, column, channel], in the order of use."""
    tiled = plan.convolution
    values = tiled.filters(plan.problem.stage.term.b, constants)
    values = np.pad(values, [(0, 0), (0, 0), (0, plan.panels * plan.width - plan.problem.n)])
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


def pack_as_written(plan: Plan, constants: Constants, into: np.ndarray) -> None:
    """[vector, tap, channel, lane], in the order of use."""
    problem, tiled = plan.problem, plan.convolution
    values = tiled.filters(problem.stage.term.b, constants).reshape(problem.k, -1)
    for at, vector in enumerate(into.view("float32").reshape(tiled.vectors, problem.k, -1)):
        own = values[:, at * tiled.lanes :][:, : tiled.lanes]
        vector[:, : own.shape[1]] = own
