"""TVM simplifies the extents of a tensor expression's loops, but not those of its tensor.

The loops of `(n // 2 + 1) // 2` elements then seem not to cover it.
"""

from collections.abc import Iterable
from typing import Any

from tvm import sym

from tensorize.sizes import Extent, is_fixed
from tensorize.sizes.tir import to_expression


def as_looped(shape: Iterable[Extent]) -> list[Any]:
    return [
        to_expression(n) if is_fixed(n) else sym.Analyzer().simplify(to_expression(n))
        for n in shape
    ]
