"""What a finished artifact needs of its family: what runs it, and which tools made it.

Loading or reusing an artifact must not wait for a compiler, so emulators are imported on use.
"""

from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from tensorize.emulate import qemu, qemu_tools
from tensorize.runtime import cpu, on_gpu
from tensorize.runtime.artifact import Artifact, Plan
from tensorize.runtime.executor import Executor
from tensorize.support import host
from tensorize.support.errors import TensorizeError
from tensorize.targets.cuda import tools as cuda_tools
from tensorize.targets.intel import tools as intel_tools
from tensorize.targets.rocm import tools as rocm_tools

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


def _emulated_x86(artifact: Artifact, threads: int | None, _: int | None) -> Executor:
    from tensorize.emulate.x86 import EmulatedX86

    return EmulatedX86(artifact, threads)


def _emulated_gpu(front_end: str) -> Callable[[Artifact, int | None, int | None], Executor]:
    def start(artifact: Artifact, threads: int | None, _: int | None) -> Executor:
        from tensorize.emulate.simt.executor import EmulatedGpu

        load = import_module(f"tensorize.emulate.simt.{front_end}").load
        return EmulatedGpu(artifact, threads, load)

    return start


PLATFORMS = {
    "x86_64": Platform(cpu.on_hardware, _emulated_x86, lambda: [host.c_compiler()]),
    "aarch64": Platform(
        cpu.on_hardware, qemu.QemuExecutor, lambda: [qemu_tools.compiler().path], VECTOR_BITS
    ),
    "cuda": Platform(on_gpu.on_hardware, _emulated_gpu("cuda"), cuda_tools.in_use),
    "rocm": Platform(
        on_gpu.on_hardware, _emulated_gpu("rocm"), lambda: [rocm_tools.find("ld.lld").path]
    ),
    "intel": Platform(on_gpu.on_hardware, _emulated_gpu("opencl"), intel_tools.in_use),
}


def platform_of(plan: Plan) -> Platform:
    if plan.platform not in PLATFORMS:
        raise TensorizeError(
            f"This artifact is for {plan.target}, which this tensorize cannot run. "
            "Upgrade tensorize."
        )
    return PLATFORMS[plan.platform]
