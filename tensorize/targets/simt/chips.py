"""A vendor's GPUs, by the names that users give them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, Protocol, TypeVar

from tensorize.support.errors import TensorizeError, did_you_mean
from tensorize.targets.roofline import Peaks


class Architecture(Protocol):
    """What every vendor's record of a chip has."""

    @property
    def name(self) -> str: ...

    @property
    def products(self) -> str: ...

    @property
    def peaks(self) -> Peaks: ...


Record = TypeVar("Record", bound=Architecture)


@dataclass(frozen=True)
class Catalog(Generic[Record]):
    family: str
    vendor: str
    architectures: Sequence[Record]
    # A product, for the advice in a message.
    example: str
    # From a name as it is sold or printed to the name in the table.
    spelling: Callable[[str], str]
    # Patterns of such names: the chips that cannot be targets, with why, and the vendor's others.
    retired: str
    why_retired: str
    unlisted: str | None = None

    @cached_property
    def by_name(self) -> dict[str, Record]:
        return {name: x for x in self.architectures for name in (x.name, *x.products.split())}

    def __contains__(self, chip: str) -> bool:
        """Whether the name is this vendor's, so that `find` has the best answer to it."""
        name, patterns = self.spelling(chip), filter(None, (self.retired, self.unlisted))
        return name in self.by_name or any(re.fullmatch(pattern, name) for pattern in patterns)

    def find(self, chip: str) -> Record:
        name = self.spelling(chip)
        if name in self.by_name:
            return self.by_name[name]
        known = ", ".join(x.name for x in self.architectures)
        advice = f"Use {self.family}:CHIP with one of {known}, or a product such as {self.example}."
        if re.fullmatch(self.retired, name):
            raise TensorizeError(f"The {self.vendor} chip '{chip}' {self.why_retired}. {advice}")
        if not name:
            raise TensorizeError(f"The {self.family} target names no chip. {advice}")
        hint = did_you_mean(name, self.by_name)
        raise TensorizeError(f"Unknown {self.vendor} chip '{chip}'.{hint} {advice}")
