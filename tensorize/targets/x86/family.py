"""The `x86` family."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorize.intrin.registry import further_features
from tensorize.support import host
from tensorize.targets.cpu.description import changes_in, llvm_features, own_processor, triple_of
from tensorize.targets.family import Diagnosis, Evidence, Family, look
from tensorize.targets.target import Target
from tensorize.targets.x86.chips import X86_CHIPS, x86_features, x86_target


def _by_name(chip: str) -> Target | None:
    features = x86_features(chip)
    return None if features is None else x86_target(f"x86:{chip}", features)


def _from_tvm(description: Mapping[str, Any]) -> Target | None:
    architecture = triple_of(description, "x86_64").partition("-")[0]
    cpu, changes = description.get("mcpu"), changes_in(description)
    features = x86_features(str(cpu or "x86-64")) if architecture == "x86_64" else None
    if features is None:
        return None
    if changes:
        found = llvm_features("x86_64", "x86-64", features, changes)
        features = further_features().union(host.X86_FEATURES.values()) & found
    return x86_target(f"x86:{cpu or 'x86-64'}{''.join(changes)}", features)


def _linker() -> str:
    return f"{host.compile_c('name its release', '-dumpversion')} at {host.c_compiler()}"


def _examine() -> Diagnosis:
    linker = look("linker", "compiling", _linker)
    processor = look("processor", "running", lambda: own_processor("x86_64", "x86-64"))
    evidence: Evidence = "hardware" if processor.found else "compiled"
    return Diagnosis("x86", evidence if linker.found else "none", (linker, processor))


def _install() -> list[str]:
    _linker()
    return []


FAMILY = Family(list(X86_CHIPS), _by_name, "llvm", _from_tvm, _examine, _install)
