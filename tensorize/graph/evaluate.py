"""Evaluate expressions over constants with NumPy, to fold and to pack them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from tvm import tirx
from tvm.ir import Call, TensorLoad

from tensorize.frontend.quantised import Constant
from tensorize.graph.ir import Combiner, Constants, Stage
from tensorize.tir.expressions import (
    Axis,
    Buffer,
    Expr,
    Var,
    call_name,
    children,
    dtype_of,
    extent_of,
    linear_form,
    shape_of,
)

_SAME_NAME = """exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh asin acos atan
    asinh acosh atanh atan2 hypot pow fabs floor ceil trunc fmod copysign nextafter isnan"""

# The calls that a stage may hold.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    "erf": np.vectorize(math.erf, otypes=[float]),
    "exp10": lambda x: 10.0**x,
    "if_then_else": np.where,
    "large_uint_imm": lambda low, high: np.uint64(int(high) << 32 | int(low)),
    "nearbyint": np.rint,
    "normal_cdf": np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2, otypes=[float]),
    "round": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "small_power": lambda x, n: np.power(x.astype("uint64"), n.astype("uint64")),
}


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


OPERATORS: dict[Any, Callable[..., Any]] = {
    tirx.Add: np.add,
    tirx.Sub: np.subtract,
    tirx.Mul: np.multiply,
    tirx.Div: _divide,
    tirx.Mod: np.fmod,
    tirx.FloorDiv: np.floor_divide,
    tirx.FloorMod: np.mod,
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
    tirx.EQ: np.equal,
    tirx.NE: np.not_equal,
    tirx.LT: np.less,
    tirx.LE: np.less_equal,
    tirx.GT: np.greater,
    tirx.GE: np.greater_equal,
    tirx.And: np.logical_and,
    tirx.Or: np.logical_or,
    tirx.Not: np.logical_not,
    tirx.BitwiseAnd: np.bitwise_and,
    tirx.BitwiseOr: np.bitwise_or,
    tirx.BitwiseXor: np.bitwise_xor,
    tirx.BitwiseNot: np.invert,
    tirx.LShift: np.left_shift,
    tirx.RShift: np.right_shift,
    tirx.Select: np.where,
    tirx.Cast: lambda x: x,
}
_COMBINE = {
    Combiner.SUM: np.add,
    Combiner.PRODUCT: np.multiply,
    Combiner.MAX: np.maximum,
    Combiner.MIN: np.minimum,
}


def elements_of(buffer: Buffer, constant: Constant) -> np.ndarray:
    """As the buffer holds them, flattened or not. A quantised constant is expanded."""
    if isinstance(constant, np.ndarray):
        return constant
    return np.asarray(constant).reshape(shape_of(buffer)).view(dtype_of(buffer))


def evaluate(
    expr: Expr,
    axes: Sequence[Axis],
    constants: Constants,
    known: Mapping[Var, np.ndarray] | None = None,
) -> np.ndarray:
    """The value at every point of `axes`. It may be a read-only view of a constant."""
    extents = [axis.extent for axis in axes]
    values = dict(zip((axis.var for axis in axes), np.indices(extents, sparse=True), strict=True))
    values.update(known or {})

    def visit(node: Expr) -> np.ndarray:
        if isinstance(node, tirx.Var):
            return values[node]
        if isinstance(node, tirx.Let):
            values[node.var] = visit(node.value)
            return visit(node.body)
        if isinstance(node, TensorLoad):
            array = elements_of(node.source, constants[node.source])
            view = _strided_view(array, node.indices, axes)
            if view is not None:
                return view
            # Both sides of a padding select are evaluated, so an index may lie outside.
            limits = zip(node.indices, array.shape, strict=True)
            return np.asarray(array[tuple(np.clip(visit(i), 0, n - 1) for i, n in limits)])
        dtype = np.dtype(dtype_of(node))
        if isinstance(node, tirx.IntImm | tirx.FloatImm):
            return np.asarray(node.value).astype(dtype)
        parts = [visit(part) for part in children(node)]
        if call_name(node) == "reinterpret":
            return parts[0].view(dtype)
        apply = FUNCTIONS[str(call_name(node))] if isinstance(node, Call) else OPERATORS[type(node)]
        return np.asarray(apply(*parts)).astype(dtype, copy=False)

    with np.errstate(all="ignore"):
        return np.broadcast_to(visit(expr), extents)


def evaluate_matrix(
    expr: Expr, classes: Sequence[Sequence[Axis]], constants: Constants
) -> np.ndarray:
    """With one dimension for each class of axes."""
    values = evaluate(expr, [axis for axes in classes for axis in axes], constants)
    return values.reshape([extent_of(axes) for axes in classes])


def _strided_view(
    array: np.ndarray, indices: Sequence[Expr], axes: Sequence[Axis]
) -> np.ndarray | None:
    """The load as a view, where its indices are linear and inside the array."""
    first, strides = [], [0] * len(axes)
    for position, extent, step in zip(indices, array.shape, array.strides, strict=True):
        form = linear_form(position, axes)
        if form is None or not isinstance(form[1], tirx.IntImm):
            return None
        base = int(form[1])
        reach = [stride * (axis.extent - 1) for stride, axis in zip(form[0], axes, strict=True)]
        lowest, highest = (base + sum(end(r, 0) for r in reach) for end in (min, max))
        if lowest < 0 or highest >= extent:
            return None
        first.append(slice(base, base + 1))
        strides = [total + stride * step for total, stride in zip(strides, form[0], strict=True)]
    shape = [axis.extent if stride else 1 for axis, stride in zip(axes, strides, strict=True)]
    # as_strided goes through the array interface, which cannot spell every type.
    raw = np.asarray(array[tuple(first)]).view(f"u{array.itemsize}")
    return np.lib.stride_tricks.as_strided(raw, shape, strides, writeable=False).view(array.dtype)


def evaluate_stage(stage: Stage, constants: Constants) -> np.ndarray:
    """The output of a stage whose indices are its axes, in order."""
    known = {}
    if reduction := stage.reduction:
        terms = evaluate(reduction.term, stage.all_axes, constants)
        over = tuple(range(len(stage.axes), terms.ndim))
        is_float_sum = reduction.combiner is Combiner.SUM and terms.dtype.kind == "f"
        with np.errstate(all="ignore"):
            work = np.float64 if is_float_sum else terms.dtype
            total = _COMBINE[reduction.combiner].reduce(terms, over, dtype=work)
            known[reduction.total] = np.asarray(total).astype(terms.dtype)
    result = evaluate(stage.value, stage.axes, constants, known)
    return np.array(result, order="C").reshape(shape_of(stage.output))
