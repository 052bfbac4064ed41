"""The `aarch64` family."""

from tensorize.targets.family import Diagnosis, Family

FAMILY = Family(
    [], lambda _: None, "llvm", lambda _: None, lambda: Diagnosis("aarch64", "none", ()), list
)
