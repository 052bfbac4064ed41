"""The `rocm:` target."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tensorize.graph.ir import Opaque
from tensorize.kernels.attention import Attention, Instructions
from tensorize.kernels.kernel import Code, Config, Kernel
from tensorize.kernels.simt.attention import offer
from tensorize.kernels.simt.contraction import Contraction
from tensorize.kernels.simt.device import Device
from tensorize.kernels.simt.tiled import tiled_kernel
from tensorize.kernels.simt.untiled import untiled_kernel
from tensorize.rules.chip import Chip
from tensorize.runtime.artifact import Step
from tensorize.support import host
from tensorize.support.errors import TensorizeError
from tensorize.support.interrupts import Threads
from tensorize.targets.rocm import tools
from tensorize.targets.rocm.assemble import Binary, assemble, disassemble
from tensorize.targets.rocm.chips import SIMDS, Architecture
from tensorize.targets.rocm.dialect import RocmDialect, order_fence
from tensorize.targets.rocm.source import llvm_source, lower, tvm_target
from tensorize.targets.rocm.space import RocmSpace
from tensorize.targets.simt.lowering import DeviceFunction
from tensorize.targets.simt.opaque import opaque_kernel
from tensorize.targets.target import Built
from tensorize.workarounds.llvm_process import LlvmFailure

# Each file costs a few processes. The split does not depend on the machine, so that an artifact
# does not either.
KERNELS_PER_UNIT = 8


@dataclass(frozen=True)
class RocmTarget:
    architecture: Architecture
    executor = "rocm"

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

    @cached_property
    def attention_device(self) -> Device:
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
        return tiled_kernel(self.space(kernel).tiling(config))

    def attention_instructions(self, attention: Attention) -> Instructions | None:
        return offer.attention_instructions(attention, self.attention_device)

    def generate_attention(self, attention: Attention) -> Code:
        return offer.attention_kernel(attention, self.attention_device)

    def generate_opaque(self, node: Opaque) -> Code:
        chip = self.architecture
        return opaque_kernel(
            node,
            self.chip.name,
            self.device,
            tvm_target(chip),
            lambda x: lower("trial", x, chip),
            uses_llvm=True,
        )

    def build(self, functions: Mapping[str, Any], steps: Sequence[Step], emit: bool) -> Built:
        chip, linker = self.architecture, tools.find("ld.lld")
        objdump = tools.find("llvm-objdump") if emit else None
        symbols = list(functions)
        kernels: dict[str, dict[str, Any]] = {}
        files: dict[str, bytes] = {}
        listings: dict[str, bytes] = {}

        def finish(group: list[DeviceFunction]) -> tuple[str, Binary, str]:
            try:
                source = llvm_source(group, chip)
                binary = assemble(source, chip, linker)
            except LlvmFailure as failure:
                raise self._refused(str(failure)) from None
            return source, binary, disassemble(binary.hsaco, objdump) if objdump else ""

        with Threads(host.cores()) as pool:
            jobs = {}
            for start in range(0, len(symbols), KERNELS_PER_UNIT):
                unit = f"kernels{start // KERNELS_PER_UNIT}"
                group = [lower(x, functions[x], chip) for x in symbols[start:][:KERNELS_PER_UNIT]]
                jobs[unit] = pool.submit(finish, group)
                kernels |= {x.symbol: x.facts(unit) for x in group}
            for unit, job in jobs.items():
                source, binary, machine_code = job.result()
                made = {f"{unit}.ll": source.encode(), f"{unit}.hsaco": binary.hsaco}
                files |= made
                listings |= made | {f"{unit}.s": machine_code.encode()} if emit else {}
                for symbol, usage in binary.usage.items():
                    kernels[symbol] |= usage
                    self._add_occupancy(kernels[symbol])
        return Built(files, {"chip": chip.name, "kernels": kernels}, listings)

    def _add_occupancy(self, kernel: dict[str, Any]) -> None:
        shared_bytes = kernel["shared_bytes"] + kernel["static_shared_bytes"]
        if shared_bytes > self.device.shared_bytes:
            raise self._refused(f"a block takes {shared_bytes} bytes of shared memory")
        kernel["waves_per_simd"] = self.architecture.generation.occupancy(
            math.prod(kernel["block"]), shared_bytes, kernel["registers"]
        )

    def _refused(self, cause: str) -> TensorizeError:
        return TensorizeError(
            f"LLVM refused the code for {self.chip.name} ({cause}). If the model holds TensorIR or "
            "an instruction of your own, check that the chip has all that it uses; otherwise "
            "report this as a bug."
        )
