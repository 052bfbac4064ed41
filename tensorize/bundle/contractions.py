"""Cases of one contraction each, with its epilogue, in one or several configurations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from tvm import tirx

from tensorize.bundle.data import SMALL_INTEGERS, repeating, stand_in
from tensorize.bundle.format import Json
from tensorize.bundle.writer import Writer
from tensorize.graph.evaluate import evaluate
from tensorize.graph.ir import Constants
from tensorize.kernels.kernel import Code, Config, Kernel, Scratch, Sizes
from tensorize.kernels.key import contraction_key
from tensorize.runtime.cuda.cublas import TYPES, Gemm
from tensorize.runtime.steps import Place, Step
from tensorize.search.estimate.costs import compiled_figures, cost
from tensorize.search.extract import value_type
from tensorize.support.errors import MissingToolError
from tensorize.support.integers import round_up
from tensorize.targets.target import Target
from tensorize.tir.dtypes import is_narrow_float
from tensorize.tir.expressions import (
    Axis,
    Buffer,
    bytes_of,
    cast,
    collect,
    dtype_of,
    extent_of,
    is_float,
    shape_of,
)

# The reference has every element of a small output, and as many as this of a larger one.
MOST_SAMPLES, LEAST_SAMPLES, MOST_SAMPLED_MACS = 4096, 32, 1 << 23


@dataclass(frozen=True, eq=False)
class Contraction:
    name: str
    kernel: Kernel
    # The default comes first.
    configs: Sequence[Config]
    constants: Constants = field(default_factory=dict)
    timed: bool = True
    # What does its epilogue for cuBLAS, as a case of one variant.
    after_cublas: Json | None = None


def add_contractions(writer: Writer, target: Target, contractions: Sequence[Contraction]) -> None:
    """They are built together, since the compiler takes long to start."""
    if not contractions:
        return
    codes = [
        {f"case{i}_{j}": target.generate(x.kernel, config) for j, config in enumerate(x.configs)}
        for i, x in enumerate(contractions)
    ]
    functions = {symbol: code.function for group in codes for symbol, code in group.items()}
    try:  # estimates read the disassembly, and do without it if its tool is missing
        built = target.build(functions, [], any(len(x.configs) > 1 for x in contractions))
    except MissingToolError:
        built = target.build(functions, [], False)
    number = writer.code(built.facts, built.files)
    for contraction, group in zip(contractions, codes, strict=True):
        kernel, space = contraction.kernel, target.space(contraction.kernel)
        assert kernel.mapping is not None
        (stage,) = kernel.stages
        inputs = [x for x in kernel.parameters if x not in {stage.output, *kernel.quantised}]
        arrays = {x: _made_up(x, kernel, contraction.constants, at) for at, x in enumerate(inputs)}
        known = arrays | {x: stand_in(record, 0) for x, record in kernel.quantised.items()}
        places = {buffer: Place("input", at, bytes_of(buffer)) for at, buffer in enumerate(inputs)}
        places[stage.output] = Place("output", 0, bytes_of(stage.output))
        variants = []
        for config, (symbol, code) in zip(contraction.configs, group.items(), strict=True):
            arguments, weights, arena_bytes = _arguments(code, kernel, places, known)
            steps, features = [Step(symbol, arguments, stage.source)], space.features(config)
            variants.append(writer.variant(number, steps, weights, arena_bytes, config, features))
            if len(contraction.configs) > 1:
                variants[-1]["estimate"] = cost(
                    space, config, compiled_figures(kernel, built, symbol)
                )
        writer.case(
            contraction.name,
            "numpy",
            list(arrays.values()),
            [_reference(writer, kernel, known)],
            variants,
            timed=contraction.timed,
            macs=kernel.mapping.roles.macs,
            key=contraction_key(kernel) if contraction.timed else None,
            gemm=_gemm(kernel) if contraction.timed and "cublas" in target.peers else None,
            after_cublas=contraction.after_cublas,
        )


def _operand_type(kernel: Kernel) -> str:
    assert kernel.mapping is not None and kernel.stages[0].reduction is not None
    instruction = kernel.mapping.instruction
    return instruction.b.dtype if instruction else dtype_of(kernel.stages[0].reduction.term)


def _gemm(kernel: Kernel) -> Gemm | None:
    """The plain product of the same extents, where cuBLAS has its type."""
    assert kernel.mapping is not None
    roles, dtype = kernel.mapping.roles, _operand_type(kernel).removeprefix("u")
    return Gemm(roles.batches, *roles.shape, dtype) if dtype in TYPES else None


def _made_up(buffer: Buffer, kernel: Kernel, constants: Constants, seed: int) -> np.ndarray:
    dtype, (count,) = value_type(buffer, kernel), shape_of(buffer)
    if "float" in dtype:
        return repeating(SMALL_INTEGERS.astype(dtype), count, seed).view(dtype_of(buffer))
    if buffer in constants:  # the choice of instruction may rest on an integer constant's range
        return stand_in(constants[buffer], seed)
    # A uint8 may hold four bits, and a wide integer may be an index.
    pool = np.arange(-128, 128) if dtype == "int8" else np.arange(1, 16)
    return repeating(pool.astype(dtype), count, seed)


def _arguments(
    code: Code, kernel: Kernel, places: Mapping[Buffer, Place], arrays: Constants
) -> tuple[tuple[Place, ...], np.ndarray, int]:
    arguments, weights, arena_bytes = [], np.zeros(0, np.uint8), 0
    for argument in code.arguments:
        if isinstance(argument, int):
            arguments.append(places[kernel.parameters[argument]])
        elif isinstance(argument, Scratch):
            arguments.append(Place("arena", arena_bytes, argument.nbytes))
            arena_bytes += round_up(argument.nbytes)
        else:
            assert not isinstance(argument, Sizes), "a bundle's sizes are fixed"
            packed = np.zeros(round_up(argument.nbytes), np.uint8)
            argument.pack(arrays, packed[: argument.nbytes])
            arguments.append(Place("weights", weights.size, argument.nbytes))
            weights = np.concatenate([weights, packed])
    return tuple(arguments), weights, arena_bytes


def _sample(axes: Sequence[Axis], most: int) -> np.ndarray:
    """Points, as one row for each axis. Edges are where kernels go wrong, so they get more."""
    extents = [axis.extent for axis in axes]
    if extent_of(axes) <= most:
        return np.indices(extents).reshape(len(axes), extent_of(axes))
    random = np.random.default_rng(0)
    rows = [random.integers(-(n // 8) - 1, n + n // 4 + 1, most).clip(0, n - 1) for n in extents]
    return np.array(rows)


def _reference(writer: Writer, kernel: Kernel, arrays: Constants) -> Json:
    """The stage's own definition, evaluated by NumPy."""
    (stage,) = kernel.stages
    reduction = stage.reduction
    assert reduction is not None
    affordable = MOST_SAMPLED_MACS // max(1, extent_of(reduction.axes))
    points = _sample(stage.axes, min(MOST_SAMPLES, max(LEAST_SAMPLES, affordable)))
    each, depth = Axis.new("sample", points.shape[1]), len(reduction.axes)
    at = {axis.var: row for axis, row in zip(stage.axes, points, strict=True)}
    columns = {var: row.reshape(-1, *[1] * depth) for var, row in at.items()}
    term, staged = reduction.term, _operand_type(kernel)
    if kernel.quantised and is_narrow_float(staged):  # made-up values are exact, but these are not
        term = tirx.Mul(*(cast(dtype_of(x), cast(staged, x)) for x in (term.a, term.b)))
    terms = evaluate(term, [each, *reduction.axes], arrays, columns)
    totals = terms.sum(tuple(range(1, depth + 1)), dtype=terms.dtype)
    values = evaluate(stage.value, [each], arrays, at | {reduction.total: totals})
    positions = evaluate(stage.indices[0], [each], arrays, at)
    dtype = dtype_of(stage.output).replace("uint16", "bfloat16")
    values = np.ascontiguousarray(values).view(dtype)
    sizes = (dtype, bytes_of(stage.output), extent_of(stage.axes), positions, values)
    if "float" not in dtype:
        # A float that is rounded to an integer may fall on either side of a tie.
        casts = collect([stage.value], tirx.Cast)
        rounds = any(is_float(dtype_of(x)) or is_float(dtype_of(x.value)) for x in casts)
        return writer.output(*sizes, absolute=int(rounds))
    # An operand that the kernel computes is rounded to tf32, which the definition does not say.
    of_scale = 1e-3 if staged == "tf32" else 1e-5
    return writer.output(*sizes, relative=2 * float(ml_dtypes.finfo(dtype).eps), of_scale=of_scale)
