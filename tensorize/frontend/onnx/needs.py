"""What a node needs of its inputs' sizes, and the sizes that it makes of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorize.frontend.dimensions import Impossible
from tensorize.frontend.onnx.scope import Scope
from tensorize.sizes import Extent, NotFixedError, is_fixed, largest, proven, symbols_in
from tensorize.sizes.requirement import Requirement
from tensorize.sizes.size import Quotient

# No difference of two sizes is as large.
_BEYOND = 1 << 62


class Coinciding(NotFixedError):
    """Two formulas are equal in every valid run, as may be `2 * (height // 2)` and `height`."""

    def __init__(self, better: Extent, worse: Extent, source: str) -> None:
        self.better, self.worse = better, worse
        super().__init__(worse, source)


def reaches(value: Extent, least: Extent) -> Extent:
    """1 if `value >= least`, and else 0, as a formula."""
    if (holds := proven(value - least)) or proven(least - 1 - value):
        return int(holds)
    return 1 + (value - least) // _BEYOND


def matches(a: Extent, b: Extent) -> Extent:
    return reaches(a, b) - reaches(a, b + 1)


def _least_value(extent: Extent) -> int:
    return -largest(-extent)


def _lone_quotient(extent: Extent) -> tuple[Quotient, int] | None:
    """The parts of `x // number + offset`."""
    for atom in () if is_fixed(extent) else extent.atoms:
        if isinstance(atom, Quotient) and is_fixed(atom.divisor, extent - atom.size):
            return atom, extent - atom.size
    return None


@dataclass(frozen=True)
class Needs:
    """What the dimensions' bounds cannot settle is checked on every run. Numbers that disagree,
    and wrong ranks, are left for the node's converter to refuse.
    """

    scope: Scope
    source: str

    def at_most(self, less: Extent, more: Extent, wording: str = "") -> None:
        # As a bound on a dimension it holds in every later proof, and not only when a model runs.
        while is_fixed(less) and (parts := _lone_quotient(more)):
            quotient, offset = parts
            less, more = (less - offset) * quotient.divisor, quotient.dividend
        if is_fixed(less, more) or proven(more - less):
            return
        requirement = Requirement(less, more, self.source, wording)
        if proven(less - more - 1):
            raise Impossible(f"{requirement}, which no allowed size gives. Correct --shape.")
        self.scope.require(requirement)

    def zero(self, value: Extent, wording: str) -> None:
        self.at_most(value, 0, wording)
        self.at_most(0, value, wording)

    def equal(self, first: Extent, *others: Extent) -> None:
        for other in (x for x in others if x != first and not is_fixed(first, x)):
            self.scope.learn_from(first - other)
            if self.scope.is_checked_ahead(first, other):
                self.scope.dimensions.learn_equal(first, other)
            worse, better = sorted((first, other), key=self._plainness)
            self.zero(worse - better, f"{worse} to be {better}")
            self.scope.known["same", worse] = better
            raise Coinciding(better, worse, self.source)

    def _plainness(self, extent: Extent) -> tuple[int, int, int, str]:
        symbols, roots = symbols_in([extent]), self.scope.dimensions.roots
        return -len(symbols & roots.keys()), -len(symbols), -len(str(extent)), str(extent)

    def alike(self, first: Sequence[Extent], *others: Sequence[Extent]) -> None:
        """On the leading axes that they share."""
        for other in others:
            for pair in zip(first, other, strict=False):
                self.equal(*pair)

    def spread(self, whole: Sequence[Extent], *parts: Sequence[Extent]) -> None:
        """Each extent of a part is the whole's, or the number 1."""
        for part in parts:
            for extent, given in zip(reversed(whole), reversed(part), strict=False):
                self.equal(extent, *[given] * (given != 1))

    def single(self, *shapes: Sequence[Extent]) -> None:
        self.equal(1, *(extent for shape in shapes for extent in shape))

    def broadcast(self, a: Extent, b: Extent) -> Extent:
        """The extent where two meet. One that varies is stretched in a run that makes it 1."""
        if a == b or 1 in (a, b) or is_fixed(a, b):
            return b if a == 1 else a
        dimensions, (a, b) = self.scope.dimensions, sorted((a, b), key=self._plainness)[::-1]
        parts = [self.scope.known.get(("broadcast", x), {x}) for x in (a, b)]
        if parts[0] <= parts[1] or parts[1] <= parts[0]:
            return b if parts[0] <= parts[1] else a
        if largest(b) > 1 and not any(len(x) > 1 for x in parts):
            self.scope.learn_from(a - b)
        may_be_one = [not proven(x - 2) and not self._is_stated(b, a) for x in (a, b)]
        if not any(may_be_one) or dimensions.roots_of(a) == dimensions.roots_of(b):
            self.equal(a, b)
        name = f"broadcast({a}, {b})"
        choice = self.scope.chosen(name) if all(may_be_one) else may_be_one.index(False)
        if choice is not None:
            self.stretches((b, a)[choice], (a, b)[choice])
            return (a, b)[choice]
        self._usually_equal(b, a)
        self.zero((a - 1) * (b - 1) * (a - b), f"{a} and {b} to be equal, or one of them to be 1")
        ends = min(map(_least_value, (a, b))), max(map(largest, (a, b)))
        joined = self.scope.named(name, b + matches(b, 1) * (a - b), *ends, (a, b))
        self.scope.known["broadcast", joined] = parts[0] | parts[1]
        return joined

    def stretches(self, part: Extent, whole: Extent) -> None:
        """It must be the whole, or 1."""
        if whole in (part, 1) or proven(part - 2) or self._is_stated(part, whole):
            self.equal(whole, part)
            return
        self._usually_equal(part, whole)
        self.zero((part - 1) * (part - whole), f"{part} to be {whole} or 1")

    def _is_stated(self, follower: Extent, leader: Extent) -> bool:
        """A size that the user gave also binds the inputs' dimensions that meet it."""
        dimensions = self.scope.dimensions
        return leader in dimensions.stated_sizes and not dimensions.has_data(follower)

    def _usually_equal(self, follower: Extent, leader: Extent) -> None:
        if self.scope.is_checked_ahead(follower, leader):
            self.scope.dimensions.learn_typical(follower, leader)

    def least(self, a: Extent, b: Extent) -> Extent:
        return self._extreme("min", a, b)

    def most(self, a: Extent, b: Extent) -> Extent:
        return self._extreme("max", a, b)

    def _extreme(self, kind: str, a: Extent, b: Extent) -> Extent:
        a, b = sorted((a, b), key=self._plainness)
        sign, pick = (1, max) if kind == "max" else (-1, min)
        if (is_first := proven(sign * (a - b))) or proven(sign * (b - a)):
            return a if is_first else b
        name = f"{kind}({a}, {b})"
        if (choice := self.scope.chosen(name)) is not None:
            winner, loser = (a, b)[choice], (b, a)[choice]
            self.at_most(*(loser, winner)[::sign])
            return winner
        ends = pick(map(_least_value, (a, b))), pick(map(largest, (a, b)))
        return self.scope.named(name, b + reaches(sign * (a - b), 0) * (a - b), *ends, (a, b))

    def size(self, extent: Extent) -> Extent:
        """It must not be negative. The result is known not to be, so that it can be an extent."""
        self.at_most(0, extent)
        is_signed = any(x.low < 0 for x in symbols_in([extent]))
        return self.plainest(self.most(extent, 0) if is_signed else extent)

    def plainest(self, extent: Extent) -> Extent:
        """Of the formulas that it is known to equal."""
        return self.scope.known.get(("same", extent), extent)

    def flag(self, name: str, formula: Extent) -> Extent:
        """For a formula that gives 0 or 1."""
        return self.scope.named(name, formula, 0, 1)
