"""Thirty programs that were not written for matrix units, each with its form in NumPy."""

from tensorize.workloads.programs import images, science, signals, statistics
from tensorize.workloads.programs.program import Program

PROGRAMS: dict[str, Program] = {
    name: value
    for field in (images, signals, statistics, science)
    for name, value in vars(field).items()
    if isinstance(value, Program)
}
