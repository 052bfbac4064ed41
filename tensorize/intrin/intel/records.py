"""Intel's DPAS. The features `dpas8` and `dpas16` name a chip's sub-group size for it."""

from collections.abc import Iterator
from itertools import product

from tensorize.intrin.instruction import Instruction, Shape, Unit
from tensorize.intrin.intel.emitters import Dpas
from tensorize.intrin.lanes import InLanes
from tensorize.intrin.operands import steps_to

# A row of A, or a column of B, has this many bits.
DEPTH_BITS = 256
ROWS = 8
# A type's bits, and its spelling in an instruction's name and in the disassembly.
TYPES = {
    "float16": (16, "f16", "hf"),
    "bfloat16": (16, "bf16", "bf"),
    "tf32": (32, "tf32", "tf32"),
    "int8": (8, "s8", "(?:b|s8)"),
    "uint8": (8, "u8", "(?:ub|u8)"),
    "int4": (4, "s4", "s4"),
    "uint4": (4, "u4", "u4"),
    "float32": (32, "f32", "f"),
    "int32": (32, "s32", "d"),
}
EXTENSION = "cl_intel_subgroup_matrix_multiply_accumulate"


def _a(dtype: str, lanes: int, k: int) -> InLanes:
    """The lanes share each row, in order. Where a row is too short for all, they share two."""
    steps = steps_to("k", k) + steps_to("m", ROWS)
    own = max(k // lanes, 1).bit_length() - 1
    end = own + lanes.bit_length() - 1
    return InLanes(dtype, " ".join(steps[own:end]), " ".join(steps[:own] + steps[end:]))


def _dpas(lanes: int, types: tuple[str, ...], c: str, source: str) -> Iterator[Instruction]:
    columns = " ".join(steps_to("n", lanes))
    for a, b in product(types, repeat=2):
        k = DEPTH_BITS // TYPES[a][0]
        inputs = TYPES[a][1] + (TYPES[b][1] if len(types) > 1 else "")
        # The result, the addend, B and A.
        operands = " +".join(rf"[\w.]+:{TYPES[x][2]}" for x in (c, c, b, a))
        yield Instruction(
            name=f"dpas.m{ROWS}n{lanes}k{k}.{inputs}.{TYPES[c][1]}",
            family="dpas",
            unit=Unit.MATRIX,
            shape=Shape(ROWS, lanes, k),
            a=_a(a, lanes, k),
            # A lane holds a column, with neighbours along k in one word: the VNNI order.
            b=InLanes(b, lane=columns, register=" ".join(steps_to("k", k))),
            c=InLanes(c, lane=columns, register=" ".join(steps_to("m", ROWS))),
            needs=frozenset({f"dpas{lanes}"}),
            emit=Dpas(),
            disassembly=rf"dpas\.8x{ROWS} \({lanes}\|M0\) +{operands}\b",
            source=source,
        )


def _at(lanes: int) -> Iterator[Instruction]:
    yield from _dpas(lanes, ("float16",), "float32", EXTENSION)
    yield from _dpas(lanes, ("bfloat16",), "float32", EXTENSION)
    yield from _dpas(lanes, ("int8", "uint8"), "int32", EXTENSION)
    yield from _dpas(lanes, ("int4", "uint4"), "int32", "Intel Graphics Compiler, IBiF_dpas.cl")


INSTRUCTIONS = (*_at(16), *_dpas(16, ("tf32",), "float32", f"{EXTENSION}_tf32"), *_at(8))
