"""Which contractions run on which instruction, and why the rest do not."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from tensorize.frontend.workload import NotImported
from tensorize.intrin.instruction import Unit
from tensorize.report.terminal import render


@dataclass(frozen=True)
class Loop:
    name: str
    extent: int
    role: str


@dataclass(frozen=True)
class Reason:
    code: str
    message: str
    # Flags that make the block match when they are appended to the command.
    fix: str | None


@dataclass(frozen=True)
class Block:
    name: str
    source: str
    macs: int
    status: str
    instruction: str | None
    unit: str | None
    utilization: float | None
    loops: list[Loop]
    reason: Reason | None
    # How it was rewritten to be matched, such as "banded".
    rewrite: str | None = None
    # The extents of m, n and k, rounded up to whole instructions.
    padded: Mapping[str, int] | None = None
    # What its kernels read and write, with their fused epilogues.
    bytes: int = 0
    # The part of that which is constants.
    weight_bytes: int = 0
    # "memory" or "arithmetic".
    estimated_bound: str = "memory"
    # Its share of the whole workload's cost.
    estimated_cost: float = 0
    # In attention, the name of the other product, which runs in the same kernel.
    fused_with: str | None = None
    # Those that the chip does: more with padding, and fewer in Winograd's form.
    issued_macs: int | None = None


@dataclass(frozen=True)
class Operator:
    """A kernel that holds no contraction."""

    source: str
    kind: str
    bytes: int
    estimated_cost: float


@dataclass(frozen=True)
class Change:
    """Flags, and the coverage that the matcher reaches with them."""

    fix: str
    coverage: float


@dataclass(frozen=True)
class Report:
    target: str
    precision: str
    # The chip's strongest unit, on which a block counts as matched.
    unit: str | None
    blocks: list[Block]
    not_imported: list[NotImported]
    # Sizes assumed for dimensions that were left unbound.
    assumed: Mapping[str, int]
    # The best first.
    changes: list[Change] = field(default_factory=list)
    # The product whose rates the estimates use.
    estimated_for: str = ""
    other_operators: list[Operator] = field(default_factory=list)
    # All that the binary will hold.
    instructions: list[str] = field(default_factory=list)

    @property
    def macs(self) -> int:
        return sum(block.macs for block in self.blocks)

    @property
    def macs_matched(self) -> int:
        return sum(block.macs for block in self.blocks if block.status == "matched")

    @property
    def coverage(self) -> float:
        """With nothing to multiply, nothing is missed."""
        return self.macs_matched / self.macs if self.macs else 1.0

    @property
    def coverage_by_unit(self) -> dict[str, float]:
        return {
            str(unit): sum(x.macs for x in self.blocks if x.unit == unit) / (self.macs or 1)
            for unit in Unit
        }

    def to_json(self) -> dict[str, Any]:
        totals = ("macs", "macs_matched", "coverage", "coverage_by_unit")
        fields = asdict(self)
        lists = {name: fields.pop(name) for name in ("blocks", "other_operators")}
        return fields | {name: getattr(self, name) for name in totals} | lists

    def __str__(self) -> str:
        return render([self.to_json()])
