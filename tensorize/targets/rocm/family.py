"""The `rocm` family."""

from tensorize.targets.family import Diagnosis, Family

FAMILY = Family(
    [], lambda _: None, "rocm", lambda _: None, lambda: Diagnosis("rocm", "none", ()), list
)
