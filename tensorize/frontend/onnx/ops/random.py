"""Random numbers, as a hash of the node's seed, the run, the loops' iterations and the position.

So they need no order among threads, and every target draws the same bits. Each run draws new
ones, and a model that is loaded afresh starts its series again.
"""

from __future__ import annotations

import math
import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import onnx
from tvm import relax, tirx

from tensorize.frontend.actions import Keep, Recall
from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import Expr, Invalid, Node, Shape, scalar, wide_type
from tensorize.frontend.onnx.ops.reductions import arg_extreme_of, largest
from tensorize.sizes.tir import to_expression
from tensorize.tir.expressions import ravel

_RUNS = "runs"
# The constants of SplitMix64.
_GAMMA, _ROUNDS = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
# The bits of a uniform number that each type holds exactly, so that none rounds up to 1.
_DIGITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


def count_run(builder: Any) -> None:
    """For a model that has been imported."""
    if _RUNS in builder.shared:
        builder.act(Keep(_RUNS), [builder.shared[_RUNS] + scalar(1, "int64")])


def _word(value: int) -> Any:
    return tirx.const(value, "uint64")


def _mixed(key: Any, number: Any) -> Any:
    bits = key + (number.astype("uint64") + _word(1)) * _word(_GAMMA)
    for shift, factor in _ROUNDS:
        bits = (bits ^ (bits >> _word(shift))) * _word(factor)
    return bits ^ (bits >> _word(31))


def _bits(node: Node, shape: Shape) -> Expr:
    """64 for each element."""
    model, seed = node.emitter.outermost, node.attribute("seed")
    if _RUNS not in model.shared:
        (model.shared[_RUNS],) = model.act(Recall(_RUNS), [], [((), "int64")])
    draws = model.shared["draws"] = model.shared.get("draws", 0) + 1
    start = draws << 32 if seed is None else zlib.crc32(struct.pack("f", seed))
    key = node.compute(
        (), lambda _, x, runs: _mixed(x(), runs()), scalar(start, "uint64"), model.shared[_RUNS]
    )
    for iteration in node.needs.scope.iterations:
        key = node.compute((), lambda _, x, at=iteration: _mixed(x(), to_expression(at.size)), key)
    return node.compute(shape, lambda i, x: _mixed(x(), ravel(i, shape)), key)


def _uniform(bits: Any, dtype: str) -> Any:
    """From 0 to just under 1, in the wide type."""
    digits, work = _DIGITS[dtype], wide_type(dtype)
    whole = (bits >> _word(64 - digits)).astype("int64" if digits > 31 else "int32")
    return whole.astype(work) * tirx.const(2.0**-digits, work)


def _normal(bits: Any, dtype: str) -> Any:
    """Box and Muller's, from the two halves of the bits."""
    work = wide_type(dtype)
    first, second = (_uniform(x, "float32").astype(work) for x in (bits, bits << _word(32)))
    radius = tirx.sqrt(tirx.const(-2, work) * tirx.log(tirx.const(1, work) - first))
    return radius * tirx.cos(tirx.const(2 * math.pi, work) * second)


def _form(node: Node) -> tuple[Shape, str]:
    code = node.attribute("dtype")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(code).name if code else node.dtype(0)
    node.value(0)
    return node.shape(0) if node.inputs else tuple(node.attribute("shape")), dtype


def _drawing(draw: Callable[[Any, str], Any], line: Callable[[Node], Sequence[float]]) -> Operator:
    """`line` gives the number to add, and the one to multiply by."""

    def convert(node: Node) -> Expr:
        shape, dtype = _form(node)
        if dtype not in _DIGITS:
            raise Invalid(f"it cannot draw numbers of the type {dtype}")
        offset, factor = (scalar(x, wide_type(dtype)) for x in line(node))
        standard = node.elementwise(lambda bits: draw(bits, dtype), _bits(node, shape))
        return node.cast(standard * factor + offset, dtype)

    return Operator(convert)


def bernoulli(node: Node) -> Expr:
    (shape, dtype), work = _form(node), node.work_type
    draws = node.elementwise(lambda bits: _uniform(bits, work), _bits(node, shape))
    return node.cast(relax.op.less(draws, node.tensor(0, work)), dtype)


def multinomial(node: Node) -> Expr:
    """The class whose logarithm is the largest once Gumbel's noise is added."""
    (batch, classes), dtype = _form(node)
    samples, work = node.attribute("sample_size"), node.work_type
    node.needs.at_most(1, classes)

    def element(index: Sequence[Any], logits: Any, bits: Any) -> Any:
        above_zero = tirx.max(_uniform(bits(*index), work), tirx.const(2.0**-60, work))
        return logits(index[0], index[2]) - tirx.log(-tirx.log(above_zero))

    shape = batch, samples, classes
    noisy = node.compute(shape, element, node.tensor(0, work), _bits(node, shape))
    return node.cast(node.reshape(arg_extreme_of(node, largest, noisy, 2, False), shape[:2]), dtype)


_NORMAL = _drawing(_normal, lambda node: (node.attribute("mean"), node.attribute("scale")))
_UNIFORM = _drawing(
    _uniform, lambda node: (node.attribute("low"), node.attribute("high") - node.attribute("low"))
)
OPERATORS = {
    "Bernoulli": Operator(bernoulli),
    "Multinomial": Operator(multinomial),
    **dict.fromkeys(("RandomNormal", "RandomNormalLike"), _NORMAL),
    **dict.fromkeys(("RandomUniform", "RandomUniformLike"), _UNIFORM),
}
