"""What the importer knows of an operator, and the checks that every conversion must pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NoReturn

import numpy as np

from tensorize.frontend.dimensions import Learned
from tensorize.frontend.onnx.gaps import Unknown
from tensorize.frontend.onnx.inference import TensorType, describe
from tensorize.frontend.onnx.needs import Coinciding
from tensorize.frontend.onnx.node import (
    Converter,
    Invalid,
    Narrow,
    Node,
    Sizes,
    Stack,
    Unsupported,
    Value,
    dtype_of,
    is_tensor,
    shape_of,
)
from tensorize.sizes import Extent
from tensorize.support.errors import TensorizeError, cause_of

_MOST_RESPELLINGS = 16


@dataclass(frozen=True)
class Operator:
    convert: Converter
    # The positions of the inputs that name axes or modes, and so cannot be data.
    deciding: tuple[int, ...] = ()
    # Whether a node of constants, with a result of that type, is left to ONNX's reference.
    folds: Callable[[Node, TensorType | None], bool] = lambda node, result: False
    # Works a node of sizes and small constants out. It gives None if it cannot.
    on_sizes: Converter = lambda node: None
    # Whether it only moves or picks elements, and so serves the narrow types on their bits.
    only_moves: bool = False
    # Where some elements are data and others are sizes, whether each element of its results is
    # still known to be one or the other, as it is after a move.
    keeps_lineage: bool = False
    # What of ONNX's inference holds. With "nothing" the converter checks the node itself, and
    # neither ONNX's definition nor its reference stands in for it.
    inferred: Literal["shapes", "types", "nothing"] = "shapes"
    # A model of an earlier opset gets the operator of this one.
    first_opset: int = 0


@dataclass(frozen=True)
class Refusal:
    """The converter of an operator that is not imported."""

    reason: str
    fix: str = "Rewrite the model without it"

    def __call__(self, node: Node) -> NoReturn:
        raise Unsupported(self.reason, self.fix)


def convert(node: Node, converter: Converter) -> list[Value]:
    met: set[Extent] = set()
    for _ in range(_MOST_RESPELLINGS):
        try:
            return _converted(node, converter)
        except Coinciding as found:
            # A formula that is in no shape comes back only if the converter itself makes it.
            if not _respell(node, found.worse, found.better) and found.worse in met:
                _respell(node, found.better, found.worse)
            met.add(found.worse)
    return _converted(node, converter)


def _converted(node: Node, converter: Converter) -> list[Value]:
    kept = np.ndarray | Sizes | Narrow | list | Stack | Unknown | None
    try:
        results = converter(node)
        values = [
            result if isinstance(result, kept) else node.emit(result)
            for result in (results if isinstance(results, tuple) else (results,))
        ]
    except (Unsupported, Invalid, Learned, TensorizeError):
        raise
    except Exception as error:
        raise Unsupported(f"its conversion failed ({cause_of(error)})") from None
    node.attribute("consumed_inputs")  # a hint about memory in the earliest opsets
    if "axis" not in node.attributes:
        node.attribute("broadcast")  # without an axis, it is NumPy's
    node.refuse_unread()
    return values


def _respell(node: Node, old: Extent, new: Extent) -> bool:
    """Gives the node views of the inputs that have the old formula, and says whether any did."""
    having = [at for at, x in enumerate(node.inputs) if is_tensor(x) and old in shape_of(x)]
    for at in having:
        node.inputs[at] = node.viewed(
            node.inputs[at], [new if n == old else n for n in node.shape(at)]
        )
    return bool(having)


def check_results(
    node: Node, operator: Operator, results: Sequence[Value], expected: Sequence[TensorType | None]
) -> None:
    """No result may be missing, or differ in type or shape from what ONNX infers."""
    if any(node.outputs[len(results) :]):
        raise Unsupported(f"only {len(results)} of its outputs can be computed")
    for result, ty in zip(results, expected, strict=False):
        if ty is None or not is_tensor(result):
            continue
        fits = operator.inferred == "types" or ty.admits(shape_of(result))
        if not fits or dtype_of(result) != ty.dtype:
            wanted = f"{ty.dtype}{list(ty.shape or ())}"
            raise Unsupported(f"its conversion gives {describe(result)} where {wanted} is due")
