"""What the matcher decides about a contraction."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from tensorize.intrin.instruction import Form, Instruction, Shape
from tensorize.intrin.lanes import InWarp, operand_of
from tensorize.tir.expressions import Axis, Var, extent_of


@dataclass(frozen=True, eq=False)
class Roles:
    """A contraction's axes by the operands that they index. Any class may be empty."""

    batch: tuple[Axis, ...]
    m: tuple[Axis, ...]
    n: tuple[Axis, ...]
    k: tuple[Axis, ...]

    @staticmethod
    def of(
        free: Sequence[Axis], reduced: Sequence[Axis], in_a: Container[Var], in_b: Container[Var]
    ) -> Roles:
        """An axis of the result that neither operand has counts as m: each row is then the same."""
        return Roles(
            batch=tuple(axis for axis in free if axis.var in in_a and axis.var in in_b),
            m=tuple(axis for axis in free if axis.var not in in_b),
            n=tuple(axis for axis in free if axis.var in in_b and axis.var not in in_a),
            k=tuple(reduced),
        )

    @property
    def classes(self) -> dict[str, tuple[Axis, ...]]:
        return {"batch": self.batch, "m": self.m, "n": self.n, "k": self.k}

    @cached_property
    def shape(self) -> Shape:
        return Shape(extent_of(self.m), extent_of(self.n), extent_of(self.k))

    @property
    def batches(self) -> int:
        return extent_of(self.batch)

    @property
    def macs(self) -> int:
        return extent_of(self.batch + self.m + self.n + self.k)

    def swapped(self) -> Roles:
        return Roles(self.batch, self.n, self.m, self.k)


@dataclass(frozen=True, eq=False)
class Mapping:
    """How a stage whose term is `Mul(a, b)` is tiled: each class is fused to one axis.

    Without an instruction the tile is plain code. A kernel converts each operand to the
    instruction's type as it stages it, and pads with zeros after that.
    """

    roles: Roles
    instruction: Instruction | None
    # Instructions that are only used on request, and that the user named. Once the layouts are
    # known, the target makes one of them the instruction, or drops them all and says why.
    requested: tuple[Instruction, ...] = ()
    # Whether the user named the instruction, so that no tuning record may choose another.
    is_forced: bool = False
    # Whether A is padded and B is known to be finite, so that the padding's terms are all 0.
    may_skip_padding: bool = False
    # The operands, "a" and "b", whose lines are known to go on in zeros to a multiple of 16 bytes.
    padded: str = ""
    # Whether a GPU must add up its instructions' sums itself, to have them rounded to nearest.
    promotes: bool = False
    # Whether B is A with its n in the place of m, as in a covariance.
    is_symmetric: bool = False

    @property
    def form(self) -> Form | None:
        """If it is sparse, the weights are B here and the instruction's A, and the last axis of k
        is the one along which they come in fours.
        """
        return self.instruction.form if self.instruction else Form.PLAIN

    @property
    def has_free_k(self) -> bool:
        """Whether a kernel may take the axes of k in any order."""
        return self.form is not Form.SPARSE

    def operand(self, name: str) -> InWarp:
        """What takes the term's "a" or "b", on a GPU."""
        assert self.instruction
        return operand_of(self.instruction, self.side(name))

    def side(self, name: str) -> str:
        return {"a": "b", "b": "a"}[name] if self.form is Form.SPARSE else name

    @property
    def steps(self) -> Shape:
        m, n, k = self.instruction.shape if self.instruction else (1, 1, 1)
        return Shape(n, m, k) if self.form is Form.SPARSE else Shape(m, n, k)

    @property
    def issued_macs(self) -> int:
        sides = zip(self.roles.shape, self.steps, strict=True)
        m, n, k = (-(-n // step) * step for n, step in sides)
        return self.roles.batches * m * n * k


class Status(StrEnum):
    MATCHED = "matched"
    UNMATCHED = "unmatched"
    UNPROFITABLE = "unprofitable"


@dataclass(frozen=True)
class Refusal:
    """Why a contraction is not on the chip's strongest unit, and the flags that put it there.

    With the code `fallback` it is on that unit, but not on the instruction that was requested.
    """

    code: str
    message: str
    fix: str | None = None


@dataclass(frozen=True, eq=False)
class Decision:
    # Of the product as the matcher found it. Later passes may change the mapping's.
    roles: Roles
    # None where plain loops serve better than any tile.
    mapping: Mapping | None
    status: Status
    refusal: Refusal | None = None
