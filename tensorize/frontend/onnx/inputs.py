"""Give every input of a model a static shape."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx

from tensorize.errors import TensorizeError
from tensorize.frontend.onnx.inference import Dimension, TensorType, tensor_type
from tensorize.frontend.shapes import ShapeBindings
from tensorize.tensors import TensorSpec
from tensorize.workarounds.onnx_node import RUN_TIME_TYPES, Shape

_SEQUENCE, _IMAGE_SIDE, _IMAGE_CHANNELS = 128, 224, 3


@dataclass(frozen=True)
class BoundInputs:
    specs: tuple[TensorSpec, ...]
    dimensions: Mapping[str, int]
    assumed: Mapping[str, int]


def bind_inputs(graph: onnx.GraphProto, shapes: ShapeBindings) -> BoundInputs:
    # An input that has an initializer is a weight.
    weights = {t.name for t in graph.initializer} | {
        t.values.name for t in graph.sparse_initializer
    }
    declared = {x.name: _declared(x) for x in graph.input if x.name not in weights}
    whole, sizes = _given(declared, shapes.given)
    assumed: dict[str, int] = {}
    ranked = {name: ty.shape for name, ty in declared.items() if ty.shape is not None}
    unbound = [
        (name, axis, dimension)
        for name, shape in ranked.items()
        if name not in whole
        for axis, dimension in enumerate(shape)
    ]
    # Sums such as "past + sequence" go last, to follow their terms.
    for name, axis, dimension in sorted(unbound, key=lambda entry: "+" in str(entry[2])):
        if shapes.assume and size_of(dimension, sizes) is None:
            key = str(dimension or f"{name}[{axis}]")
            sizes[key] = assumed[key] = _assumption(str(dimension), axis, len(ranked[name]))
    flags: dict[str, None] = {}
    specs = []
    for name, ty in declared.items():
        shape = whole.get(name)
        if shape is None and name in ranked:
            named = [f"{name}[{axis}]" if d is None else d for axis, d in enumerate(ranked[name])]
            found = [size_of(dimension, sizes) for dimension in named]
            shape = tuple(size for size in found if size is not None)
            missing = [d for d, size in zip(ranked[name], found, strict=True) if size is None]
            if None in missing:
                flags[name + "=" + "x".join("N" if n is None else str(n) for n in found)] = None
            else:
                flags.update(dict.fromkeys(f"{dimension}=N" for dimension in missing))
        elif shape is None:
            flags[f"{name}=NxN..."], shape = None, ()
        specs.append(TensorSpec(name, shape, ty.dtype))
    if flags:
        listed = " ".join(f"--shape {shlex.quote(flag)}" for flag in flags)
        raise TensorizeError(
            f"The model's inputs have unbound dimensions. Add {listed}, with a size for each N."
        )
    return BoundInputs(tuple(specs), sizes, assumed)


def size_of(dimension: Dimension, sizes: Mapping[str, int]) -> int | None:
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
    if ty is not None and ty.dtype in RUN_TIME_TYPES:
        return ty
    kind = (value.type.WhichOneof("value") or "unknown").removesuffix("_type")
    what = f"the type {'string' if ty.dtype == 'object' else ty.dtype}" if ty else f"{kind} type"
    raise TensorizeError(
        f"The input '{value.name}' has {what if ty or kind != 'tensor' else 'no type'}, which is "
        "not supported. Export the model so that it takes tensors of booleans, of integers of "
        "8 bits or more, or of floats of 16 bits or more."
    )


def _given(
    declared: Mapping[str, TensorType], given: Mapping[str, int | Shape]
) -> tuple[dict[str, Shape], dict[str, int]]:
    """The shapes given for inputs, and the sizes of named dimensions that follow from all."""
    names = [d for ty in declared.values() for d in ty.shape or () if isinstance(d, str)]
    whole: dict[str, Shape] = {}
    sizes: dict[str, int] = {}
    origins: dict[str, str] = {}
    for name, value in given.items():
        shape = tuple(map(int, value)) if isinstance(value, Sequence) else (int(value),)
        flag = f"--shape {name}={'x'.join(map(str, shape))}"
        dimensions: Sequence[Dimension] | None
        if min(shape, default=0) < 0:
            raise TensorizeError(f"{flag} has a negative size. Sizes are 0 or more.")
        if name in names and len(shape) == 1:
            dimensions = [name]
        elif name in declared:
            whole[name], dimensions = shape, declared[name].shape
        elif name in names:
            raise TensorizeError(f"{flag}: '{name}' is a dimension. Give it one number.")
        else:
            raise TensorizeError(
                f"{flag}: the model has no input or dimension '{name}'. Its inputs are "
                + (", ".join(f"{key} {_shown(ty.shape)}" for key, ty in declared.items()) or "none")
                + "."
            )
        if dimensions is None:
            continue
        if len(dimensions) != len(shape):
            raise TensorizeError(
                f"{flag} has rank {len(shape)}, but the input '{name}' has rank "
                f"{len(dimensions)}: {_shown(dimensions)}. Give a size for each dimension."
            )
        for axis, (dimension, size) in enumerate(zip(dimensions, shape, strict=True)):
            if isinstance(dimension, int) and dimension != size:
                raise TensorizeError(
                    f"{flag}: the model fixes axis {axis} of '{name}' at {dimension}: "
                    f"{_shown(dimensions)}. Use that size, or export the model with a dynamic axis."
                )
            if isinstance(dimension, str):
                origin = origins.setdefault(dimension, flag)
                if sizes.setdefault(dimension, size) != size:
                    raise TensorizeError(
                        f"{flag} makes '{dimension}' {size}, but {origin} makes it "
                        f"{sizes[dimension]}. Make them agree."
                    )
    return whole, sizes


def _shown(shape: Sequence[Dimension] | None) -> str:
    if shape is None:
        return "[of any rank]"
    return "[" + ", ".join("?" if d is None else str(d) for d in shape) + "]"


def _assumption(name: str, axis: int, rank: int) -> int:
    for pattern, size in (
        ("batch", 1),
        ("^past", 0),  # an empty cache agrees with a mask that is as long as the sequence
        ("seq|len|token|time", _SEQUENCE),
        ("height|width", _IMAGE_SIDE),
        ("channel", _IMAGE_CHANNELS),
    ):
        if re.search(pattern, name.lower()):
            return size
    if axis == 0:
        return 1
    if rank == 4:
        return _IMAGE_CHANNELS if axis == 1 else _IMAGE_SIDE
    return _SEQUENCE
