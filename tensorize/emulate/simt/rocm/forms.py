"""What a matrix intrinsic means on a chip. Nothing here comes from the code generator's tables."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tensorize.emulate.simt.arithmetic import TYPES, Summation, on_amd

# In the order of the enumeration in instructions.h.
UNITS = ["mfma", "rdna3-wmma", "rdna4-wmma", "smfmac", "scaled"]
INTRINSIC = re.compile(
    r"(mfma|wmma)\.(f32|f64|i32)\.(16|32)x\3x(\d+)\.?"
    r"(f16|bf16|xf32|f32|f64|i8|iu8|iu4|[fb][pf]8\.[fb][pf]8)(\.1k|(?:\.v?\d*[if]\d+)*)"
)
SPARSE = re.compile(r"smfmac\.(f32|i32)\.(16|32)x\2x(\d+)\.(f16|bf16|i8)")
SCALED = re.compile(r"mfma\.scale\.f32\.(16x16x128|32x32x64)\.f8f6f4\..*")
SCALED_TYPES = {"0": "e4m3", "1": "e5m2", "4": "e2m1"}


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


def further_form(
    intrinsic: str, arguments: Sequence[str], chip: str
) -> tuple[Form, list[tuple[str, str]]] | None:
    """Of a sparse or a scaled one, with the word and the byte of its places or of each scale."""
    values = [x.split()[-1] for x in arguments[3:]]
    if (found := SPARSE.fullmatch(intrinsic)) and chip >= "gfx942" and values[1:] == ["0", "0"]:
        side, depth, kind = int(found[2]), int(found[3]), found[4].replace("i8", "s8")
        if side * depth != (1024 if kind == "s8" else 512):
            return None
        name = f"smfmac.m{side}n{side}k{depth}." + ("s8s8.s32" if kind == "s8" else f"{kind}.f32")
        types, how = [TYPES.index(kind)] * 2, on_amd(chip, kind, is_deep=True)
        return Form(name, UNITS.index("smfmac"), side, depth, types[0], types[1], how), [
            (values[0], "0")
        ]
    if (found := SCALED.fullmatch(intrinsic)) and chip == "gfx950":
        (side, _, depth), (a, b) = map(int, found[1].split("x")), map(SCALED_TYPES.get, values[:2])
        if a and b and {values[2], values[4]} <= set("0123"):
            name = f"mfma.m{side}n{side}k{depth}.{a}{b}.f32.ue8m0x32"
            sizes = side, depth, TYPES.index(a), TYPES.index(b)
            return Form(name, UNITS.index("scaled"), *sizes, Summation()), [
                (values[at + 1], values[at]) for at in (2, 4)
            ]
    return None
