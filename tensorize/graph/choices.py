"""The decisions that a pass makes by an estimate, and that a measurement may overrule."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorize.sizes import is_fixed
from tensorize.tir.expressions import Axis

# Databases store the keys, and under this name the option, so neither spelling may change.
PREFIX, OPTION = "choice.", "option"


@dataclass(frozen=True, eq=False)
class Choice:
    key: str
    kind: str
    # The estimate's comes first.
    options: tuple[str, ...]
    taken: str
    # The nodes whose time depends on it, and how often the model makes it.
    sources: tuple[str, ...]
    uses: int = 1


@dataclass(frozen=True, eq=False)
class Choices:
    # By key, what won in the tuning database, best first.
    records: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)
    offered: dict[str, Choice] = field(default_factory=dict)

    def pick(
        self,
        kind: str,
        about: str,
        axes: Iterable[Axis],
        options: Sequence[str],
        sources: Iterable[str],
    ) -> str:
        """Every option must give a right result. Where a size varies, the first stands."""
        extents, options = [x.extent for x in axes], tuple(dict.fromkeys(options))
        if len(options) == 1 or not is_fixed(*extents):
            return options[0]
        key = f"{PREFIX}{kind} {about} {'x'.join(map(str, extents))} default={options[0]}"
        won = (x.get(OPTION) for x in self.records.get(key, ()))
        taken = next((x for x in won if x in options), options[0])
        earlier = self.offered.get(key) or Choice(key, kind, options, taken, (), uses=0)
        every = (*earlier.sources, *sources)
        self.offered[key] = Choice(key, kind, options, taken, every, earlier.uses + 1)
        return taken
