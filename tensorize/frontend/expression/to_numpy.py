"""A problem in NumPy, twice: as exactly as it can, and as fast as it can."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from tensorize.frontend.expression.problem import Problem
from tensorize.frontend.expression.products import as_matmul
from tensorize.frontend.expression.syntax import Access, distinct
from tensorize.frontend.workload import Arrays


def reference(problem: Problem) -> Callable[[Arrays], Arrays]:
    """Sums in float64, or exactly for integers."""
    statement = problem.statement
    is_integer = "int" in problem.accumulator
    dtype = _exact_integer_type(problem) if is_integer else "float64"

    def run(inputs: Arrays) -> Arrays:
        operands = [
            _gather(problem, f, np.asarray(inputs[f.tensor], dtype)) for f in statement.factors
        ]
        total = _einsum(problem, operands, optimize=True)
        total = total.astype("int64" if is_integer else "float64") * statement.scale
        return {statement.output.tensor: np.asarray(total)}

    return run


def peer(problem: Problem) -> Callable[[Arrays], Arrays]:
    """What a NumPy user who wanted speed would write: BLAS, wherever it applies."""
    statement, accumulator = problem.statement, problem.accumulator
    dtype = _exact_integer_type(problem) if "int" in accumulator else accumulator
    name, matmul = statement.output.tensor, as_matmul(problem)

    if matmul and statement.scale == 1 and {*problem.dtypes.values(), accumulator} == {dtype}:
        a, b, flip_a, flip_b = matmul.a, matmul.b, matmul.transpose_a, matmul.transpose_b

        def multiply(inputs: Arrays) -> Arrays:
            x, y = inputs[a], inputs[b]
            return {name: np.matmul(x.mT if flip_a else x, y.mT if flip_b else y)}

        return multiply

    def run(inputs: Arrays) -> Arrays:
        operands = [
            _window(problem, f, np.asarray(inputs[f.tensor], dtype, order="C"))
            for f in statement.factors
        ]
        total = _einsum(problem, operands, optimize=len(operands) > 1)
        if dtype != accumulator:
            total = total.astype("int64")  # so that a sum too large for 32 bits wraps
        if statement.scale != 1:
            total = total * statement.scale
        return {name: np.asarray(total, accumulator, order="C")}

    return run


def _exact_integer_type(problem: Problem) -> str:
    """NumPy has BLAS for floats only, and they hold small enough integers exactly."""
    statement = problem.statement
    summed = [v for v in statement.variables if v not in statement.output.variables]
    bound = math.prod(problem.sizes[name] for name in summed)
    for factor in statement.factors:
        bound *= ml_dtypes.iinfo(problem.dtypes[factor.tensor]).max + 1
    return "float32" if bound <= 2**24 else "float64" if bound <= 2**53 else "int64"


def _gather(problem: Problem, access: Access, array: np.ndarray) -> np.ndarray:
    """The operand with one axis for each of its variables."""
    if problem.is_whole(access) and len(access.variables) == array.ndim:
        return array
    shape = [problem.sizes[name] for name in access.variables]
    if 0 in shape:
        return np.empty(shape, array.dtype)
    grid = problem.grid(access.variables)
    return np.broadcast_to(array[tuple(index.at(grid) for index in access.indices)], shape)


def _window(problem: Problem, access: Access, array: np.ndarray) -> np.ndarray:
    """The same as `_gather`, without a copy where strides can say it."""
    shape = [problem.sizes[name] for name in access.variables]
    if 0 in shape or not all(index.is_affine for index in access.indices):
        return _gather(problem, access, array)
    offset, strides = 0, dict.fromkeys(access.variables, 0)
    for index, stride in zip(access.indices, array.strides, strict=True):
        constant, coefficients = index.affine_terms()
        offset += constant * stride
        for name, coefficient in coefficients.items():
            strides[name] += coefficient * stride
    return np.ndarray(shape, array.dtype, array, offset, tuple(strides.values()))


def _einsum(problem: Problem, operands: list[np.ndarray], optimize: bool) -> np.ndarray:
    statement = problem.statement
    read = distinct(name for factor in statement.factors for name in factor.variables)
    kept = statement.output.variables
    arguments: list[Any] = []
    for factor, operand in zip(statement.factors, operands, strict=True):
        arguments += [operand, [read.index(name) for name in factor.variables]]
    total = np.einsum(*arguments, [read.index(v) for v in kept if v in read], optimize=optimize)
    unread = tuple(axis for axis, name in enumerate(kept) if name not in read)
    if not unread:
        return np.asarray(total)
    return np.broadcast_to(np.expand_dims(total, unread), problem.output.shape)
