"""From what the user wrote after `--target` to a target."""

from __future__ import annotations

import difflib
import json
import shlex
from collections.abc import Mapping
from typing import Any

import tvm

from tensorize.errors import TensorizeError
from tensorize.targets.aarch64.family import FAMILY as AARCH64
from tensorize.targets.cpu.chips import host_target
from tensorize.targets.cpu.family import FAMILY as X86
from tensorize.targets.cuda.family import FAMILY as CUDA
from tensorize.targets.intel.family import FAMILY as INTEL
from tensorize.targets.rocm.family import FAMILY as ROCM
from tensorize.targets.target import Target

FAMILIES = {"x86": X86, "cuda": CUDA, "rocm": ROCM, "intel": INTEL, "aarch64": AARCH64}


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
