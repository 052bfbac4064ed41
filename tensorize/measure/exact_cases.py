"""A model of several products whose right answers are exact, for one instruction's types."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from tvm import relax, te

from tensorize.frontend.workload import Workload
from tensorize.intrin.instruction import Instruction
from tensorize.intrin.lanes import InShared
from tensorize.sizes.tensors import TensorSpec

# The type of tensor that feeds an operand, where no tensor has the operand's own.
CARRIERS = {"tf32": "float32", "int4": "int8", "uint4": "uint8"}
# Every float type holds the integers up to this, and every accumulator their sums.
LARGEST_FLOAT = 4


@dataclass(frozen=True)
class Case:
    name: str
    m: int
    n: int
    k: int
    transposed: bool = False
    # A constant is packed at compile time, by other code than what packs an input.
    constant_b: bool = False


@dataclass(frozen=True)
class ExactModel:
    workload: Workload
    inputs: dict[str, np.ndarray]
    expected: dict[str, np.ndarray]


def cases(instruction: Instruction) -> list[Case]:
    """Each is several instructions long on every side, whichever way round it is mapped."""
    side, k = max(16, *instruction.shape[:2]), max(8, instruction.shape.k)
    if isinstance(instruction.b, InShared):
        # Rows must be whole multiples of 16 bytes apart, and only a 16-bit B may lie across k.
        side, along_k = side + -side % 16, instruction.b.bits != 16
        return [
            Case("aligned", 2 * side, 2 * side, 4 * k, transposed=along_k),
            Case("ragged", side + 16, 2 * side + 48, 5 * k + 16, transposed=along_k),
            Case("transposed", side + 48, side + 16, 3 * k + 16, transposed=True),
            Case("constant", 2 * side + 1, 2 * side - 3, 9 * k + 16, constant_b=True),
        ]
    return [
        Case("aligned", 2 * side, 4 * side, 4 * k),
        Case("ragged", 2 * side + 5, 3 * side + 7, 2 * k + 3),
        Case("transposed", side + 3, 2 * side + 9, 3 * k - 1, transposed=True),
        Case("constant", 2 * side + 1, 3 * side - 3, 2 * k + 1, constant_b=True),
    ]


def exact_model(instruction: Instruction) -> ExactModel:
    rng, total = np.random.default_rng(0), instruction.c.dtype
    inputs, expected = {}, {}
    weights: dict[str, np.ndarray] = {}
    for case in cases(instruction):
        a = _values(rng, instruction.a.dtype, case.m, case.k)
        b = _values(rng, instruction.b.dtype, case.n, case.k).T
        expected[case.name] = (a.astype("int64") @ b.astype("int64")).astype(total)
        a, b = (np.ascontiguousarray(x.T if case.transposed else x) for x in (a, b))
        inputs[f"{case.name}_a"] = a
        (weights if case.constant_b else inputs)[f"{case.name}_b"] = b

    arrays = inputs | weights
    variables = {
        x: relax.Var(x, relax.TensorType(v.shape, v.dtype.name)) for x, v in arrays.items()
    }
    builder = relax.BlockBuilder()
    with builder.function("main", list(variables.values())):
        products = [
            builder.emit_te(
                _product(instruction, case),
                variables[f"{case.name}_a"],
                variables[f"{case.name}_b"],
                name_hint=case.name,
            )
            for case in cases(instruction)
        ]
        builder.emit_func_output(relax.Tuple(products))
    specs = tuple(TensorSpec(name, x.shape, x.dtype.name) for name, x in inputs.items())
    workload = Workload(
        instruction.name, builder.get(), specs, tuple(expected), tuple(weights.values())
    )
    return ExactModel(workload, inputs, expected)


def _values(rng: np.random.Generator, dtype: str, rows: int, k: int) -> np.ndarray:
    """The first two rows are all lowest and all highest, which a sum that saturates gets wrong."""
    low, high = -LARGEST_FLOAT, LARGEST_FLOAT
    if "int" in dtype:
        limits = ml_dtypes.iinfo(np.dtype(dtype))
        low, high = int(limits.min), int(limits.max)
    values = rng.integers(low, high, (rows, k), endpoint=True)
    values[0], values[1] = low, high
    return values.astype(CARRIERS.get(dtype, dtype))


def _product(instruction: Instruction, case: Case) -> Any:
    def factor(tensor: Any, dtype: str, row: Any, column: Any) -> Any:
        value = tensor[column, row] if case.transposed else tensor[row, column]
        return (value.astype(dtype) if "int" in dtype else value).astype(instruction.c.dtype)

    def product(a: Any, b: Any) -> Any:
        k = te.reduce_axis((0, case.k), "k")

        def element(i: Any, j: Any) -> Any:
            term = factor(a, instruction.a.dtype, i, k) * factor(b, instruction.b.dtype, k, j)
            return te.sum(term, k)

        return te.compute((case.m, case.n), element, name=case.name)

    return product
