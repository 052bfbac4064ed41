"""The host's C++ compiler, which builds emulated kernels."""

from __future__ import annotations

import functools
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass

from tensorize.support.errors import MissingToolError

# The first release with _Float16 in C++ on x86-64.
OLDEST_GCC = 12
MACHINES = ("x86_64", "aarch64")


@dataclass(frozen=True)
class Compiler:
    path: str
    version: str


def find_compiler() -> Compiler:
    if sys.platform != "linux" or platform.machine() not in MACHINES:
        raise MissingToolError(
            "The GPU emulator runs on Linux, on x86-64 and AArch64. Use such a machine, or a GPU."
        )
    versioned = [f"g++-{release}" for release in range(OLDEST_GCC + 6, OLDEST_GCC - 1, -1)]
    for name in (os.environ.get("CXX"), "g++", *versioned):
        path = name and shutil.which(name)
        if path and (compiler := _probe(path)):
            return compiler
    raise MissingToolError(
        f"The GPU emulator needs g++ {OLDEST_GCC} or newer, and none was found. "
        "Install it (`apt install g++`, `dnf install gcc-c++`), or set CXX to it."
    )


@functools.cache
def _probe(path: str) -> Compiler | None:
    try:
        done = subprocess.run([path, "-dumpfullversion"], capture_output=True, text=True)
    except OSError:
        return None
    major = done.stdout.partition(".")[0]
    if done.returncode or not major.isdigit() or int(major) < OLDEST_GCC:
        return None
    return Compiler(path, done.stdout.strip())
