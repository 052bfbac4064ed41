"""Give every input of a model its shape."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx

from tensorize.frontend.binding import described, given_sizes
from tensorize.frontend.dimensions import Dimensions, usual_size
from tensorize.frontend.onnx.inference import Dimension, TensorType, tensor_type
from tensorize.frontend.onnx.node import NARROW_TYPES, RUN_TIME_TYPES
from tensorize.sizes import Extent, is_fixed
from tensorize.sizes.tensors import TensorSpec
from tensorize.support.errors import TensorizeError


@dataclass(frozen=True)
class BoundInputs:
    specs: tuple[TensorSpec, ...]
    dimensions: Mapping[str, Extent]
    assumed: Mapping[str, int]
    varying: Dimensions


def declared_inputs(graph: onnx.GraphProto) -> dict[str, TensorType]:
    """An input that has an initializer is a weight."""
    weights = {t.name for t in (*graph.initializer, *(x.values for x in graph.sparse_initializer))}
    return {x.name: _declared(x) for x in graph.input if x.name not in weights}


def bind_inputs(graph: onnx.GraphProto, varying: Dimensions) -> BoundInputs:
    shapes, declared = varying.shapes, declared_inputs(graph)
    extents = {name: ty.shape for name, ty in declared.items()}
    whole, sizes = given_sizes(shapes.given, extents)
    assumed: dict[str, int] = {}
    ranked = {name: shape for name, shape in extents.items() if shape is not None}
    unbound = [
        (name, axis, dimension)
        for name, shape in ranked.items()
        if name not in whole
        for axis, dimension in enumerate(shape)
    ]
    # Sums such as "past + sequence" go last, to follow their terms.
    totals = _totals([d for shape in ranked.values() for d in shape if isinstance(d, str)])
    for name, axis, dimension in sorted(unbound, key=lambda x: "+" in str(x[2]) or x[2] in totals):
        key = str(dimension or f"{name}[{axis}]")
        if key in totals and key not in sizes and key not in shapes.ranges:
            sizes[key] = size_of(totals[key], sizes)
            continue
        usual = usual_size(str(dimension), axis, len(ranked[name]))
        # Exporters call a mask's length "past + 1" whatever the sequence's is.
        is_misnamed = re.search(r"\+\s*\d", key) and not is_fixed(size_of(dimension, sizes))
        if size_of(dimension, sizes) is not None and not is_misnamed:
            continue
        if shapes.assume:
            # An empty cache agrees with a mask that is as long as the sequence.
            sizes[key] = assumed[key] = 0 if re.match("past", key.lower()) else usual
        else:
            sizes[key] = varying.size(key, usual, may_be_empty=True)
    for name in set(shapes.ranges) - {str(d or f"{x}[{axis}]") for x, axis, d in unbound}:
        raise TensorizeError(
            f"--shape gives a range for '{name}', which is no unbound dimension. The inputs are "
            f"{described(extents)}."
        )
    specs = []
    for name, ty in declared.items():
        if name not in whole and name not in ranked:
            flag = shlex.quote(f"{name}=NxN...")
            raise TensorizeError(f"The input '{name}' has no rank. Add --shape {flag}.")
        named = (f"{name}[{axis}]" if d is None else d for axis, d in enumerate(ty.shape or ()))
        shape = whole[name] if name in whole else tuple(size_of(d, sizes) for d in named)
        specs.append(TensorSpec(name, shape, ty.dtype))
    return BoundInputs(tuple(specs), sizes, assumed, varying)


def _totals(names: Sequence[str]) -> dict[str, str]:
    """The names for the length of a decoder's mask, and the sum that they stand for.

    The graph need not show it: a mask may be read by index, which any longer one would allow.
    """
    terms = "past_sequence_length", "sequence_length"
    if not set(terms) <= set(names):
        return {}
    return dict.fromkeys(("total_sequence_length", "past_sequence_length + 1"), " + ".join(terms))


def size_of(dimension: Dimension, sizes: Mapping[str, Extent]) -> Extent | None:
    if not isinstance(dimension, str):
        return dimension
    if dimension in sizes:
        return sizes[dimension]
    terms = [term.strip() for term in dimension.split("+")]
    if all(term.isdecimal() or term in sizes for term in terms):
        return sum(int(term) if term.isdecimal() else sizes[term] for term in terms)
    return None


def _declared(value: onnx.ValueInfoProto) -> TensorType:
    ty = tensor_type(value.type)
    if ty is not None and ty.dtype in (*RUN_TIME_TYPES, *NARROW_TYPES):
        return ty
    kind = (value.type.WhichOneof("value") or "unknown").removesuffix("_type")
    what = f"the type {'string' if ty.dtype == 'object' else ty.dtype}" if ty else f"{kind} type"
    raise TensorizeError(
        f"The input '{value.name}' has {what if ty or kind != 'tensor' else 'no type'}, which is "
        "not supported. Export the model so that it takes tensors of booleans or real numbers."
    )
