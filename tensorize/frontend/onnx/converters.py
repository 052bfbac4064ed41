"""Which converter each operator has, and the checks that every conversion must pass."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorize.frontend.dimensions import Learned
from tensorize.frontend.onnx import einsum, operators, recurrent, sequences, stock
from tensorize.frontend.onnx.inference import TensorType, describe, first_line
from tensorize.frontend.onnx.node import (
    Converter,
    Invalid,
    Node,
    Unsupported,
    Value,
    dtype_of,
    shape_of,
)
from tensorize.frontend.onnx.ops import (
    contractions,
    elementwise,
    grid_sample,
    indexing,
    movement,
    normalisation,
    pooling,
    quantisation,
    reductions,
    resize,
    top_k,
)
from tensorize.frontend.onnx.ops import integer_products as quantized
from tensorize.support.errors import TensorizeError

# In place of TVM's.
REPLACED: dict[str, Converter] = {
    **contractions.CONVERTERS,
    **elementwise.CONVERTERS,
    **grid_sample.CONVERTERS,
    **indexing.CONVERTERS,
    **movement.CONVERTERS,
    **normalisation.CONVERTERS,
    **pooling.CONVERTERS,
    **quantisation.CONVERTERS,
    **reductions.CONVERTERS,
    **resize.CONVERTERS,
    **top_k.CONVERTERS,
}
CONVERTERS: dict[str, Converter] = {
    **stock.CONVERTERS,
    **REPLACED,
    **einsum.CONVERTERS,
    **operators.CONVERTERS,
    **quantized.CONVERTERS,
    **recurrent.CONVERTERS,
    **sequences.CONVERTERS,
}

_RANDOM = {
    *("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform"),
    "RandomUniformLike",
}
_CONTROL_FLOW = {"Loop", "SequenceMap"}
_DATA_DEPENDENT = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
# ONNX's shape inference contradicts these operators' definitions in corner cases.
_MISINFERRED = {"AveragePool", "ConvTranspose", "LpPool", "MaxPool", "Resize", "Upsample"}


def refuse_outright(operator: str) -> None:
    if operator in _RANDOM:
        raise Unsupported("it draws random numbers", "Make them an input of the model")
    if operator in _CONTROL_FLOW:
        raise Unsupported("control flow is not supported", "Export the model with it unrolled")


def no_converter(operator: str) -> Unsupported:
    if operator in _DATA_DEPENDENT:
        return Unsupported(
            "the shape of its result depends on the data", "Move that step out of the model"
        )
    return Unsupported(f"the operator {operator} is not supported")


def convert(node: Node, converter: Converter | None = None) -> list[Value]:
    try:
        results = (converter or CONVERTERS[node.operator])(node)
        values = [
            result if isinstance(result, np.ndarray | list) else node.emit(result)
            for result in (results if isinstance(results, tuple) else (results,))
        ]
    except (Unsupported, Invalid, Learned, TensorizeError):
        raise
    except Exception as error:
        raise Unsupported(f"its conversion failed ({first_line(error)})") from None
    _ignore_harmless(node)
    if unread := node.unread():
        raise Unsupported(f"{unread[0]} is not supported")
    return values


def _ignore_harmless(node: Node) -> None:
    node.attribute("consumed_inputs")  # a hint about memory in the earliest opsets
    if "axis" not in node.attributes:
        node.attribute("broadcast")  # without an axis, it is NumPy's
    if node.operator == "Cast":
        node.read_attributes |= {"saturate", "round_mode"}  # only for float8, which is refused


def check_results(
    node: Node, results: Sequence[Value], expected: Sequence[TensorType | None]
) -> None:
    """No result may be missing, or differ in type or shape from what ONNX infers."""
    if any(node.outputs[len(results) :]):
        raise Unsupported(f"only {len(results)} of its outputs can be computed")
    for result, ty in zip(results, expected, strict=False):
        if ty is None or result is None:
            continue
        fits = node.operator in _MISINFERRED or ty.admits(shape_of(result))
        if not fits or dtype_of(result) != ty.dtype:
            wanted = f"{ty.dtype}{list(ty.shape or ())}"
            raise Unsupported(f"its conversion gives {describe(result)} where {wanted} is due")
