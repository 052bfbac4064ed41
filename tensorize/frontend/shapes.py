"""What the user said about shapes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# The least and the greatest size, where they are given.
Range = tuple[int | None, int | None]


@dataclass(frozen=True)
class ShapeBindings:
    """`--shape` values: an input's whole shape, or the size of a symbolic dimension, by name."""

    given: Mapping[str, int | tuple[int, ...]] = field(default_factory=dict)
    # Whether to assume sizes for what is left unbound, as `check` does.
    assume: bool = False
    # The dimensions that are to vary, with the bounds that were given. Unbound ones vary too.
    ranges: Mapping[str, Range] = field(default_factory=dict)
