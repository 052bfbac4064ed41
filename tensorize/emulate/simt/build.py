"""Compile the runtime and kernels for the host, and keep them in the user's cache folder."""

from __future__ import annotations

import functools
import hashlib
import os
import platform
import re
import shutil
import subprocess
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorize.emulate.simt.compiler import find_compiler
from tensorize.support.cache import cached
from tensorize.support.errors import MissingToolError, TensorizeError
from tensorize.support.scratch import scratch_folder

NATIVE = Path(__file__).parent / "native"
FIBERS = Path(__file__).parent / "fibers"
SOURCE_NAME, WORKER = "kernels.cu", "worker"
COMMON = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-plt", "-fno-strict-aliasing", "-w")
# No fused multiply-add but the source's own, so that every host gives the same numbers.
NUMERICS = ("-ffp-contract=off", "-fno-math-errno", "-fwrapv", "-fsigned-char")
# Fibers return on stacks that a shadow stack or a signed return address would refuse.
MACHINE = {
    "x86_64": ("-march=native", "-mprefer-vector-width=512", "-fcf-protection=none"),
    "aarch64": ("-mbranch-protection=none",),
}
# Each access must be checked at the width that it was written with, and each barrier must stay
# in one place, so nearly nothing is optimised. The runtime implements the sanitizers' hooks.
KERNEL_FLAGS = (
    *("-Og", "-fno-tree-fre", "-fno-inline", "-fno-exceptions", "-fno-stack-protector", "-g1"),
    *("-fsanitize=thread,bounds,integer-divide-by-zero", "-ftrivial-auto-var-init=pattern"),
    *("--param=tsan-instrument-func-entry-exit=0", "-fno-builtin", "-fno-thread-jumps", "-pipe"),
)
RUNTIME_FLAGS = ("-O3", "-fno-trapping-math", "-pthread")
_building_runtime = threading.Lock()


@dataclass(frozen=True)
class FrontEnd:
    """A folder whose `*.cc` join the runtime, and whose `prelude.h` precedes each C++ kernel.

    Front ends that differ only in `warp_size`, which is 8, 16, 32 or 64, share one runtime.
    """

    name: str
    folder: Path
    warp_size: int
    # Without them, it brings a scheduler of its own.
    has_fibers: bool = True

    @property
    def runtime(self) -> str:
        return f"libsimt-{self.name}.so"

    def sources(self, pattern: str) -> list[Path]:
        folders = NATIVE, *[FIBERS] * self.has_fibers, self.folder
        return [x for folder in folders for x in sorted(folder.glob(pattern))]


def preprocess(source: str, macros: Sequence[str]) -> str:
    options = ["-E", "-w", "-nostdinc", "-std=c++17", *(f"-D{macro}" for macro in macros)]
    return _compile(f'#line 1 "{SOURCE_NAME}"\n{source}', options, _refused)


def build_runtime(front_end: FrontEnd) -> Path:
    """The folder that holds the runtime's library and the worker program."""

    def build(folder: Path) -> None:
        made = folder / front_end.runtime
        library = [*RUNTIME_FLAGS, "-shared", f"-Wl,-soname,{made.name},-Bsymbolic-functions"]
        text = "".join(f'#include "{source}"\n' for source in front_end.sources("*.cc"))
        _compile(text, [*_flags(), *library, "-o", made], _broken, ["-ldl"])
        main = f'#include "{NATIVE / "simt.h"}"\n'
        main += "int main(int argc, char** argv) { return simt_serve(argc, argv); }"
        options = [*_flags(), "-Wl,-rpath,$ORIGIN", "-o", str(folder / WORKER)]
        _compile(main, options, _broken, [made])

    with _building_runtime:
        return cached(
            "emulator",
            f"{front_end.name}-{_fingerprint(front_end, (*_flags(), *RUNTIME_FLAGS))}",
            WORKER,
            build,
        )


def build_kernels(front_end: FrontEnd, text: str) -> Path:
    runtime = build_runtime(front_end)

    def build(folder: Path) -> None:
        options: list[str | Path] = [*_flags(), *KERNEL_FLAGS, "-shared", "-nostdlib"]
        options += ["-include", front_end.folder / "prelude.h", "-o", folder / "kernels.so"]
        _compile(text, options, _refused, _libraries(runtime / front_end.runtime))

    key = hashlib.sha256(f"{runtime.name}{KERNEL_FLAGS}{text}".encode()).hexdigest()[:32]
    return cached("emulator", key, "kernels.so", build) / "kernels.so"


def link_kernels(front_end: FrontEnd, identity: str, make_object: Callable[[Path], None]) -> Path:
    """As `build_kernels`, for kernels that another compiler makes a host object file of.

    `identity` is all that the object depends on. `make_object` writes it to the path it is given.
    """
    runtime = build_runtime(front_end)

    def build(folder: Path) -> None:
        made = folder / "kernels.o"
        make_object(made)
        options: list[str | Path] = ["-shared", "-nostdlib", "-o", folder / "kernels.so"]
        _compile(
            "", [*_flags(), *options], _refused, [made, *_libraries(runtime / front_end.runtime)]
        )
        made.unlink()

    key = hashlib.sha256(f"{runtime.name}{identity}".encode()).hexdigest()[:32]
    return cached("emulator", key, "kernels.so", build) / "kernels.so"


def _libraries(runtime: Path) -> list[str | Path]:
    return ["-Wl,--no-undefined", runtime, "-lm", "-lc", "-lgcc"]


def source_line(library: Path, addresses: Sequence[str]) -> int | None:
    """The line of the kernels' source for the first of these addresses that is on one."""
    for place in addresses:
        if place.startswith("line:"):
            return int(place.removeprefix("line:"))
    if not (tool := shutil.which("addr2line")):
        return None
    done = subprocess.run([tool, "-i", "-e", library, *addresses], capture_output=True, text=True)
    found = re.search(rf"{re.escape(SOURCE_NAME)}:([1-9]\d*)", done.stdout)
    return int(found[1]) if found else None


def _flags() -> tuple[str, ...]:
    find_compiler()
    return (*COMMON, *NUMERICS, *MACHINE[platform.machine()])


def _compile(
    text: str,
    options: Sequence[str | Path],
    failure: Callable[[str], TensorizeError],
    libraries: Sequence[str | Path] = (),
) -> str:
    inputs = ["-x", "c++", "-", *(["-x", "none", *libraries] if libraries else [])]
    with scratch_folder() as folder:
        done = subprocess.run(
            [find_compiler().path, *options, *inputs],
            input=text,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=os.environ | {"LC_ALL": "C", "TMPDIR": str(folder)},
        )
    if done.returncode:
        first = re.search(r"^.*(error|undefined reference|link failed).*", done.stderr, re.M)
        raise failure(first[0] if first else done.stderr.strip()[-300:])
    return done.stdout


def _refused(cause: str) -> TensorizeError:
    return TensorizeError(
        f"The emulator cannot compile this kernel ({cause}). It uses something that the emulator "
        "lacks; run it on a GPU."
    )


def _broken(cause: str) -> TensorizeError:
    return MissingToolError(
        f"{find_compiler().path} cannot build the GPU emulator ({cause}). Install g++ with its "
        "standard library (`apt install g++`), or set CXX to one that works."
    )


@functools.cache
def _fingerprint(front_end: FrontEnd, flags: tuple[str, ...]) -> str:
    """Changes with all that the binaries depend on: a cache folder may serve several machines."""
    features = re.search(r"^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.M)
    machine = (find_compiler(), flags, features and features[0], os.confstr("CS_GNU_LIBC_VERSION"))
    digest = hashlib.sha256(repr(machine).encode())
    for source in (*front_end.sources("*.cc"), *front_end.sources("*.h")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
