"""Where a kernel's variables lie."""

from __future__ import annotations

import re
import struct
from enum import IntEnum

from tensorize.emulate.simt.cuda.syntax import Declaration, PtxError, integer
from tensorize.support.integers import round_up

SPACE_SHIFT, RANK_SHIFT = 56, 24
# A descriptor reaches no further. A chip keeps the first kilobyte for itself.
SHARED_WINDOW, FIRST_SHARED = 256 << 10, 1024
MOST_SHARED = 227 << 10
LIMITS = {"param": 32 << 10, "local": 512 << 10, "data": 256 << 20}
MASK = (1 << 64) - 1
_FLOAT = re.compile(
    r"0[fF]([\da-fA-F]{8})|0[dD]([\da-fA-F]{16})|([-+]?(?:\d+\.\d*|\.\d+|\d+)(?:[eE][-+]?\d+)?)"
)


class Space(IntEnum):
    GLOBAL = 0
    SHARED = 1
    LOCAL = 2
    PARAMETER = 3
    CONSTANT = 4
    CLUSTER = 5
    GENERIC = 6


SPACES = {
    "global": Space.GLOBAL,
    "shared": Space.SHARED,
    "shared::cta": Space.SHARED,
    "shared::cluster": Space.CLUSTER,
    "local": Space.LOCAL,
    "param": Space.PARAMETER,
    "param::entry": Space.PARAMETER,
    "param::func": Space.LOCAL,
    "const": Space.CONSTANT,
}


def literal(text: str, kind: str) -> int | None:
    """The bits of a number, as an operand of that type."""
    whole, found = integer(text), _FLOAT.fullmatch(text)
    if whole is not None and kind not in ("f32", "f64"):
        return whole & MASK
    if found and (found[1] or found[2]):
        if kind != ("f64" if found[1] else "f32"):
            return int(found[1] or found[2], 16)
        value = struct.unpack(">f" if found[1] else ">d", bytes.fromhex(found[1] or found[2]))[0]
    elif found or whole is not None:
        value = (
            float(text)
            if whole is None
            else float(whole & MASK if whole > 0 else max(whole, -MASK))
        )
    else:
        return None
    is_wide = kind.endswith("64")
    if not is_wide and abs(value) > 3.4028235677973362e38:
        value *= float("inf")
    return int.from_bytes(struct.pack("<d" if is_wide else "<f", value), "little")


class Frame:
    """Variables that lie one after another."""

    def __init__(self, name: str) -> None:
        self.name, self.content = name, bytearray()

    def add(self, variable: Declaration) -> int:
        start = round_up(len(self.content), variable.alignment)
        if variable.nbytes is None or start + variable.nbytes > LIMITS[self.name]:
            raise PtxError(f"{variable.name} has no size, or too large a one", variable.line)
        values = bytearray()
        for text in re.findall(r"[^\s,{}]+", variable.initial or ""):
            if (bits := literal(text, variable.kind)) is None:
                what = f"the emulator cannot start {variable.name} with `{text}`"
                raise PtxError(what, variable.line, is_unknown=True)
            values += bits.to_bytes(16, "little")[: variable.element_bytes]
        if len(values) > variable.nbytes:
            raise PtxError(f"{variable.name} is given too many values", variable.line)
        self.content += bytes(start - len(self.content)) + values.ljust(variable.nbytes, b"\0")
        return start


def shared_layout(variables: list[Declaration]) -> tuple[dict[Declaration, int], int]:
    """Where each starts, and the bytes of those that have a size.

    Each is aligned as if they were packed, but they lie apart, so that an index past one does not
    land in the next. All that have no size are one array, which comes last.
    """
    fixed = [x for x in variables if x.nbytes is not None]
    dynamic = [x for x in variables if x.nbytes is None]
    starts, end = {}, FIRST_SHARED
    for variable in fixed:
        starts[variable] = round_up(end, max(variable.alignment, 16))
        end = starts[variable] + (variable.nbytes or 0)
    if end - FIRST_SHARED > MOST_SHARED:
        raise PtxError("it declares more shared memory than any chip has", fixed[-1].line)
    last = round_up(end, max([16, *(x.alignment for x in dynamic)]))
    spare = SHARED_WINDOW - (MOST_SHARED + 2 * FIRST_SHARED if dynamic else end)
    unit = max([1024, *(x.alignment for x in variables)])
    gap = spare // max(len(fixed), 1) // unit * unit
    starts = {x: start + at * gap for at, (x, start) in enumerate(starts.items())}
    return starts | dict.fromkeys(dynamic, last + len(fixed) * gap), end - FIRST_SHARED
