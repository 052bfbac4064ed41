"""Read an operand as codes times a scale for each block, however the model spells that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.frontend.quantised import Quantised, common_group
from tensorize.graph.evaluate import evaluate
from tensorize.graph.ir import Graph, Stage
from tensorize.graph.reads import inline_in
from tensorize.intrin.forms import E4M3, E5M2
from tensorize.sizes import typical
from tensorize.sizes.tensors import E8M0, FLOAT4
from tensorize.support.integers import ceil_div
from tensorize.tir.dtypes import f32, is_quantised
from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Buffer,
    Expr,
    cast,
    children,
    dtype_of,
    extent_of,
    index,
    is_float,
    load,
    loads_in,
    new_buffer,
    rebuild,
    size_of,
    substitute,
    unravel,
    vars_in,
)
from tensorize.tir.narrow_floats import values_of

CODE_TYPES = (FLOAT4, E4M3, E5M2, "float8_e4m3fnuz", "float8_e5m2fnuz")
DEEPEST = 8
# A scale times a tensor's own, as float32 rounds it, is so near to the exact product.
ROUNDING = 2.0**-22


def codes_of(values: np.ndarray, dtype: str) -> np.ndarray | None:
    """The bits of those values in a type, if it holds them all."""
    with np.errstate(all="ignore"):
        narrow = values.astype(dtype)
    is_exact = np.array_equal(narrow.astype("float32"), values, equal_nan=True)
    return narrow.view("uint8") if is_exact else None


@dataclass(frozen=True, eq=False)
class Coded:
    """A function of one byte, as a table."""

    byte: Expr
    values: np.ndarray

    @property
    def dtype(self) -> str | None:
        """The float type that has just these values."""
        own = np.unique(self.values)
        same = (x for x in CODE_TYPES if np.array_equal(own, np.unique(values_of(x)), True))
        return next(same, None)

    def fits(self, dtype: str) -> bool:
        return codes_of(self.values, dtype) is not None

    def in_type(self, dtype: str, graph: Graph) -> Expr:
        """Its bits in a type that it fits. Those above a 4-bit float's may be any."""
        table = codes_of(self.values, dtype)
        assert table is not None
        if np.array_equal(self.values, values_of(dtype), equal_nan=True):
            return self.byte
        return load(as_constant(table, graph), [cast("int64", self.byte)])


def as_constant(array: np.ndarray, graph: Graph) -> Buffer:
    graph.constants[buffer := new_buffer(array.shape, array.dtype.name, "codes")] = array
    return buffer


@dataclass(frozen=True, eq=False)
class Blocks:
    """An operand: `codes * scales * rest`. Only the first two change along k."""

    codes: Coded
    scales: Expr | None
    # The scales again, if they have no more values than a byte has.
    coded: Coded | None
    rest: tuple[Expr, ...]

    def block(self, k: Sequence[Axis]) -> int:
        """How many neighbours along k share a scale in the first row; 0 if all do."""
        indices = [at for x in loads_in(self.scales) for at in x.indices if not loads_in(at)]
        first = {var: index(0) for var in vars_in(indices) - {x.var for x in k}}
        return common_group((evaluate(substitute(at, first), k, {}).ravel() for at in indices), 0)

    def has_blocks_of(self, length: int, stage: Stage, k: Sequence[Axis]) -> bool:
        if self.scales is None:
            return True
        block, within = Axis.new("block", ceil_div(extent_of(k), length)), Axis.new("k", length)
        moved = substitute(self.scales, unravel(block.var * length + within.var, k))
        return within.var not in vars_in(Bounds([*stage.axes, block, within]).simplify(moved))


class Reader:
    """It adds the parts of quantised constants to the graph, as constants of their own."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.producers = {
            x.output: x
            for x in graph.stages
            if not x.reduction and all(isinstance(at, tirx.Var | tirx.IntImm) for at in x.indices)
            if is_float(dtype_of(x.output)) and not is_quantised(dtype_of(x.output))
        }

    def blocks(self, operand: Expr, stage: Stage) -> Blocks | None:
        """None if it has no codes of a narrow float."""
        bounds, reduced = Bounds(stage.all_axes), {x.var for x in stage.reduced}
        factors = [bounds.simplify(x) for x in self._factors(operand, 0)]
        moving = [x for x in factors if vars_in(x) & reduced]
        found = [(x, y) for x in moving if (y := self._coded(x)) and y.dtype]
        if not found:
            return None
        # E4M3 may be both. The codes are what has the most elements.
        value, codes = max(found, key=lambda x: _elements(x[0]))
        rest = tuple(x for x in factors if not vars_in(x) & reduced)
        if not (others := [x for x in moving if x is not value]):
            return Blocks(codes, None, None, rest)
        scales = reduce(tirx.Mul, others)
        return self._with_constant_scales(Blocks(codes, scales, self._coded(scales), rest))

    def _factors(self, value: Expr, depth: int) -> list[Expr]:
        """In float32. Like any sum's terms, a product is not rounded to 16 bits."""
        if isinstance(value, tirx.Mul) and is_float(dtype_of(value)):
            return self._factors(value.a, depth) + self._factors(value.b, depth)
        kinds = {dtype_of(x) for x in (value, *children(value)[:1])}
        if isinstance(value, tirx.Cast) and all(is_float(x) and not is_quantised(x) for x in kinds):
            inner = self._factors(value.value, depth)
            return inner if len(inner) > 1 else [cast("float32", cast(dtype_of(value), inner[0]))]
        if isinstance(value, TensorLoad):
            record = self.graph.constants.get(value.source)
            if isinstance(record, Quantised) and record.codes.dtype.name in CODE_TYPES:
                return self._parts(record, value)
            producer = self.producers.get(value.source)
            if recipe := self.graph.recipes.get(value.source):
                producer = recipe.stage
                self.graph.constants |= recipe.constants
            if producer and depth < DEEPEST:
                return self._factors(inline_in(value, {value.source: producer}), depth + 1)
        return [cast("float32", value)]

    def _parts(self, record: Quantised, read: Expr) -> list[Expr]:
        if list(record.tables) != ["scales"]:
            return [cast("float32", read)]
        table = as_constant(values_of(record.codes.dtype.name), self.graph)
        byte = load(as_constant(record.codes.view("uint8"), self.graph), read.indices)
        places = zip(read.indices, record.group, record.scales.shape, strict=False)
        scales = as_constant(np.asarray(record.scales, "float32"), self.graph)
        scale = load(scales, [at // size if n > 1 else index(0) for at, size, n in places])
        return [load(table, [cast("int64", byte)]), scale]

    def _coded(self, value: Expr) -> Coded | None:
        bytes_: list[Expr] = []

        def opened(node: Expr) -> Expr:
            if not is_quantised(dtype_of(node)) or not loads_in(node):
                return rebuild(node, list(map(opened, children(node))))
            if not bytes_:
                bytes_.extend([node, tirx.Var("byte", dtype_of(node))])
            return bytes_[1] if tvm_ffi.structural_equal(node, bytes_[0]) else node

        function = opened(value)
        if not bytes_ or not self.graph.is_constant(function):
            return None
        byte, var = bytes_
        if vars_in(function) - {var, *(x.source for x in loads_in(function))}:
            return None
        assert isinstance(var, tirx.Var)
        known = {var: np.arange(256, dtype="uint8").view(dtype_of(byte))}
        values = evaluate(function, [Axis.new("byte", 256)], self.graph.constants, known)
        return Coded(byte if dtype_of(byte) == "uint8" else tirx.reinterpret("uint8", byte), values)

    def _with_constant_scales(self, blocks: Blocks) -> Blocks:
        """Floats may be powers of two, or e4m3 values times one number."""
        read = blocks.scales
        if not (isinstance(read, TensorLoad) and read.source in self.graph.constants):
            return blocks
        scales = np.asarray(self.graph.constants[read.source], "float32")
        choices = [(E8M0, 1.0), (E4M3, 1.0)]
        if np.isfinite(scales).all() and scales.any():
            tops = np.unique(values_of(E4M3)[values_of(E4M3) > 224])
            choices += [(E4M3, np.abs(scales).max().astype("float64") / top) for top in tops]
        for dtype, common in choices:
            with np.errstate(all="ignore"):
                narrow = (scales / common).astype(dtype)
            if np.allclose(narrow.astype("float64") * common, scales, ROUNDING, 0, equal_nan=True):
                byte = load(as_constant(narrow.view("uint8"), self.graph), read.indices)
                rest = (*blocks.rest, *[f32(common)] * int(common != 1))
                return replace(blocks, coded=Coded(byte, values_of(dtype)), rest=rest)
        return blocks


def _elements(value: Expr) -> int:
    return max(typical(size_of(x.source)) for x in loads_in(value) if not loads_in(x.indices))
