"""Choose a directive's instruction. The user has asked for one, so profit plays no part."""

from __future__ import annotations

from collections.abc import Sequence

from tensorize.graph.mapping import Refusal
from tensorize.graph.policy import PRECISIONS
from tensorize.intrin import registry
from tensorize.intrin.instruction import Instruction
from tensorize.intrin.lanes import InFragment
from tensorize.kernels.directive.tile import Tile
from tensorize.rules.chip import Chip
from tensorize.rules.matcher import takes


def candidates(tile: Tile, records: Sequence[Instruction]) -> list[Instruction]:
    """A tile is loaded element by element, which a vendor's hidden layout does not allow."""
    name = tile.settings.instruction
    named = records if name is None else [x for x in registry.select(name) if x in records]
    return [record for record in named if not isinstance(record.c, InFragment)]


def best(tile: Tile, records: Sequence[Instruction], precision: str) -> Instruction | None:
    """The strongest unit, then the fewest conversions, then the widest, then the table's first."""
    lowered = PRECISIONS[precision]
    wanted = {lowered or x if x == "float32" else x for x in tile.types}

    def rank(record: Instruction) -> tuple[int, ...]:
        converted = len({record.a.dtype, record.b.dtype} - wanted)
        width = record.shape.n * record.shape.k if record.shape.m == 1 else 0
        return -record.unit.strength, converted, -width

    fitting = (
        record
        for record in candidates(tile, records)
        if record.c.dtype == tile.total_type
        and any(takes(record, types, lowered) for types in (tile.types, tile.types[::-1]))
    )
    return min(fitting, key=rank, default=None)


def why_not(tile: Tile, chip: Chip, records: Sequence[Instruction]) -> Refusal:
    """Why none of `records`, which the chip has, takes the tile."""
    name = tile.settings.instruction
    if name is not None and not candidates(tile, records):
        message = (
            f"tensor_core cannot use {name} there: the chip must have it, and its layout must be "
            "public. Name another instruction, or none."
        )
        return Refusal("instruction", f"The target is {chip.name}, and {message}")
    unit = f"{records[0].unit} " if len({x.unit for x in records}) == 1 else ""
    message = (
        f"Its operands are {' and '.join(tile.types)}, summed in {tile.total_type}, and no "
        f"{unit}instruction of {chip.name}{f' in {name}' if name else ''} takes that exactly."
    )
    fixes = (x for x in PRECISIONS if best(tile, records, x))
    return Refusal("dtype", message, next((f"--precision {x}" for x in fixes), None))
