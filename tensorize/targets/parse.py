"""From what the user wrote after `--target` to a target."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import tvm

from tensorize.intrin.registry import further_features
from tensorize.support import host
from tensorize.support.errors import TensorizeError, did_you_mean
from tensorize.targets.aarch64.chips import Facts, arm_target
from tensorize.targets.aarch64.family import FAMILY as AARCH64
from tensorize.targets.cpu.description import is_host
from tensorize.targets.cpu.target import CpuTarget
from tensorize.targets.cuda.family import FAMILY as CUDA
from tensorize.targets.intel.family import FAMILY as INTEL
from tensorize.targets.rocm.family import FAMILY as ROCM
from tensorize.targets.target import Target
from tensorize.targets.x86.chips import TYPICAL_L2_BYTES, x86_target
from tensorize.targets.x86.family import FAMILY as X86

FAMILIES = {"x86": X86, "cuda": CUDA, "rocm": ROCM, "intel": INTEL, "aarch64": AARCH64}
_LONGEST_NAME = 100
_OTHER_FAMILY_NAMES = {
    "nvidia": "cuda",
    **dict.fromkeys(("amd", "hip"), "rocm"),
    **dict.fromkeys(("x8664", "x64", "amd64"), "x86"),
    **dict.fromkeys(("arm", "arm64"), "aarch64"),
}


def parse_target(target: Any = "host") -> Target:
    """`FAMILY:CHIP`, a chip alone, `host`, or a TVM target as an object, a dict, a tag or text."""
    text = str(target).strip().lower() if isinstance(target, str) else ""
    if text in ("host", "native", "cpu"):
        return host_target()
    is_plain = text.isascii() and "\0" not in text  # LLVM and TVM take no other
    if is_plain and 0 < len(text) <= _LONGEST_NAME and (found := _by_name(text)):
        return found
    description = _tvm_description(text or target) if is_plain else {}
    if description.get("kind") == "llvm" and is_host(description):
        return host_target()
    for family in FAMILIES.values():
        if str(description.get("kind")) == family.tvm_kind and (
            found := family.from_tvm(description)
        ):
            return found
    known = ["host", *(f"{name}:{chip}" for name, x in FAMILIES.items() for chip in x.chips)]
    hint = did_you_mean(text, known, 0.75)
    raise TensorizeError(f"Unknown target '{target}'.{hint} Choose one of: {', '.join(known)}.")


def host_target() -> CpuTarget:
    further, identity = further_features(), f"host:{host.processor()}"
    features = host.features() | (further - host.lacking(further))
    sizes = host.cores(), host.l2_bytes() or TYPICAL_L2_BYTES
    if host.architecture() == "aarch64":
        return arm_target("host", Facts(features, *sizes, host.streaming_vector_bytes()), identity)
    return replace(x86_target("host", features, identity, *sizes), architecture=host.architecture())


def _by_name(text: str) -> Target | None:
    def letters(name: str) -> str:
        return re.sub(r"[\s_-]", "", name)

    # AMD's tools print a chip with its modes, as in gfx942:sramecc+:xnack-.
    prefix, _, chip = re.sub(r"(:(sramecc|xnack)[+-])+$", "", text).rpartition(":")
    prefix = _OTHER_FAMILY_NAMES.get(letters(prefix), prefix.strip())
    chip = f"sm_{chip.strip()}" if prefix == "cuda" and chip.strip().isdecimal() else chip.strip()
    for name, family in FAMILIES.items():
        listed = {letters(x): x for x in family.chips}
        if prefix in (name, "") and (found := family.by_name(listed.get(letters(chip), chip))):
            return found
    return None


def _tvm_description(target: Any) -> Mapping[str, Any]:
    try:
        if isinstance(target, str) and target.startswith("{"):
            target = json.loads(target)
        elif isinstance(target, str) and " -" in target:  # the older spelling, `llvm -mcpu=...`
            kind, *options = shlex.split(target)
            target = {"kind": kind} | dict(x.lstrip("-").partition("=")[::2] for x in options)
        if isinstance(target, Mapping):
            return _checked(target)
        if target in [family.tvm_kind for family in FAMILIES.values()]:
            return {"kind": target}
        made = tvm.target.Target(target)
        return {"kind": str(made.kind.name), **made.attrs}
    except (ValueError, TypeError, RuntimeError):
        return {}


def _checked(description: Mapping[str, Any]) -> Mapping[str, Any]:
    """LLVM would pass over a feature that is misspelt so, and build for another chip."""
    names = [description.get(key) for key in ("kind", "mtriple", "mcpu", "arch", "device")]
    if not all(x is None or (isinstance(x, str) and len(x) <= _LONGEST_NAME) for x in names):
        return {}
    features = description.get("mattr", [])
    if not isinstance(features, Sequence):
        return {}
    for feature in features.split(",") if isinstance(features, str) else features:
        if not re.fullmatch(r"[+-][a-z0-9][a-z0-9._-]*", str(feature)):
            raise TensorizeError(f"The target's mattr has '{feature}'. Write each like +avx2.")
    return description if all(str(x).isascii() for x in description.values()) else {}
