"""Every known instruction, by name."""

import re
import threading
from collections.abc import Mapping

from tensorize.intrin.amd import records as amd
from tensorize.intrin.arm import records as arm
from tensorize.intrin.instruction import Form, Instruction
from tensorize.intrin.intel import records as intel
from tensorize.intrin.lanes import InWarp
from tensorize.intrin.nvidia import records as nvidia
from tensorize.intrin.nvidia import tcgen05 as blackwell
from tensorize.intrin.nvidia import wgmma as hopper
from tensorize.intrin.outside import load_plug_ins
from tensorize.intrin.x86 import records as x86
from tensorize.support.errors import TensorizeError, did_you_mean

# Within a unit, the matcher prefers earlier records where nothing else separates two.
_TABLES = tuple(vendor.INSTRUCTIONS for vendor in (x86, nvidia, hopper, blackwell, amd, intel, arm))
_BY_NAME = {record.name: record for table in _TABLES for record in table}
_from_plug_ins: dict[str, Instruction] | None = None
_registered: dict[str, Instruction] = {}
_loading = threading.RLock()


def instructions() -> list[Instruction]:
    return [*_BY_NAME.values(), *outside()]


def outside() -> list[Instruction]:
    """Those of installed plug-ins, and those that `register` was given."""
    return list((_plug_ins() | _registered).values())


def registered() -> list[Instruction]:
    """What another process must be told: it finds the plug-ins by itself."""
    return list(_registered.values())


def further_features() -> frozenset[str]:
    """What outside instructions need and no others do, so that no chip's table lists it."""
    needed = frozenset(x for record in outside() for x in record.needs)
    return needed.difference(*(record.needs for record in _BY_NAME.values()))


def register(record: Instruction) -> None:
    """Add an instruction to this process. It replaces one that was registered by that name."""
    _check(record, _BY_NAME | _plug_ins())
    _registered[record.name] = record


def _plug_ins() -> dict[str, Instruction]:
    global _from_plug_ins
    with _loading:
        if _from_plug_ins is None:
            found = _from_plug_ins = {}  # a plug-in may look up instructions as it loads

            def add(record: Instruction) -> None:
                _check(record, _BY_NAME | found)
                found[record.name] = record

            try:
                load_plug_ins(add)
            except BaseException:
                _from_plug_ins = None
                raise
        return _from_plug_ins


def _check(record: Instruction, known: Mapping[str, Instruction]) -> None:
    if not isinstance(record, Instruction):
        raise TensorizeError(
            f"A {type(record).__name__} is not an instruction. Give a tensorize.Instruction."
        )
    for text in (record.name, record.family):  # they go into generated source and stored keys
        if not isinstance(text, str) or not re.fullmatch(r"(?!none$)[a-z][a-z0-9_.-]*", text):
            raise TensorizeError(
                f"{text!r} cannot name an instruction or a family. Start with a lower-case "
                "letter, and go on with such letters, digits and . _ -"
            )
    others = [x for x in (*known.values(), *_registered.values()) if x.name != record.name]
    if known.get(record.name, record) != record or record.name in {x.family for x in others}:
        raise TensorizeError(f"The name {record.name} is taken. Give the instruction another.")
    if record.family in {x.name for x in others}:
        raise TensorizeError(f"The family {record.family} is an instruction's name. Rename it.")
    if not record.needs:
        raise TensorizeError(
            f'{record.name} needs no feature, as if every chip had it. Give needs={{"avx2"}}, say.'
        )
    is_warp = isinstance(record.c, InWarp)
    for other in _BY_NAME.values():
        if isinstance(other.c, InWarp) != is_warp and (common := other.needs & record.needs):
            form = "a type alone" if is_warp else "(type, lane, register)"
            raise TensorizeError(
                f"{record.name} needs {min(common)}, and such chips do not hold operands as it "
                f"says. Give each of a, b and c as {form}."
            )


def available(features: frozenset[str], form: Form = Form.PLAIN) -> list[Instruction]:
    """Those that a chip has."""
    return [record for record in instructions() if record.needs <= features and record.form is form]


def usable(name: str) -> list[Instruction]:
    """Those of `select` that kernels can feed. There is one at least."""
    named = select(name)
    if not (fed := [record for record in named if record.form]):
        raise TensorizeError(
            f"No kernel can feed {named[0].name}, which takes {', '.join(named[0].operands)} and "
            "is no plain, scaled or sparse product of a and b. Name another instruction, or none."
        )
    return fed


def select(name: str) -> list[Instruction]:
    """One instruction by its name, or a family's."""
    records, wanted = instructions(), str(name).strip().lower()
    found = [record for record in records if wanted in (record.name, record.family)]
    if not found:
        names = {text for record in records for text in (record.name, record.family)}
        hint = did_you_mean(wanted, names)
        raise TensorizeError(
            f"There is no instruction or family '{name}'.{hint} `tensorize intrin list` names all."
        )
    return found


def instruction(name: str) -> Instruction:
    found = select(name)
    if found[0].name != name.strip().lower():
        raise TensorizeError(f"'{name}' is a family. Name one instruction, as in {found[0].name}.")
    return found[0]
