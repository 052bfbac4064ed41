"""Memory that outlives a run. A buffer there may grow, and then keeps what it holds."""

import mmap
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from tensorize.runtime.artifact import Plan
from tensorize.support.integers import round_up
from tensorize.support.memory import check_room

_PIECE_BYTES = 1 << 16


def state_offsets(sizes: Mapping[int, int]) -> tuple[dict[int, int], int]:
    """Where each buffer starts, by its number, and the bytes that all take."""
    starts, total = {}, 0
    for number in sorted(sizes):
        starts[number], total = total, total + round_up(max(sizes[number], 1))
    return starts, total


def moves(old: Plan, new: Plan) -> Iterator[tuple[int, int, int]]:
    """For two plans of the same steps: each buffer's old start, new start, and bytes to keep."""
    for before, after in dict.fromkeys(zip(old.places, new.places, strict=True)):
        if before.region == "state":
            yield before.at, after.at, min(before.nbytes, after.nbytes)


def new_state(plan: Plan) -> np.ndarray:
    """Zeros that take memory only once they are written, and then by small pages."""
    check_room(plan.state_bytes)
    if not plan.state_bytes:
        return np.zeros(0, np.uint8)
    try:
        pages = mmap.mmap(-1, plan.state_bytes, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"{plan.state_bytes:,} bytes of state") from error
    with suppress(OSError):  # a kernel without huge pages knows no such advice
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def carried_over(state: np.ndarray, old: Plan, new: Plan) -> np.ndarray:
    if old.state_bytes == new.state_bytes:  # no buffer ever shrinks
        return state
    made = new_state(new)
    for source, to, nbytes in moves(old, new):
        for at in range(0, nbytes, _PIECE_BYTES):
            if (piece := state[source + at : source + min(at + _PIECE_BYTES, nbytes)]).any():
                made[to + at : to + at + piece.size] = piece
    return made
