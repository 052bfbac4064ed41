"""What a GPU target answers when it is offered an attention."""

from tensorize.kernels.attention import Attention, Instructions
from tensorize.kernels.kernel import Code
from tensorize.kernels.simt.attention.problem import Problem, handover_for
from tensorize.kernels.simt.attention.tiling import at_length, best_tiling, tilings_of
from tensorize.kernels.simt.attention.writer import AttentionWriter
from tensorize.kernels.simt.device import Device
from tensorize.sizes import is_fixed, largest
from tensorize.support.integers import ceil_div

LARGEST_HEAD = 256
# Blocks that share the keys have a warp or two each, so a processor needs several.
BLOCKS_EACH, FEWEST_KEYS, MOST_PARTS = 4, 128, 64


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
    return problem if next(tilings_of(problem), None) else None


def parts_of_keys(attention: Attention, device: Device) -> int:
    """More than one where the queries alone can never fill the chip."""
    problem = problem_of(attention, device)
    assert problem is not None
    rows, keys = largest(problem.row.extent), at_length(problem.key.extent)
    blocks = largest(problem.batch.extent) * ceil_div(rows, problem.handover.queries)
    is_step = rows <= problem.handover.queries
    if blocks >= 2 * device.processors if is_step else device.is_filled_by(blocks):
        return 1
    parts = min(
        ceil_div(BLOCKS_EACH * device.processors, max(blocks, 1)), keys // FEWEST_KEYS, MOST_PARTS
    )
    return parts if parts >= (2 if is_step else 4) else 1


def attention_instructions(attention: Attention, device: Device) -> Instructions | None:
    return attention.instructions if problem_of(attention, device) else None


def attention_kernel(attention: Attention, device: Device) -> Code:
    problem = problem_of(attention, device)
    assert problem is not None
    return AttentionWriter(best_tiling(problem)).write()
