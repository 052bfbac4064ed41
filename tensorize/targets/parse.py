"""From what the user wrote after `--target` to a target."""

from __future__ import annotations

import difflib
import json
import shlex
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tvm

from tensorize.errors import TensorizeError
from tensorize.runtime import host
from tensorize.targets.cpu.chips import X86_CHIPS, host_target, x86_features, x86_target
from tensorize.targets.cuda import chips as nvidia
from tensorize.targets.cuda.target import CudaTarget
from tensorize.targets.target import Target


class _Family(NamedTuple):
    chips: list[str]
    # By a chip's name; None if the family has no such chip.
    by_name: Callable[[str], Target | None]
    # The kind of TVM target that belongs to it, and the target for such a description.
    tvm_kind: str
    from_tvm: Callable[[Mapping[str, Any]], Target | None]


def _x86(chip: str) -> Target | None:
    features = x86_features(chip)
    return None if features is None else x86_target(f"x86:{chip}", features)


def _llvm(description: Mapping[str, Any]) -> Target | None:
    architecture = str(description.get("mtriple", host.architecture())).partition("-")[0]
    cpu, changes = description.get("mcpu"), description.get("mattr", [])
    if cpu in (None, "native") and not changes and architecture == host.architecture():
        return host_target()
    features = x86_features(str(cpu or "x86-64")) if architecture == "x86_64" else None
    if features is None:
        return None
    changes = changes.split(",") if isinstance(changes, str) else [str(x) for x in changes]
    if changes:  # LLVM knows which features imply which
        base = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "x86-64"}
        asked = [f"+{feature}" for feature in sorted(features)] + changes
        found = tvm.target.codegen.llvm_get_cpu_features(tvm.target.Target(base | {"mattr": asked}))
        features = frozenset(host.X86_FEATURES.values()) & set(found)
    return x86_target(f"x86:{cpu or 'x86-64'}{''.join(changes)}", features)


def _cuda(chip: str) -> Target | None:
    return CudaTarget(nvidia.architecture(chip)) if nvidia.is_chip(chip) else None


def _tvm_cuda(description: Mapping[str, Any]) -> Target:
    return CudaTarget(nvidia.architecture(str(description.get("arch", ""))))


FAMILIES = {
    "x86": _Family(list(X86_CHIPS), _x86, "llvm", _llvm),
    "cuda": _Family([x.name for x in nvidia.ARCHITECTURES], _cuda, "cuda", _tvm_cuda),
}


def parse_target(target: Any = "host") -> Target:
    """`FAMILY:CHIP`, a chip alone, `host`, or a TVM target as an object, a dict, a tag or text."""
    text = str(target).strip().lower() if isinstance(target, str) else ""
    if text == "host":
        return host_target()
    prefix, _, chip = text.rpartition(":")
    for name, family in FAMILIES.items():
        if text and prefix in (name, "") and (found := family.by_name(chip)):
            return found
    description = _tvm_description(text or target)
    for family in FAMILIES.values():
        if description.get("kind") == family.tvm_kind and (found := family.from_tvm(description)):
            return found
    known = ["host", *(f"{name}:{chip}" for name, x in FAMILIES.items() for chip in x.chips)]
    close = difflib.get_close_matches(text, known, 1, 0.75)
    hint = f" Did you mean {close[0]}?" if close else ""
    raise TensorizeError(f"Unknown target '{target}'.{hint} Choose one of: {', '.join(known)}.")


def _tvm_description(target: Any) -> Mapping[str, Any]:
    try:
        if isinstance(target, str) and target.startswith("{"):
            target = json.loads(target)
        elif isinstance(target, str) and " -" in target:  # the older spelling, `llvm -mcpu=...`
            kind, *options = shlex.split(target)
            target = {"kind": kind} | dict(x.lstrip("-").partition("=")[::2] for x in options)
        if isinstance(target, Mapping):
            return target
        if target in [family.tvm_kind for family in FAMILIES.values()]:
            return {"kind": target}
        made = tvm.target.Target(target)
        return {"kind": str(made.kind.name), **made.attrs}
    except (ValueError, TypeError, RuntimeError):
        return {}
