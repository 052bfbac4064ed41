"""Per target family: the tools found, the evidence they allow, and installing what is missing."""

from tensorize.support.errors import TensorizeError
from tensorize.targets.family import Diagnosis
from tensorize.targets.parse import FAMILIES


def diagnose() -> list[Diagnosis]:
    return [family.examine() for family in FAMILIES.values()]


def install(family: str) -> list[str]:
    """Install what the family lacks, and return the names of those tools."""
    if family.lower() not in FAMILIES:
        raise TensorizeError(
            f"There is no target family {family!r}. Choose from: {', '.join(FAMILIES)}."
        )
    return FAMILIES[family.lower()].install()
