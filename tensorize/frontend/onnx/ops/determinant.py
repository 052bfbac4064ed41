"""Det, by Gaussian elimination with the largest pivot of each column."""

from __future__ import annotations

import functools
import math
from typing import Any

from tvm import tirx

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import Expr, Invalid, Node
from tensorize.frontend.script import Script
from tensorize.sizes import Extent


@functools.cache
def _routine(count: Extent, side: Extent, dtype: str) -> Any:
    script = Script(count)
    matrix, result = script.parameter(count * side * side, dtype), script.parameter(count, dtype)

    def at(row: Any, column: Any) -> Any:
        return (script.row * side + row) * side + column

    product = script.variable(1, dtype)
    with script.loop(side) as k:
        best, left = script.variable(k), side - k - 1
        with script.loop(left) as below:
            sizes = [tirx.abs(matrix[at(row, k)]) for row in (k + 1 + below, best.value)]
            best.value = tirx.Select(sizes[0] > sizes[1], k + 1 + below, best.value)
        with script.when(best.value != k):
            product.value = -product.value
            with script.loop(side) as column:
                held = script.variable(matrix[at(k, column)], dtype)
                matrix[at(k, column)] = matrix[at(best.value, column)]
                matrix[at(best.value, column)] = held.value
        product.value *= matrix[at(k, k)]
        with script.when(matrix[at(k, k)] != 0), script.loop(left) as below:
            factor = script.variable(matrix[at(k + 1 + below, k)] / matrix[at(k, k)], dtype)
            with script.loop(left) as right:
                place = at(k + 1 + below, k + 1 + right)
                matrix[place] -= factor.value * matrix[at(k, k + 1 + right)]
    result[script.row] = product.value
    return script.function()


def determinant(node: Node) -> Expr:
    if len(node.shape(0)) < 2:
        raise Invalid("its input should be matrices")
    (*outer, side, _), work = node.shape(0), node.work_type
    node.expect(0, (*outer, side, side))
    function, results = _routine(math.prod(outer), side, work), (node.shape(0), tuple(outer))
    _, found = node.routine(
        function, [node.tensor(0, work)], *((x, work) for x in results), updated=1
    )
    return node.cast(found, node.dtype(0))


OPERATORS = {"Det": Operator(determinant)}
