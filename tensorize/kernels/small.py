"""Make one launch of small kernels. On a GPU each would be one block, and cost a launch."""

from __future__ import annotations

from collections.abc import Iterable

from tensorize.kernels.joining import FARTHEST_MOVE, Launch
from tensorize.kernels.kernel import Kernel
from tensorize.sizes import largest

MOST_POINTS, MOST_STAGES = 4096, 16
# Intel's chips take 256 pointers at most.
MOST_PARAMETERS = 128


def with_small_ones_joined(launches: Iterable[Launch]) -> list[Launch]:
    joined: list[Launch] = []
    for new in launches:
        if isinstance(new, Kernel) and _is_small(new) and (found := _host(joined, new)):
            at, host = found
            parameters = tuple(dict.fromkeys(host.parameters + new.parameters))
            joined[at] = Kernel(
                host.stages + new.stages, parameters, host.constants | new.constants
            )
        else:
            joined.append(new)
    return joined


def _is_small(kernel: Kernel) -> bool:
    is_plain = not (kernel.mappings or kernel.rows or kernel.temporaries or kernel.quantised)
    return is_plain and all(largest(stage.points) <= MOST_POINTS for stage in kernel.stages)


def _host(earlier: list[Launch], new: Kernel) -> tuple[int, Kernel] | None:
    """The nearest small kernel, unless a launch in between must come first."""
    written = {stage.output for stage in new.stages}
    for at in reversed(range(max(0, len(earlier) - FARTHEST_MOVE), len(earlier))):
        if not isinstance(launch := earlier[at], Kernel):
            return None
        has_room = len(launch.parameters + new.parameters) <= MOST_PARAMETERS
        if _is_small(launch) and has_room and len(launch.stages) < MOST_STAGES:
            return at, launch
        if written.intersection(launch.parameters) or any(
            stage.output in set(new.parameters) for stage in launch.stages
        ):
            return None
    return None
