"""The processor time that Linux's control groups allow this process."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PROCESS = Path("/proc/self")
# By the type of the file system: version 1, and 2. Together they hold a quota and its period.
_FILES = {"cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cgroup2": ("cpu.max",)}


def quotas() -> Iterator[int]:
    """In cores, rounded up: those of its own group, and of each group above it."""
    for kind, folder in _groups():
        with suppress(OSError, ValueError):
            words = " ".join((folder / name).read_text() for name in _FILES[kind]).split()
            quota, period = map(int, words)
            if quota > 0:
                yield -(-quota // period)


def _groups() -> Iterator[tuple[str, Path]]:
    own = {}
    for line in _lines("cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(group)
    for line in _lines("mountinfo"):
        mount, _, system = (part.split(" ") for part in line.partition(" - "))
        kind = system[0]
        if kind in own and (kind == "cgroup2" or "cpu" in system[-1].split(",")):
            # A container sees its own group as the root of the mount.
            root, point = map(_unescaped, mount[3:5])
            below = own[kind].relative_to(root) if own[kind].is_relative_to(root) else Path()
            yield from ((kind, point / group) for group in (below, *below.parents))


def _lines(name: str) -> list[str]:
    with suppress(OSError):
        return (PROCESS / name).read_text(errors="surrogateescape").split("\n")[:-1]
    return []


def _unescaped(path: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), path))
