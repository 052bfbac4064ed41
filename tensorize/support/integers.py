"""Whole numbers of blocks, and the integers on which kernels and the runtime agree."""

# The bytes of a cache line, on which every buffer starts.
ALIGNMENT = 64
# What a check's result holds when all is well.
NO_FAULT = -(2**63)
# How a kernel is given the sizes that vary.
SIZE_TYPE = "int32"


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int = ALIGNMENT) -> int:
    return ceil_div(count, step) * step
