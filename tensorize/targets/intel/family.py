"""The `intel` family."""

from tensorize.targets.family import Diagnosis, Family

FAMILY = Family(
    [], lambda _: None, "opencl", lambda _: None, lambda: Diagnosis("intel", "none", ()), list
)
