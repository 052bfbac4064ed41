"""What a finished artifact needs of its family: what runs it, and which tools made it.

Loading an artifact must be quick, and need only NumPy, so all else is imported on use.
"""

from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from tensorize.runtime import cpu
from tensorize.runtime.artifact import Artifact, Plan
from tensorize.runtime.executor import Executor
from tensorize.support import host
from tensorize.support.errors import MissingToolError, TensorizeError

VECTOR_BITS = (128, 256, 512, 1024, 2048)


class Platform(NamedTuple):
    # Each takes an artifact and its threads. The first gives None where the chip is absent, and
    # the second also takes a vector length.
    on_hardware: Callable[[Artifact, int | None], Executor | None]
    emulated: Callable[[Artifact, int | None, int | None], Executor]
    # Those that a build would find now.
    tools: Callable[[], Iterable[Path | str]]
    # The lengths that can be emulated, where the chips' vectors differ.
    vector_bits: tuple[int, ...] = ()


def _module(name: str) -> Any:
    try:
        return import_module(f"tensorize.{name}")
    except ModuleNotFoundError as error:
        raise MissingToolError(
            f"This machine lacks the artifact's chip, and its emulator needs {error.name}. Compile "
            "for this machine's chip, or install tensorize with its dependencies."
        ) from None


def _emulated_x86(artifact: Artifact, threads: int | None, _: int | None) -> Executor:
    return _module("emulate.x86").EmulatedX86(artifact, threads)


def _emulated_arm(artifact: Artifact, threads: int | None, bits: int | None) -> Executor:
    return _module("emulate.qemu").QemuExecutor(artifact, threads, bits)


def _gpu(front_end: str, tools: Callable[[], Iterable[Path | str]]) -> Platform:
    def on_hardware(artifact: Artifact, _: int | None) -> Executor | None:
        return _module("runtime.on_gpu").on_hardware(artifact)

    def emulated(artifact: Artifact, threads: int | None, _: int | None) -> Executor:
        load = _module(f"emulate.simt.{front_end}").load
        return _module("emulate.simt.executor").EmulatedGpu(artifact, threads, load)

    return Platform(on_hardware, emulated, tools)


PLATFORMS = {
    "x86_64": Platform(cpu.on_hardware, _emulated_x86, lambda: [host.c_compiler()]),
    "aarch64": Platform(
        cpu.on_hardware,
        _emulated_arm,
        lambda: [_module("emulate.qemu_tools").compiler().path],
        VECTOR_BITS,
    ),
    "cuda": _gpu("cuda", lambda: _module("targets.cuda.tools").in_use()),
    "rocm": _gpu("rocm", lambda: [_module("targets.rocm.tools").find("ld.lld").path]),
    "intel": _gpu("opencl", lambda: _module("targets.intel.tools").in_use()),
}


def platform_of(plan: Plan) -> Platform:
    if plan.platform not in PLATFORMS:
        raise TensorizeError(
            f"This artifact is for {plan.target}, which this tensorize cannot run. "
            "Upgrade tensorize."
        )
    return PLATFORMS[plan.platform]
