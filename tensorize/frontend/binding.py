"""Turn the shapes that a workload declares, and what the user said, into numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorize.frontend.dimensions import Dimensions
from tensorize.frontend.shapes import ShapeBindings
from tensorize.sizes import Extent
from tensorize.support.errors import TensorizeError, UnboundError, did_you_mean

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
                f"Input {name} has shape {spelled(shape)}, but the model takes "
                f"{spelled(extents)}. Reshape it."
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


def given_sizes(
    given: Mapping[str, int | tuple[int, ...]], declared: Declared, others: Sequence[str] = ()
) -> tuple[dict[str, tuple[int, ...]], dict[str, Extent]]:
    """The shapes given for inputs, and the sizes of named dimensions that follow from all.

    `others` are dimensions that are no input's own extent.
    """
    names = [*others, *(d for x in declared.values() for d in x or () if isinstance(d, str))]
    whole: dict[str, tuple[int, ...]] = {}
    sizes: dict[str, Extent] = {}
    origins: dict[str, str] = {}
    for name, value in given.items():
        shape = (value,) if isinstance(value, int) else value
        flag, extents = f"--shape {name}={spelled(shape)}", declared.get(name)
        if name in names and len(shape) == 1:
            extents = (name,)
        elif name in declared:
            whole[name] = shape
        elif name in names:
            raise TensorizeError(f"{flag}: '{name}' is a dimension. Give it one number.")
        else:
            raise TensorizeError(
                f"{flag}: the model has no input or dimension '{name}'."
                f"{did_you_mean(name, [*declared, *names])} Its inputs are {described(declared)}."
                + f" Its dimensions are {', '.join(others)}."
                * bool(others)
            )
        if extents is not None and len(extents) != len(shape):
            raise TensorizeError(
                f"{flag} has rank {len(shape)}, but the input '{name}' has rank "
                f"{len(extents)}: {_shown(extents)}. Give a size for each dimension."
            )
        for axis, (extent, size) in enumerate(zip(extents or (), shape, strict=False)):
            if isinstance(extent, int) and extent != size:
                raise TensorizeError(
                    f"{flag}: the model fixes axis {axis} of '{name}' at {extent}: "
                    f"{_shown(extents)}. Use that size, or export the model with a dynamic axis."
                )
            if isinstance(extent, str):
                origin = origins.setdefault(extent, flag)
                if sizes.setdefault(extent, size) != size:
                    raise TensorizeError(
                        f"{flag} makes '{extent}' {size}, but {origin} makes it "
                        f"{sizes[extent]}. Make them agree."
                    )
    return whole, sizes


def resolve(
    shapes: ShapeBindings, declared: Declared, symbols: list[str]
) -> tuple[dict[str, tuple[int, ...]], dict[str, Extent], dict[str, int]]:
    """The whole shapes that were given, the size of every symbol, and the sizes assumed."""
    whole, sizes = given_sizes(shapes.given, declared, symbols)
    leading = {extents[0] for extents in declared.values() if extents and len(extents) > 1}
    assumed = {
        name: _ASSUMED_BATCH if name in leading and _is_batch(name) else _ASSUMED_EXTENT
        for name in symbols
        if name not in sizes
    }
    if not shapes.assume:
        varying, read = Dimensions(shapes), {str(x) for y in declared.values() for x in y or ()}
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
        raise UnboundError(f"No size is given for {', '.join(assumed)}. Add, for example, {flags}.")
    return whole, sizes | assumed, assumed


def unknown_shape(name: str, rank: int, shapes: ShapeBindings) -> tuple[int, ...]:
    """The shape to assume for an input that declares its rank at most."""
    shape = (_ASSUMED_EXTENT,) * (rank if rank >= 0 else 2)
    if rank < 0 or not shapes.assume:
        raise UnboundError(
            f"The shape of the input {name} is not declared. "
            f"Add, for example, --shape {name}={spelled(shape)}."
        )
    return shape


def _is_batch(name: str) -> bool:
    return name.lower() == "b" or "batch" in name.lower()


def spelled(extents: tuple[object, ...]) -> str:
    return "x".join("?" if extent is None else str(extent) for extent in extents) or "a scalar"


def described(declared: Declared) -> str:
    return ", ".join(f"{name} {_shown(extents)}" for name, extents in declared.items()) or "none"


def _shown(extents: tuple[object, ...] | None) -> str:
    if extents is None:
        return "[of any rank]"
    return "[" + ", ".join("?" if d is None else str(d) for d in extents) + "]"
