"""The largest workloads that are taken. Each is checked before the work that it would prolong."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence

import ml_dtypes  # noqa: F401  (names the types that NumPy lacks)
import numpy as np

from tensorize.sizes import typical
from tensorize.support.errors import TensorizeError

MOST_DIMENSIONS = 32
MOST_TENSOR_BYTES = 1 << 40
# For a constant that is computed or filled in, and so is not bounded by the size of its file.
MOST_COMPUTED_BYTES = 1 << 32
MOST_NODES = 100_000
# Of the operations in an index expression, and of the calls among a model's functions.
MOST_DEPTH = 64
MOST_CHARACTERS = 10_000
MOST_OPERANDS = 26
MOST_INDICES = 52


def check_tensor(what: str, shape: Sequence[int], dtype: str) -> None:
    """`what` starts a sentence."""
    if len(shape) > MOST_DIMENSIONS:
        raise TensorizeError(
            f"{what} has rank {len(shape)}, and the limit is {MOST_DIMENSIONS}. Merge some axes."
        )
    if _bytes(shape, dtype) > MOST_TENSOR_BYTES:
        raise TensorizeError(
            f"{what} is too large: it is {dtype}{list(shape)}, and the limit for a tensor is "
            f"{MOST_TENSOR_BYTES >> 40} TiB. Give smaller sizes."
        )


def check_computed(what: str, shape: Sequence[int], dtype: str) -> None:
    check_tensor(what, shape, dtype)
    if 0 not in shape and _bytes(shape, dtype) > MOST_COMPUTED_BYTES:
        raise TensorizeError(
            f"{what} is too large: it is {dtype}{list(shape)}, and the limit for a constant that "
            f"the model computes is {MOST_COMPUTED_BYTES >> 30} GiB. Make it an input."
        )


def _bytes(shape: Sequence[int], dtype: str) -> int:
    """An empty axis counts as 1, since strides along the others must still be computed."""
    try:
        size = np.dtype(dtype).itemsize
    except TypeError:  # one of TVM's vector types
        size = 1
    return math.prod(max(1, typical(extent)) for extent in shape) * size


def check_nodes(what: str, count: int) -> None:
    if count > MOST_NODES:
        raise TensorizeError(
            f"{what} has at least {count:,} nodes once it is inlined and unrolled, and the limit "
            f"is {MOST_NODES:,}. Compile a part of it, or fewer steps."
        )


def check_inlined(
    what: str, entry: Hashable, contents: Callable[[Hashable], tuple[int, Iterable[Hashable]]]
) -> None:
    """`contents` gives a function's own nodes, and the function that each of its calls names."""
    counts: dict[Hashable, int] = {}

    def count(function: Hashable, callers: tuple[Hashable, ...]) -> int:
        if function in callers:
            return 0  # whoever inlines it names the node
        if len(callers) > MOST_DEPTH:
            raise TensorizeError(
                f"{what} has functions that call each other too deeply: the limit is {MOST_DEPTH} "
                "levels. Inline some of them."
            )
        if function not in counts:
            own, called = contents(function)
            counts[function] = own + sum(count(x, (*callers, function)) for x in called)
            check_nodes(what, counts[function])
        return counts[function]

    count(entry, ())
