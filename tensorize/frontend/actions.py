"""The steps of a model that Relax's operators cannot say.

In `main` each is a call of `MARKER` on its tensors, and the workload lists it by the name of the
variable that is bound. A body is a workload of its own. Its inputs and outputs are tensors of
that call, which it names by `argument` and `result`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

from tensorize.sizes import Extent, Symbol
from tensorize.sizes.requirement import Requirement

MARKER = "tensorize.action"


def argument(number: int) -> str:
    return f"argument {number}"


def result(number: int) -> str:
    return f"result {number}"


@dataclass(frozen=True)
class Assign:
    symbol: Symbol
    # With None, it is the call's one int64.
    value: Extent | None = None


@dataclass(frozen=True)
class Branch:
    """Runs the first of two bodies if the condition is above 0, and else the second."""

    condition: Extent


@dataclass(frozen=True)
class Repeat:
    """Runs its body while the condition is above 0.

    The first `carried` results start as the first arguments, and the body reads them. Each of its
    outputs then replaces a carried result, or is row number `iteration` of a later one.
    """

    condition: Extent
    carried: int
    iteration: Symbol
    # What happens after that, in order.
    updates: tuple[Assign, ...]
    # Whether only the data says how long it goes on.
    is_open_ended: bool


@dataclass(frozen=True)
class Scan:
    """Along the middle axis, in pieces of `length`.

    If there may be several, a tensor of what comes before each follows the values.
    """

    outer: Extent
    extent: Extent
    inner: Extent
    length: Extent
    is_exclusive: bool

    @property
    def is_cut(self) -> bool:
        return self.length != self.extent

    @property
    def pieces(self) -> Extent:
        return -(-self.extent // self.length) if self.is_cut else 1


@dataclass(frozen=True)
class Routine:
    """A function of flat buffers, the results last, whose body is one loop over independent rows.

    Its first `updated` results start as copies of its first arguments, which it does not take.
    """

    function: Any
    updated: int = 0
    # What it computes, if that is running sums, which a GPU's warps can share.
    scan: Scan | None = None


@dataclass(frozen=True)
class Recall:
    """Gives the tensor that the last run kept under that name, or zeros."""

    name: str


@dataclass(frozen=True)
class Keep:
    """Keeps its argument for the next run, once this one has ended."""

    name: str


@dataclass(frozen=True)
class Extend:
    """Writes its argument's rows last in its result, whose other rows are those that earlier runs
    left under that name. They are not touched, so a run that fails can be made again.
    """

    name: str


Action: TypeAlias = Assign | Requirement | Branch | Repeat | Routine | Recall | Keep | Extend
