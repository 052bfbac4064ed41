"""Find what builds and runs AArch64 code here: a C compiler, QEMU, and TVM's runtime."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensorize.runtime import native
from tensorize.support import host, packages
from tensorize.support.errors import MissingToolError
from tensorize.support.scratch import scratch_folder

INSTALL = "Run `tensorize doctor --install aarch64`"
CROSS_COMPILER = "aarch64-linux-gnu-gcc"
QEMU_NAMES = ("qemu-aarch64", "qemu-aarch64-static", "qemu-execve-aarch64")
OLDEST_QEMU = (10, 1)
# The folders in the user's cache.
COMPILER_FOLDER, QEMU_FOLDER = "gcc-aarch64", "qemu-aarch64"
TVM_LIBRARIES = {
    "apache-tvm-ffi": ["tvm_ffi/lib/libtvm_ffi.so"],
    "apache-tvm": ["tvm/lib/libtvm_runtime.so", "tvm/lib/libtvm_runtime_extra.so"],
}
RUNNER = Path(__file__).with_name("qemu_runner.c")
# The runner multiplies the second of these rows by each of them.
KNOWN_ROWS = np.array([[1, -2, 3, -4], [5, 6, -7, 8], [9, 10, 11, -12], [-128, 127, 1, 2]])


@dataclass(frozen=True)
class Compiler:
    path: str
    # Where Debian's packages were unpacked, if it came so.
    root: Path | None = None

    def run(self, *arguments: str | Path, cwd: Path | None = None) -> str:
        sysroot = [f"--sysroot={self.root}"] if self.root else []
        return self.run_tool(self.path, *sysroot, *arguments, cwd=cwd)

    def run_tool(self, *command: str | Path, cwd: Path | None = None) -> str:
        environment = packages.debian_environment(self.root) if self.root else None
        done = _run(command, cwd=cwd, env=environment)
        if done.returncode:
            raise MissingToolError(
                f"{command[0]} cannot build for AArch64: {done.stderr.strip()[-600:]}\n"
                f"{INSTALL}, or install gcc and the C library's headers for AArch64."
            )
        return done.stdout.strip()

    @functools.cached_property
    def libraries(self) -> Path:
        """The folder of the C library that it links with."""
        found = [Path(self.run(f"-print-file-name={name}")) for name in ("libc.so.6", "crti.o")]
        if not all(path.is_absolute() for path in found):
            raise MissingToolError(
                f"{self.path} has no C library for AArch64. {INSTALL}, or install one "
                "(`apt install libc6-dev-arm64-cross`)."
            )
        return found[0].resolve().parent

    def runner_in(self, folder: Path) -> Path:
        path = folder / "runner"
        path.write_bytes(self._runner)
        path.chmod(0o700)
        return path

    @functools.cached_property
    def _runner(self) -> bytes:
        with scratch_folder() as folder:
            sources = RUNNER, *native.CORE, *native.CPU
            self.run(*sources, *native.FLAGS, "-O0", "-ldl", "-o", "runner", cwd=folder)
            return Path(folder, "runner").read_bytes()


@dataclass(frozen=True)
class Qemu:
    path: Path
    version: str
    compiler: Compiler
    # The options of a processor with SME, and with as little else as this QEMU allows.
    sme_options: str = ""

    def run(
        self, cpu: str, program: Path, arguments: Sequence[str] = (), timeout: int | None = None
    ) -> subprocess.CompletedProcess[str]:
        """In the program's own folder."""
        command: list[str | Path] = [self.path, "-cpu", cpu]
        if host.architecture() != "aarch64":
            libraries = self.compiler.libraries
            command += ["-L", libraries.parent, "-E", f"LD_LIBRARY_PATH={libraries}"]
            command += ["-U", "LD_PRELOAD"]
        settings = {key: x for key, x in os.environ.items() if not key.startswith("QEMU_")}
        return _run(
            [*command, program, *arguments], cwd=program.parent, env=settings, timeout=timeout
        )

    def sme_cpu(self, vector_bits: int) -> str:
        return f"max,{self.sme_options},sme-default-vector-length={vector_bits // 8}"


def compiler() -> Compiler:
    if host.architecture() == "aarch64":
        return _compiler_at(host.c_compiler(), None)
    candidates: list[tuple[str, Path | None]] = []
    if root := packages.installed(COMPILER_FOLDER):
        candidates.append((str(root / "usr/bin" / CROSS_COMPILER), root))
    if on_path := shutil.which(CROSS_COMPILER):
        candidates.append((on_path, None))
    fault = MissingToolError(f"The linker for AArch64, {CROSS_COMPILER}, was not found. {INSTALL}.")
    for path, root in candidates:
        try:
            return _compiler_at(path, root)
        except MissingToolError as error:
            fault = error
    raise fault


@functools.cache
def _compiler_at(path: str, root: Path | None) -> Compiler:
    found = Compiler(path, root)
    found.libraries  # noqa: B018  (raises if there are none)
    return found


def qemu() -> Qemu:
    """The first one that gives the known answers."""
    faults = []
    for path in dict.fromkeys(_qemu_candidates()):
        found = _tested(path, path.stat().st_mtime_ns, compiler())
        if isinstance(found, Qemu):
            return found
        faults.append(f"{path} {found}.")
    cause = " ".join(faults) or "QEMU for AArch64 was not found."
    oldest = ".".join(map(str, OLDEST_QEMU))
    raise MissingToolError(
        f"{cause} {INSTALL}, or put {QEMU_NAMES[0]} of QEMU {oldest} or later on PATH."
    )


def _qemu_candidates() -> Iterator[Path]:
    root = packages.installed(QEMU_FOLDER)
    for path in [*([str(root / "bin")] if root else []), *os.get_exec_path()]:
        yield from (
            Path(x).resolve() for name in QEMU_NAMES if (x := shutil.which(name, path=path))
        )


@functools.cache
def _tested(path: Path, modified: int, compiler: Compiler) -> Qemu | str:
    """Otherwise, what is wrong with it."""
    found = re.search(r"version (\d+)\.(\d+)\S*", _run([path, "--version"], timeout=60).stdout)
    if found is None:
        return "does not start"
    version = found[0].removeprefix("version ")
    if (int(found[1]), int(found[2])) < OLDEST_QEMU:
        return f"is QEMU {version}, which lacks SME2 and may compute the int8 outer product wrongly"
    wanted = [str(x) for x in [256, *KNOWN_ROWS @ KNOWN_ROWS[1]]]
    # Before QEMU 11, turning SVE off turns SME off too.
    for options in ("sme_fa64=off,sve=off,sme=on", "sme_fa64=off"):
        candidate = Qemu(path, version, compiler, options)
        with scratch_folder() as folder:
            done = candidate.run(
                candidate.sme_cpu(256), compiler.runner_in(Path(folder)), timeout=120
            )
        if done.returncode == 0 and done.stdout.split() == wanted:
            return candidate
    if done.returncode:
        return f"cannot run SME code ({last_line(done)})"
    return "gives a wrong answer for a known outer product"


def tvm_wheels() -> list[str]:
    return [f"{name}=={importlib.metadata.version(name)}" for name in TVM_LIBRARIES]


def tvm_folder() -> str:
    return f"tvm-aarch64-{importlib.metadata.version('apache-tvm')}"


def tvm_runtime() -> list[Path]:
    """Its libraries, in the order in which they load."""
    names = [name for wheel in TVM_LIBRARIES.values() for name in wheel]
    if host.architecture() == "aarch64":
        specs = (importlib.util.find_spec(name.partition("/")[0]) for name in names)
        paths = [
            Path(str(x and x.origin)).parents[1] / y for x, y in zip(specs, names, strict=True)
        ]
    else:
        paths = [packages.folder(tvm_folder()) / name for name in names]
    if not all(path.is_file() for path in paths):
        raise MissingToolError(f"TVM's runtime for AArch64 was not found. {INSTALL}.")
    return paths


def last_line(done: subprocess.CompletedProcess[str]) -> str:
    return (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]


def _run(command: Sequence[str | Path], **options: object) -> subprocess.CompletedProcess[str]:
    """A program that cannot start, or does not end in time, counts as one that failed."""
    try:
        return subprocess.run(  # type: ignore[call-overload]
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", **options
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))
