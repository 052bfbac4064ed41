"""What a matrix intrinsic means on a chip. Nothing here comes from the code generator's tables."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tensorize.emulate.simt.arithmetic import TYPES, Summation, on_amd

# In the order of the enumeration in instructions.h.
UNITS = ["mfma", "rdna3-wmma", "rdna4-wmma"]
INTRINSIC = re.compile(
    r"(mfma|wmma)\.(f32|f64|i32)\.(16|32)x\3x(\d+)\.?"
    r"(f16|bf16|xf32|f32|f64|i8|iu8|iu4|[fb][pf]8\.[fb][pf]8)(\.1k|(?:\.v?\d*[if]\d+)*)"
)


class Form(NamedTuple):
    # As the registry spells it.
    name: str
    unit: int
    side: int
    depth: int
    a: int
    b: int
    summation: Summation


def wave_size(chip: str) -> int:
    return 64 if chip.startswith("gfx9") else 32


def shared_bytes(chip: str) -> int:
    """The most local data share that a block may have."""
    return (160 if chip == "gfx950" else 64) << 10


def matrix_form(intrinsic: str, modifiers: Sequence[str], chip: str) -> Form | None:
    """`modifiers` are the constant arguments, as `0` or `true`. None if it is not known."""
    found = INTRINSIC.fullmatch(intrinsic)
    if not found or (found[1] == "mfma") != (wave_size(chip) == 64):
        return None
    unit = "mfma" if found[1] == "mfma" else f"rdna{3 if chip.startswith('gfx11') else 4}-wmma"
    side, depth, inputs = int(found[3]), int(found[4]), found[5]
    if inputs in ("iu8", "iu4"):
        *signs, clamp = modifiers
        types = [("s" if sign == "true" else "u") + inputs[-1] for sign in signs]
        modifiers = [clamp]
    elif inputs.endswith("8"):
        encoding = "fnuz" if chip == "gfx942" else ""
        names = {"i8": "s8", "fp8": f"e4m3{encoding}", "bf8": f"e5m2{encoding}"}
        types = [names[x] for x in (inputs.split(".") * 2)[:2]]
    else:
        types = [inputs]
    # An MFMA that is shallower than its lanes' share computes several blocks at once.
    least = {"f32": 64, "f64": 64, "xf32": 128, "bf16": 256 if found[6] else 128}.get(inputs, 256)
    if side * depth < least or depth > 64 or set(modifiers) - {"0", "false"}:
        return None
    name = f"{unit}.m{side}n{side}k{depth}.{''.join(types)}.{found[2].replace('i', 's')}"
    a, b = (types[at].replace("xf32", "tf32") for at in (0, -1))
    summation = on_amd(chip, a, is_deep=found[6] == ".1k")
    return Form(name, UNITS.index(unit), side, depth, TYPES.index(a), TYPES.index(b), summation)
