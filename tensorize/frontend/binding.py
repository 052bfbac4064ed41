"""Turn the shapes that a workload declares, and what the user said, into numbers."""

from collections.abc import Mapping
from dataclasses import replace

from tensorize.frontend.dimensions import Dimensions
from tensorize.frontend.shapes import ShapeBindings
from tensorize.sizes import Extent
from tensorize.support.errors import TensorizeError, did_you_mean

# For each input, its extents: a number, a symbol's name, or None. None again for unknown rank.
Declared = Mapping[str, tuple[int | str | None, ...] | None]

_ASSUMED_BATCH, _ASSUMED_EXTENT = 1, 128


def with_fallbacks(
    shapes: ShapeBindings,
    declared: Declared,
    arrays: Mapping[str, tuple[int, ...]],
    defaults: Mapping[str, int],
) -> ShapeBindings:
    """Bind what is still unbound from the shapes of the user's arrays, else from defaults."""
    given = dict(shapes.given)
    bound = set(given).union(shapes.ranges, *(declared.get(name) or () for name in given))
    for name, shape in arrays.items():
        if name not in declared:
            raise TensorizeError(
                f"The model has no input named {name}.{did_you_mean(name, declared)} "
                f"Its inputs are {', '.join(declared)}."
            )
        extents = declared[name]
        if extents is not None and len(extents) != len(shape):
            raise TensorizeError(
                f"Input {name} has shape {_spelled(shape)}, but the model takes "
                f"{_spelled(extents)}. Reshape it."
            )
        if extents is None or None in extents:
            given.setdefault(name, shape)
            bound.update(extents or ())
            continue
        for extent, size in zip(extents, shape, strict=True):
            if isinstance(extent, str) and extent not in bound:
                given.setdefault(extent, size)
    if arrays and (missing := [name for name in declared if name not in arrays]):
        raise TensorizeError(f"No array is given for the input {', '.join(missing)}. Add it.")
    unbound_defaults = {name: size for name, size in defaults.items() if name not in bound}
    return replace(shapes, given=unbound_defaults | given)


def resolve(
    shapes: ShapeBindings, declared: Declared, symbols: list[str]
) -> tuple[dict[str, tuple[int, ...]], dict[str, Extent], dict[str, int]]:
    """The whole shapes that were given, the size of every symbol, and the sizes assumed."""
    whole: dict[str, tuple[int, ...]] = {}
    sizes: dict[str, Extent] = {}
    for name, value in shapes.given.items():
        if name in symbols and isinstance(value, int):
            sizes[name] = value
        elif name in declared:
            whole[name] = (value,) if isinstance(value, int) else value
        elif name in symbols:
            raise TensorizeError(f"{name} is one dimension. Write --shape {name}=128, say.")
        else:
            known = [*declared, *symbols]
            raise TensorizeError(
                f"--shape names {name}, which is no input or symbolic dimension."
                f"{did_you_mean(name, known)} Choose from {', '.join(known) or 'none: remove it'}."
            )
    for name, shape in whole.items():
        extents = declared[name]
        if extents is not None and len(extents) != len(shape):
            raise misfit(name, shape, extents)
        for extent, size in zip(extents or (), shape, strict=False):
            if isinstance(extent, str) and sizes.setdefault(extent, size) != size:
                raise TensorizeError(
                    f"--shape makes {extent} both {sizes[extent]} and, in {name}, {size}. "
                    "Give it one size."
                )
    leading = {extents[0] for extents in declared.values() if extents and len(extents) > 1}
    assumed = {
        name: _ASSUMED_BATCH if name in leading and _is_batch(name) else _ASSUMED_EXTENT
        for name in symbols
        if name not in sizes
    }
    if not shapes.assume:
        varying, read = (
            Dimensions(shapes),
            {str(x) for each in declared.values() for x in each or ()},
        )
        sizes |= {
            name: varying.size(name, assumed.pop(name)) for name in read.intersection(assumed)
        }
        for name in set(shapes.ranges) - {name for name in read if name not in shapes.given}:
            raise TensorizeError(
                f"--shape gives a range for {name}, which is no unbound dimension of an input."
                f"{did_you_mean(name, symbols)} Give it one size, or remove it."
            )
    if assumed and not shapes.assume:
        flags = " ".join(f"--shape {name}={size}" for name, size in assumed.items())
        raise TensorizeError(
            f"No size is given for {', '.join(assumed)}. Add, for example, {flags}."
        )
    return whole, sizes | assumed, assumed


def unknown_shape(name: str, rank: int, shapes: ShapeBindings) -> tuple[int, ...]:
    """The shape to assume for an input that declares its rank at most."""
    shape = (_ASSUMED_EXTENT,) * (rank if rank >= 0 else 2)
    if rank < 0 or not shapes.assume:
        raise TensorizeError(
            f"The shape of the input {name} is not declared. "
            f"Add, for example, --shape {name}={_spelled(shape)}."
        )
    return shape


def misfit(name: str, shape: tuple[int, ...], extents: tuple[object, ...]) -> TensorizeError:
    return TensorizeError(
        f"The shape {_spelled(shape)} does not fit the input {name}, which is declared as "
        f"{_spelled(extents)}. Correct --shape or the input."
    )


def _is_batch(name: str) -> bool:
    return name.lower() == "b" or "batch" in name.lower()


def _spelled(extents: tuple[object, ...]) -> str:
    return "x".join("?" if extent is None else str(extent) for extent in extents) or "a scalar"
