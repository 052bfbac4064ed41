"""What a tuning run reports."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from tensorize.report.text import table, visible


@dataclass(frozen=True)
class TunedKernel:
    # The name of its first use, and how many launches of it one run of the model has.
    source: str
    key: str
    uses: int
    trials: int
    # Of one launch; None for a kernel that the budget has not reached.
    default_ms: float | None
    tuned_ms: float | None
    # What `compile` will use; None for the default.
    config: Mapping[str, int | str] | None


@dataclass(frozen=True)
class TunedDecision:
    """One for which another option than the estimate's will be compiled."""

    source: str
    key: str
    kind: str
    uses: int
    default: str
    option: str
    # Of one use's kernels, and the next.
    default_ms: float
    tuned_ms: float


@dataclass(frozen=True)
class TunedModel:
    name: str
    default_ms: float
    tuned_ms: float


class Trial(NamedTuple):
    key: str
    # Since the run began.
    seconds: float
    # Speeds over the default's: its own (None if it failed), its kernel's best, and all kernels'.
    speedup: float | None
    best: float
    overall: float


@dataclass(frozen=True)
class Tuning:
    trials: int
    # The configurations that the database had beforehand.
    reused: int
    failed: int
    evidence: str
    target: str
    db: str
    threads: int
    seconds: float
    kernels: tuple[TunedKernel, ...]
    decisions: tuple[TunedDecision, ...] = field(default=(), kw_only=True)
    # Those that were timed whole, beside their untuned builds.
    models: tuple[TunedModel, ...] = field(default=(), kw_only=True)
    # For the page of --html.
    history: tuple[Trial, ...] = field(default=(), kw_only=True, repr=False)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "history"}

    def __str__(self) -> str:
        if not self.kernels:
            return (
                f"Nothing to tune: no contraction runs as a tiled kernel of its own on "
                f"{self.target}."
            )
        return (
            "".join(f"{line}\n" for line in self._findings())
            + f"Trials: {self.trials} in {self.seconds:.0f} s, {self.failed} failed, "
            f"{self.reused} reused. Evidence: {self.evidence}. Records are in {self.db}."
        )

    def _findings(self) -> list[str]:
        rows = [("default ms", "tuned ms", "speedup", "uses", "trials", "kernel")]
        before = after = 0.0
        for x in sorted(self.kernels, key=lambda x: -(x.default_ms or 0) * x.uses):
            if x.default_ms and x.tuned_ms:
                before, after = before + x.default_ms * x.uses, after + x.tuned_ms * x.uses
                name = visible(x.source)
                rows.append((*_times(x.default_ms, x.tuned_ms), str(x.uses), str(x.trials), name))
        unreached = len(self.kernels) - len(rows) + 1
        if len(rows) > 2:
            rows.append((*_times(before, after), "", str(self.trials), "all uses of these"))
        lines = [*table(rows, right=range(5)), ""] if before else []
        if unreached:
            lines.append(f"{unreached} of {len(self.kernels)} kernels are not timed yet.")
        lines += [
            f"{visible(x.source)}: {x.kind} {x.option} in place of {x.default}, "
            f"{x.default_ms / x.tuned_ms:.2f}x."
            for x in self.decisions
        ]
        return lines + self._verdicts()

    def _verdicts(self) -> list[str]:
        if not self.decisions and not any(x.config for x in self.kernels):
            is_timed = any(x.default_ms for x in self.kernels)
            return ["Nothing to gain so far: the defaults stay."] * is_timed
        return [
            f"{visible(x.name)} as a whole takes {x.tuned_ms:.3f} ms, and {x.default_ms:.3f} ms "
            f"untuned: {x.default_ms / x.tuned_ms:.2f}x."
            for x in self.models
        ]


@dataclass(frozen=True)
class EstimatedKernel(TunedKernel):
    # Of the best estimate, over the default's.
    relative_cost: float


@dataclass(frozen=True)
class Estimates(Tuning):
    kernels: tuple[EstimatedKernel, ...]

    def _findings(self) -> list[str]:
        rows = [
            (f"{x.relative_cost:.2f}", str(x.uses), str(x.trials), visible(x.source))
            for x in sorted(self.kernels, key=lambda x: x.relative_cost)
        ]
        return [
            *table([("relative cost", "uses", "trials", "kernel"), *rows], right=range(3)),
            "",
            "Nothing ran: costs are estimated from the compiled code. The default's is 1.",
        ]


def _times(before: float, after: float) -> tuple[str, str, str]:
    return f"{before:.3f}", f"{after:.3f}", f"{before / after:.2f}x"
