"""A model of several products whose right answers are exact, for one instruction's types."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from tvm import relax, te

from tensorize.frontend.workload import Workload
from tensorize.intrin.instruction import SCALES, Form, Instruction
from tensorize.intrin.lanes import InShared
from tensorize.sizes.tensors import E8M0, FLOAT4, TensorSpec
from tensorize.tir.narrow_floats import decoded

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
    if instruction.form is Form.SPARSE:
        return [
            Case("aligned", 2 * side, 4 * side, 4 * k, constant_b=True),
            Case("ragged", 2 * side + 5, 3 * side + 7, 2 * k + 3, constant_b=True),
            Case("transposed", side + 3, 2 * side + 9, 3 * k - 4, True, constant_b=True),
        ]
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
    inputs: dict[str, np.ndarray] = {}
    expected = {}
    weights: dict[str, np.ndarray] = {}
    types = _types(instruction)
    for case in cases(instruction):
        a = _values(rng, types[0], case.m, case.k)
        b = _values(rng, types[1], case.n, case.k)
        if instruction.form is Form.SPARSE:
            places = rng.permuted(np.tile(np.arange(4), (case.n, -(-case.k // 4), 1)), axis=-1)
            b[places.reshape(case.n, -1)[:, : case.k] > 1] = 0
        reals = []
        for name, values in ("a", a), ("b", b):
            home = weights if name == "b" and case.constant_b else inputs
            is_turned, real = case.transposed != (name == "b"), values.astype("float64")
            home[f"{case.name}_{name}"] = _as_given(values.T if is_turned else values)
            if scale := instruction.further.get(f"{name}_scale"):
                block = _block(instruction)
                scales = 2.0 ** rng.integers(-1, 3, (len(values), -(-case.k // block)))
                home[f"{case.name}_{name}_scale"] = _as_given(scales.astype(scale.dtype))
                real *= scales.repeat(block, 1)[:, : case.k]
            reals.append(real)
        exact = reals[0] @ reals[1].T  # an integer sum wraps
        expected[case.name] = (exact.astype("int64") if "int" in total else exact).astype(total)

    arrays = inputs | weights
    variables = {
        x: relax.Var(x, relax.TensorType(v.shape, v.dtype.name)) for x, v in arrays.items()
    }
    builder = relax.BlockBuilder()
    with builder.function("main", list(variables.values())):
        products = [
            builder.emit_te(
                _product(instruction, case),
                *(variables[x] for y in ("a", "b", *SCALES) if (x := f"{case.name}_{y}") in arrays),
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


def _types(instruction: Instruction) -> tuple[str, str]:
    """Of the model's operands. Weights are its second, and a sparse instruction's first."""
    a, b, _ = instruction.types
    return (b, a) if instruction.form is Form.SPARSE else (a, b)


def _block(instruction: Instruction) -> int:
    return instruction.steps_of(SCALES[0])["k"]


def _as_given(array: np.ndarray) -> np.ndarray:
    array = np.ascontiguousarray(array)
    return array.view("uint8") if array.dtype.name in (FLOAT4, E8M0) else array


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
        value = tensor(column, row) if case.transposed else tensor(row, column)
        return widened(value, dtype)

    def widened(value: Any, dtype: str) -> Any:
        if dtype in (FLOAT4, E8M0):
            return decoded(value, dtype)
        return (value.astype(dtype) if "int" in dtype else value).astype(instruction.c.dtype)

    def product(a: Any, b: Any, *scales: Any) -> Any:
        k, types = te.reduce_axis((0, case.k), "k"), _types(instruction)

        def element(i: Any, j: Any) -> Any:
            sides = [factor(a, types[0], i, k), factor(b, types[1], k, j)]
            for side, (tensor, row) in enumerate(zip(scales, (i, j), strict=False)):
                dtype = instruction.further[SCALES[side]].dtype
                sides[side] *= widened(tensor(row, k // _block(instruction)), dtype)
            return te.sum(sides[0] * sides[1], k)

        return te.compute((case.m, case.n), element, name=case.name)

    return product
