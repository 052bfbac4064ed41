"""What the user said about shapes."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ShapeBindings:
    """`--shape` values: an input's whole shape, or the size of a symbolic dimension, by name."""

    given: Mapping[str, int | tuple[int, ...]] = field(default_factory=dict)
    # Whether to assume sizes for what is left unbound, as `check` does, or to refuse.
    assume: bool = False
