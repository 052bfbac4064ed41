"""The `aarch64` family."""

from __future__ import annotations

import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorize.emulate import qemu_tools
from tensorize.support import host, packages
from tensorize.targets.aarch64.chips import CHIPS, arm_target, facts_of
from tensorize.targets.cpu.description import changes_in, own_processor, triple_of
from tensorize.targets.family import Diagnosis, Evidence, Family, look
from tensorize.targets.target import Target
from tensorize.targets.tools import from_debian_or_conda, install_missing

# The libraries are named too, so that they are unpacked beside the compiler in any case.
COMPILER_PACKAGES = [
    "gcc-aarch64-linux-gnu",
    "binutils-aarch64-linux-gnu",
    *(f"{x}-arm64-cross" for x in ("libc6", "libc6-dev", "linux-libc-dev")),
    *(f"{x}-arm64-cross" for x in ("libgcc-s1", "libstdc++6")),
]
# Its QEMU is one static program, so it runs on earlier releases too.
QEMU_SUITE = "trixie-backports"
QEMU_IN_CONDA = "qemu-execve-aarch64>=10.1"
OTHER_SYSTEMS = re.compile("apple|darwin|macos|ios|windows|android")


def _by_name(chip: str) -> Target | None:
    facts = facts_of(chip)
    return facts and arm_target(f"aarch64:{chip}", facts)


def _from_tvm(description: Mapping[str, Any]) -> Target | None:
    architecture, _, system = triple_of(description, "aarch64").partition("-")
    if architecture not in ("aarch64", "arm64") or OTHER_SYSTEMS.search(system):
        return None
    cpu, changes = str(description.get("mcpu") or "generic"), changes_in(description)
    facts = facts_of(cpu, changes)
    return facts and arm_target(f"aarch64:{cpu}{''.join(changes)}", facts)


def _linker() -> str:
    compiler = qemu_tools.compiler()
    return f"gcc {compiler.run('-dumpversion')} at {compiler.path}, with {compiler.libraries}"


def _qemu() -> str:
    qemu = qemu_tools.qemu()
    return f"{qemu.version} at {qemu.path}, right on a known outer product"


def _examine() -> Diagnosis:
    linker = look("linker", "compiling", _linker)
    qemu = look("qemu", "running without the chip", _qemu)
    runtime = look(
        "tvm", "emulating sorts and scans", lambda: f"at {qemu_tools.tvm_runtime()[-1].parent}"
    )
    processor = look("processor", "running and timing", lambda: own_processor("aarch64", "Arm"))
    evidence: Evidence = "hardware" if processor.found else "emulated" if qemu.found else "compiled"
    tools = (linker, qemu, runtime, processor)
    return Diagnosis("aarch64", evidence if linker.found else "none", tools)


def _fetch_gcc(into: Path) -> None:
    if host.architecture() == "aarch64":
        qemu_tools.compiler()  # only the system can provide its own, and this says how
    packages.from_debian(COMPILER_PACKAGES, into)


def _fetch_qemu(into: Path) -> None:
    def from_debian() -> None:
        packages.from_debian(["qemu-user"], into, dependencies=False, suite=QEMU_SUITE)
        # The package holds 450 MB of other processors' emulators.
        (into / "bin").mkdir()
        (into / "usr/bin/qemu-aarch64").rename(into / "bin/qemu-aarch64")
        shutil.rmtree(into / "usr/bin")

    from_debian_or_conda(from_debian, [QEMU_IN_CONDA], into)


def _fetch_tvm(into: Path) -> None:
    wheels = into / "wheels"
    packages.from_wheels(qemu_tools.tvm_wheels(), wheels, platform="manylinux_2_28_aarch64")
    for name in (x for wheel in qemu_tools.TVM_LIBRARIES.values() for x in wheel):
        (into / name).parent.mkdir(parents=True, exist_ok=True)
        (wheels / name).rename(into / name)
    shutil.rmtree(wheels)


def _install() -> list[str]:
    return [
        *install_missing({"linker": qemu_tools.compiler}, qemu_tools.COMPILER_FOLDER, _fetch_gcc),
        *install_missing({"qemu": qemu_tools.qemu}, qemu_tools.QEMU_FOLDER, _fetch_qemu),
        *install_missing({"tvm": qemu_tools.tvm_runtime}, qemu_tools.tvm_folder(), _fetch_tvm),
    ]


FAMILY = Family(list(CHIPS), _by_name, "llvm", _from_tvm, _examine, _install)
