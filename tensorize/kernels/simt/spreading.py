"""Into how many parts to cut a sum, so that every processor has blocks of it."""

from itertools import product

from tensorize.graph.ir import Stage
from tensorize.graph.mapping import Mapping
from tensorize.kernels.grouping import LONGEST_ROW
from tensorize.kernels.simt.device import Device
from tensorize.kernels.simt.runs import item_bytes
from tensorize.kernels.simt.tiling import (
    LEAST_BYTES,
    PLAIN_RATE,
)
from tensorize.kernels.simt.untiled import reduction_plan
from tensorize.kernels.strides import main_read
from tensorize.sizes import largest, typical
from tensorize.support.integers import ceil_div, round_up
from tensorize.tir.expressions import extent_of

# The fewest terms of a part: of a product, and of any other sum.
SHORTEST_K, FEWEST_TERMS = 128, 64
MOST_SUMS = 128 * 256
# A part is written and then read, at the rate of memory, which is well under the cache's.
PARTS_TRAFFIC = 5
PART_COUNTS = (
    1,
    2,
    3,
    4,
    5,
    6,
    7,
    8,
    10,
    12,
    14,
    16,
    20,
    24,
    32,
    48,
    64,
    96,
    128,
    192,
    256,
    384,
    512,
)


def parts_of_reduction(stage: Stage, device: Device) -> int:
    read, terms = main_read(stage.term), typical(extent_of(stage.reduced))
    if read is None or typical(stage.points) * item_bytes(read) < LEAST_BYTES:
        return 1
    plan = reduction_plan(stage, device)
    # A row that is short enough shares its launch with the stages around it, which is worth more.
    if device.is_filled_by(typical(plan.blocks)) or (plan.flat.is_dense and terms <= LONGEST_ROW):
        return 1
    return max(1, min(ceil_div(2 * device.processors, typical(plan.blocks)), terms // FEWEST_TERMS))


def parts_of_product(mapping: Mapping, device: Device) -> int:
    """Smaller tiles fill the chip too, but read more. Parts also even out a ragged last wave."""
    roles, record = mapping.roles, mapping.instruction
    batches, m, n, k = (
        largest(roles.batches),
        *map(largest, roles.shape[:2]),
        typical(roles.shape.k),
    )
    size = record.a.staged_bytes if record else 4
    rate = device.matrix_rate * 2 / size if record and size <= 4 else PLAIN_RATE
    moved, chip_bytes = (
        batches * (m + n) * k * size,
        device.processors * device.pace.bytes_per_cycle,
    )
    if k < 2 * SHORTEST_K or batches * m * n > 4 * MOST_SUMS * device.processors:
        return 1

    def rank(choice: tuple[int, ...]) -> tuple[bool, float]:
        parts, rows, columns = choice
        blocks = batches * parts * ceil_div(m, rows) * ceil_div(n, columns)
        each = max(rows * columns / rate, (rows + columns) * size / device.pace.bytes_per_cycle)
        cycles = ceil_div(blocks, device.processors) * (
            each * round_up(ceil_div(k, parts), 32) + device.pace.latency
        )
        joining = (
            device.pace.launch + PARTS_TRAFFIC * parts * batches * m * n * 4 / chip_bytes
            if parts > 1
            else 0
        )
        return moved >= LEAST_BYTES and not device.is_filled_by(blocks), cycles + joining

    sides = ([x for x in (32, 64, 128, 256) if x == 32 or x < 2 * extent] for extent in (m, n))
    choices = product([x for x in PART_COUNTS if x * SHORTEST_K <= k], *sides)
    return min((x for x in choices if x[1] * x[2] <= MOST_SUMS), key=rank)[0]
