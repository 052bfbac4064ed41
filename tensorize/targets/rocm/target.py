"""The `rocm:` target."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from tensorize.kernels.attention import Attention
from tensorize.kernels.kernel import Code, Config, Kernel
from tensorize.kernels.simt.contraction import Contraction
from tensorize.kernels.simt.device import Device
from tensorize.kernels.simt.tiled import Pipeline
from tensorize.kernels.simt.untiled import untiled_kernel
from tensorize.rules.chip import Chip
from tensorize.runtime.artifact import Artifact
from tensorize.runtime.steps import Step
from tensorize.support.errors import TensorizeError
from tensorize.targets.rocm import tools
from tensorize.targets.rocm.assemble import assemble
from tensorize.targets.rocm.chips import SIMDS, Architecture
from tensorize.targets.rocm.dialect import RocmDialect, order_fence
from tensorize.targets.rocm.source import llvm_source, lower, tvm_target
from tensorize.targets.rocm.space import RocmSpace
from tensorize.targets.simt.lowering import DeviceFunction, Unit
from tensorize.targets.simt.target import GpuTarget
from tensorize.targets.target import Built
from tensorize.workarounds.llvm_process import LlvmFailure


class RocmTarget(GpuTarget[Architecture]):
    executor = "rocm"
    uses_llvm = True

    @cached_property
    def chip(self) -> Chip:
        name = f"rocm:{self.architecture.name}"
        features = frozenset(self.architecture.generation.features.split())
        return Chip(name, name, features, flushes_bfloat16="cdna1-2" in features)

    @cached_property
    def device(self) -> Device:
        facts = self.architecture.generation
        return Device(
            RocmDialect(facts.lanes),
            lanes=facts.lanes,
            processors=self.architecture.processors,
            shared_bytes=facts.shared_kilobytes << 10,
            processor_shared_bytes=facts.processor_shared_kilobytes << 10,
            static_shared_bytes=48 << 10,
            threads=1024,
            processor_threads=SIMDS * facts.waves * facts.lanes,
            thread_registers=facts.wave_registers,
            processor_registers=SIMDS * facts.registers * facts.lanes,
            matrix_rate=facts.matrix_rate,
            has_async_copy=False,
            has_matrix_loads=False,
            least_stages=1,
            joins_instructions=True,
            turns_operands=True,
            order_fence=order_fence if facts.keeps_order else None,
        )

    def attention_device(self, attention: Attention) -> Device:
        """LLVM overlaps that kernel's phases further than the estimate of its registers allows."""
        device = replace(self.device, thread_registers=self.device.thread_registers - 32)
        if self.architecture.generation.lanes > 32:
            return device
        # RDNA has no registers to load far ahead into, and enough waves not to need that.
        return replace(device, order_fence=order_fence, fences_products=True)

    def space(self, kernel: Kernel) -> RocmSpace:
        return RocmSpace(Contraction(kernel, self.device))

    def generate(self, kernel: Kernel, config: Config | None) -> Code:
        if config is None:
            return untiled_kernel(kernel, self.device)
        return Pipeline(self.space(kernel).tiling(config)).write()

    def tvm_target(self) -> Any:
        return tvm_target(self.architecture)

    def lower(self, symbol: str, function: Any) -> DeviceFunction:
        return lower(symbol, function, self.architecture)

    def source_of(self, kernels: Sequence[DeviceFunction]) -> str:
        return llvm_source(kernels, self.architecture)

    def assembler(self, emit: bool) -> Callable[[str], Unit]:
        linker, objdump = tools.find("ld.lld"), tools.find("llvm-objdump") if emit else None
        return lambda source: assemble(source, self.architecture, linker, objdump)

    def binaries_of(self, artifact: Artifact, unit: str) -> Mapping[str, bytes]:
        return self.assembler(emit=False)(artifact.files[f"{unit}.ll"].decode()).files

    def reviewed(self, kernel: dict[str, Any], unit: Unit) -> dict[str, Any]:
        shared_bytes = kernel["shared_bytes"] + kernel["static_shared_bytes"]
        if shared_bytes > self.device.shared_bytes:
            raise LlvmFailure(f"a block takes {shared_bytes} bytes of shared memory")
        generation, threads = self.architecture.generation, math.prod(kernel["block"])
        waves = generation.occupancy(threads, shared_bytes, kernel["registers"])
        return kernel | {"waves_per_simd": waves}

    def build(self, functions: Mapping[str, Any], steps: Sequence[Step], emit: bool) -> Built:
        try:
            return super().build(functions, steps, emit)
        except LlvmFailure as cause:
            raise TensorizeError(
                f"LLVM refused the code for {self.chip.name} ({cause}). If the model holds "
                "TensorIR or an instruction of your own, check that the chip has all that it "
                "uses; otherwise report this as a bug."
            ) from None
