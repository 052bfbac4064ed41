"""Every known instruction, by name."""

import difflib

from tensorize.errors import TensorizeError
from tensorize.intrin import amd, arm, intel, nvidia, x86
from tensorize.intrin.instruction import Instruction

# Within a unit, the matcher prefers earlier records where nothing else separates two.
_TABLES = tuple(vendor.INSTRUCTIONS for vendor in (x86, nvidia, amd, intel, arm))
_BY_NAME = {record.name: record for table in _TABLES for record in table}


def instructions() -> list[Instruction]:
    return list(_BY_NAME.values())


def available(features: frozenset[str]) -> list[Instruction]:
    return [record for record in instructions() if record.needs <= features]


def select(name: str) -> list[Instruction]:
    """One instruction by its name, or a family's."""
    found = [record for record in instructions() if name.lower() in (record.name, record.family)]
    if not found:
        families = dict.fromkeys(record.family for record in instructions())
        close = difflib.get_close_matches(name.lower(), [*_BY_NAME, *families], 1)
        hint = f" Did you mean '{close[0]}'?" if close else ""
        raise TensorizeError(
            f"There is no instruction or family '{name}'.{hint} `tensorize intrin list` names all."
        )
    return found


def instruction(name: str) -> Instruction:
    found = select(name)
    if found[0].name != name.lower():
        raise TensorizeError(f"'{name}' is a family. Name one instruction, as in {found[0].name}.")
    return found[0]
