"""The `x86` family."""

from __future__ import annotations

import subprocess
from collections.abc import Mapping
from typing import Any

import tvm

from tensorize.intrin.registry import further_features
from tensorize.support import host
from tensorize.support.errors import MissingToolError
from tensorize.targets.cpu.description import changes_in, triple_of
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
    if changes:  # LLVM knows which features imply which
        base = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "x86-64"}
        asked = [f"+{feature}" for feature in sorted(features)] + changes
        found = tvm.target.codegen.llvm_get_cpu_features(tvm.target.Target(base | {"mattr": asked}))
        features = further_features().union(host.X86_FEATURES.values()) & set(found)
    return x86_target(f"x86:{cpu or 'x86-64'}{''.join(changes)}", features)


def _linker() -> str:
    path = host.c_compiler()
    done = subprocess.run([path, "-dumpversion"], capture_output=True, text=True)
    return f"{done.stdout.strip()} at {path}"


def _x86_processor() -> str:
    if host.architecture() != "x86_64":
        raise MissingToolError(f"This processor is {host.architecture()}. Use an x86-64 machine.")
    return f"{host.processor()}: {', '.join(sorted(host.features())) or 'no vector extensions'}"


def _examine() -> Diagnosis:
    linker = look("linker", "compiling", _linker)
    processor = look("processor", "running", _x86_processor)
    evidence: Evidence = "hardware" if processor.found else "compiled"
    return Diagnosis("x86", evidence if linker.found else "none", (linker, processor))


def _install() -> list[str]:
    _linker()
    return []


FAMILY = Family(list(X86_CHIPS), _by_name, "llvm", _from_tvm, _examine, _install)
