"""One measurement of one configuration, and which measurements `compile` believes."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from typing import TYPE_CHECKING

from tensorize.support.errors import TensorizeError

if TYPE_CHECKING:
    from tensorize.kernels.kernel import Config

HARDWARE, ESTIMATED = "hardware", "estimated"
# A difference from the default's time that is smaller than this share is taken for noise.
MARGIN = 0.02


def spell(config: Config) -> str:
    """The one JSON text of a configuration."""
    return json.dumps(dict(config), sort_keys=True, separators=(",", ":"))


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


_release = functools.cache(lambda: metadata.version("tensorize"))


@dataclass(frozen=True, kw_only=True)
class Record:
    """Records are only ever added: a later one for the same configuration supersedes this one."""

    # `kernels.key.contraction_key`, which includes the instruction.
    key: str
    # `Chip.identity` of the target.
    chip: str
    # The processor or device that ran it.
    device: str
    config: Config
    # Both are None for a failure. The default's time was taken interleaved with this one.
    seconds: float | None = None
    default_seconds: float | None = None
    # What the default was, since another release may choose another.
    default_config: Config | None = None
    # 0 where the host's threads do not matter, as on a GPU.
    threads: int = 0
    evidence: str = HARDWARE
    # Whether it was timed inside a whole model, and not on its own.
    in_model: bool = False
    # `Space.features`, as `release` defined them.
    features: tuple[float, ...] = ()
    failure: str | None = None
    release: str = field(default_factory=_release)
    # ISO 8601 in UTC, so that later dates sort later.
    date: str = field(default_factory=_now)

    def __post_init__(self) -> None:
        if fault := self._fault():
            raise TensorizeError(f"The tuning record for {self.key} is not valid: {fault}.")

    def _fault(self) -> str | None:
        times = (self.seconds, self.default_seconds)
        texts = (self.key, self.chip, self.device, self.release, self.date, self.failure or "")
        if not all(isinstance(x, str) and _is_unicode(x) for x in texts):
            return "a name or a date in it is no text"
        if not (isinstance(self.threads, int) and 0 <= self.threads < 1 << 31):
            return "its threads are no count"
        if self.in_model not in (False, True):
            return "its in_model is neither true nor false"
        if self.evidence not in (HARDWARE, ESTIMATED):
            return f"its evidence is neither '{HARDWARE}' nor '{ESTIMATED}'"
        if self.failure is not None and times != (None, None):
            return "it has both a failure and a time"
        if self.failure is None and not all(_is_finite(t) and t > 0 for t in times):  # type: ignore[operator]
            return "it needs a positive time for itself and for the default, or a failure"
        if not _is_config(self.config) or not _is_config(self.default_config or {}):
            return "a configuration maps names to integers or strings"
        if not all(map(_is_finite, self.features)):
            return "its features are not all finite numbers"
        return None

    @property
    def ratio(self) -> float:
        """Its time over the default's; infinite for a failure."""
        if self.seconds is None or self.default_seconds is None:
            return math.inf
        return self.seconds / self.default_seconds

    @property
    def conditions(self) -> tuple[str, str, int]:
        """Times compare only where these are equal."""
        return self.evidence, self.device, self.threads


def _is_unicode(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= x <= "\udfff" for x in text)


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _is_config(value: object) -> bool:
    return hasattr(value, "values") and all(isinstance(x, int | str) for x in value.values())


def standing(records: Iterable[Record]) -> list[Record]:
    """The records of one key and chip that no later one supersedes, oldest first."""
    by_date = sorted(records, key=lambda record: record.date)
    latest = {(record.conditions, spell(record.config)): record for record in by_date}
    return sorted(latest.values(), key=lambda record: record.date)


def winners(records: Iterable[Record]) -> list[Record]:
    """Of the records of one key and chip, those that beat the default, best first.

    Any measurement silences all estimates. The device and thread count that were tuned last
    decide the order, but a configuration that lost or failed under any others is left out.
    A check inside a model closes a search: what was only timed alone before it is left out too.
    """
    current = standing(records)
    measured = [record for record in current if record.evidence == HARDWARE]
    believed = measured if any(record.failure is None for record in measured) else current
    timed = [record for record in believed if record.failure is None]
    losers = {spell(record.config) for record in believed if record.ratio > 1 + MARGIN}
    comparable = [record for record in timed if record.conditions == timed[-1].conditions]
    closed = max((record.date for record in comparable if record.in_model), default="")
    return sorted(
        (
            record
            for record in comparable
            if record.ratio < 1 - MARGIN
            and spell(record.config) not in losers
            and (record.in_model or record.date > closed)
        ),
        key=lambda record: record.ratio,
    )
