"""An Arm processor as a target: a CPU with SME kernels too, linked wherever it is compiled."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tensorize.emulate import qemu_tools
from tensorize.intrin.arm.emitters import OuterProduct, Scalable
from tensorize.intrin.arm.routine import SHORTEST_VECTOR_BYTES
from tensorize.intrin.instruction import Instruction, Shape
from tensorize.kernels.kernel import Code, Config, Kernel, Space
from tensorize.kernels.sized import at_typical_sizes
from tensorize.kernels.sme.kernel import SmeKernel
from tensorize.kernels.sme.plan import stretched
from tensorize.kernels.sme.problem import SmeProblem
from tensorize.kernels.sme.space import SmeSpace
from tensorize.rules.blocks import InBlocks
from tensorize.runtime.cpu import LIBRARY
from tensorize.runtime.steps import Step
from tensorize.targets.aarch64 import micro_kernel
from tensorize.targets.cpu.target import LINK, SOURCE, CpuTarget
from tensorize.targets.target import Built

# LLVM is not told of these. Only a streaming routine's own text uses them, and names those it does.
STREAMING_FEATURES = {"sme", "sme2", "sme-f64f64"}
TYPICAL_STREAMING_BYTES = 64
EXTENSION = re.compile(rb"\.arch_extension (sme[\w-]*)")


@dataclass(frozen=True)
class ArmTarget(CpuTarget):
    # The length of a streaming vector, where the chip fixes it.
    streaming_bytes: int | None = None

    def as_issued(self, record: Instruction) -> Instruction:
        if not isinstance(record.c, Scalable):
            return record
        m, n, k = record.shape
        scale = (self.streaming_bytes or TYPICAL_STREAMING_BYTES) // SHORTEST_VECTOR_BYTES
        return replace(record, shape=Shape(m * scale, n * scale, k))

    def space(self, kernel: Kernel) -> Space:
        record = kernel.mapping and kernel.mapping.instruction
        if not (record and isinstance(record.emit, OuterProduct)) or isinstance(
            kernel.mapping, InBlocks
        ):
            return super().space(kernel)
        return SmeSpace(self._sme_problem(kernel))

    def _sme_problem(self, kernel: Kernel) -> SmeProblem:
        return SmeProblem(kernel, self.machine, self.chip.features, self.streaming_bytes)

    def _contraction(self, kernel: Kernel, config: Config) -> Code:
        likeness = at_typical_sizes(kernel)
        if isinstance(space := self.space(likeness), SmeSpace):
            plan = space.plan(config)
            if likeness is not kernel:
                plan = stretched(plan, self._sme_problem(kernel))
            return SmeKernel(plan).generate()
        return super()._contraction(kernel, config)

    def build(self, functions: Mapping[str, Any], steps: Sequence[Step], emit: bool) -> Built:
        qemu_tools.compiler()  # a missing one should be told of before the work, not after
        built = super().build(functions, steps, emit)
        named = {x.decode() for text in built.files.values() for x in EXTENSION.findall(text)}
        features = sorted({*built.facts["features"]} - STREAMING_FEATURES | named)
        built = replace(built, facts={**built.facts, "features": features})
        is_opaque = any(SOURCE in function.attrs for function in functions.values())
        if not emit or is_opaque or not micro_kernel.is_single(steps):
            return built
        objects = {name: x for name, x in built.listings.items() if name.endswith(".o")}
        texts = {name: x for name, x in built.listings.items() if name not in objects}
        return replace(
            built, listings=texts, exports=functools.partial(micro_kernel.files, objects)
        )

    def tvm_target(self, features: frozenset[str]) -> Any:
        return super().tvm_target(features - STREAMING_FEATURES)

    def _link(self, folder: Path, inputs: Sequence[str]) -> bytes:
        qemu_tools.compiler().run(*inputs, *LINK, cwd=folder)
        return (folder / LIBRARY).read_bytes()
