"""What a GPU target answers when it is offered an attention."""

from tensorize.kernels.attention import Attention, Instructions
from tensorize.kernels.kernel import Code
from tensorize.kernels.simt.attention.problem import Problem, handover_for
from tensorize.kernels.simt.attention.tiling import best_tiling, tilings_of
from tensorize.kernels.simt.attention.writer import AttentionWriter
from tensorize.kernels.simt.device import Device
from tensorize.sizes import is_fixed, largest

LARGEST_HEAD = 256
# With fewer, the scores are small, and separate kernels can spread the keys over the chip.
FEWEST_ROWS = 8


def problem_of(attention: Attention, device: Device) -> Problem | None:
    """None for an attention that stays unfused."""
    heads = attention.depth.extent, attention.value.extent
    if not is_fixed(*heads) or max(heads) > LARGEST_HEAD:
        return None
    if sum(x is None for x in attention.instructions) == 1:  # one product is too thin for a tile
        return None
    handover = handover_for(attention, device)
    if handover is None:
        return None
    problem = Problem(attention, device, handover)
    if largest(problem.row.extent) < FEWEST_ROWS or next(tilings_of(problem), None) is None:
        return None
    return problem


def attention_instructions(attention: Attention, device: Device) -> Instructions | None:
    return attention.instructions if problem_of(attention, device) else None


def attention_kernel(attention: Attention, device: Device) -> Code:
    problem = problem_of(attention, device)
    assert problem is not None
    return AttentionWriter(best_tiling(problem)).write()
