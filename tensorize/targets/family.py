"""A family of chips: how its targets are named, and which tools they need."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tensorize.support.errors import TensorizeError
from tensorize.targets.target import Target

Evidence = Literal["hardware", "emulated", "compiled", "none"]


@dataclass(frozen=True)
class Finding:
    name: str
    needed_for: str
    found: bool
    # Its version and place if it was found, and otherwise how to get it.
    detail: str


@dataclass(frozen=True)
class Diagnosis:
    family: str
    evidence: Evidence
    tools: tuple[Finding, ...]


class Family(NamedTuple):
    chips: Sequence[str]
    # By a chip's name, in lower case; None if the family has no such chip.
    by_name: Callable[[str], Target | None]
    # The kind of TVM target that belongs to it, and the target for such a description.
    tvm_kind: str
    from_tvm: Callable[[Mapping[str, Any]], Target | None]
    examine: Callable[[], Diagnosis]
    # Installs what is missing and names it. Raises MissingToolError for what it cannot get.
    install: Callable[[], list[str]]


def look(name: str, needed_for: str, find: Callable[[], object]) -> Finding:
    try:
        return Finding(name, needed_for, True, str(find()))
    except TensorizeError as error:
        return Finding(name, needed_for, False, str(error))
