"""The Arm targets by name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorize.intrin.registry import further_features
from tensorize.kernels.cpu.machine import Machine
from tensorize.rules.chip import Chip
from tensorize.support import host
from tensorize.targets.aarch64.target import ArmTarget
from tensorize.targets.cpu.description import llvm_features

NEON = frozenset({"neon"})
MMLA = NEON | {"dotprod", "i8mm", "bf16"}
SME = MMLA | {"sme", "sme-f64f64"}
NEON_BYTES = 16
# There are 32, but LLVM loads ahead and spills a tile that takes more than this.
NEON_REGISTERS = 30


class Facts(NamedTuple):
    features: frozenset[str]
    cores: int = 8
    l2_bytes: int = 1 << 20
    streaming_bytes: int | None = None


CHIPS = {
    "neon": Facts(NEON),
    "neoverse-n1": Facts(NEON | {"dotprod"}),
    "neoverse-v1": Facts(MMLA),
    "sme": Facts(SME),
    "sme2": Facts(SME | {"sme2"}),
    # Four performance cores share 16 MB.
    "apple-m4": Facts(SME | {"sme2"}, cores=4, l2_bytes=4 << 20, streaming_bytes=64),
}


def arm_target(name: str, facts: Facts, identity: str | None = None) -> ArmTarget:
    machine = Machine(NEON_BYTES, NEON_REGISTERS, facts.cores, facts.l2_bytes)
    chip = Chip(name, identity or name, facts.features, flushes_bfloat16=True)
    return ArmTarget(chip, "aarch64", machine, streaming_bytes=facts.streaming_bytes)


def facts_of(cpu: str, changes: Sequence[str] = ()) -> Facts | None:
    """Of one of our chips or any processor that LLVM knows, with features added or taken away."""
    known = CHIPS.get(cpu)
    if known and not changes:
        return known
    base, having = ("generic", known.features) if known else (cpu, frozenset())
    found = llvm_features("aarch64", base, having, changes)
    features = further_features().union(host.ARM_FEATURES.values()) & found
    return (known or Facts(NEON))._replace(features=features) if features >= NEON else None
