"""The `cuda:` target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from tensorize.graph.ir import Opaque
from tensorize.intrin.instruction import Instruction
from tensorize.intrin.nvidia.emitters import ADA
from tensorize.intrin.nvidia.records import toolkit_for
from tensorize.intrin.nvidia.wgmma import FEATURE
from tensorize.intrin.nvidia.wgmma_emitters import GROUP
from tensorize.kernels.attention import Attention, Instructions
from tensorize.kernels.hopper.kernel import group_kernel
from tensorize.kernels.hopper.space import LOOP, BothSpace, GroupSpace, group_space
from tensorize.kernels.hopper.tiling import ENTRY_REGISTERS, GroupTiling
from tensorize.kernels.kernel import Code, Config, Kernel
from tensorize.kernels.simt.attention import offer
from tensorize.kernels.simt.contraction import Contraction
from tensorize.kernels.simt.device import Device
from tensorize.kernels.simt.space import TilingSpace
from tensorize.kernels.simt.tiled import tiled_kernel
from tensorize.kernels.simt.untiled import untiled_kernel
from tensorize.kernels.sized import at_typical_sizes, symbols_of
from tensorize.rules.chip import Chip
from tensorize.runtime.artifact import Step
from tensorize.support import host, notes
from tensorize.support.errors import MissingToolError, TensorizeError
from tensorize.support.interrupts import Threads
from tensorize.targets.cuda import tools
from tensorize.targets.cuda.assemble import Binary, assemble, disassemble
from tensorize.targets.cuda.chips import ARCHITECTURES, Architecture
from tensorize.targets.cuda.dialect import CudaDialect
from tensorize.targets.cuda.source import cuda_source, lower, tvm_target
from tensorize.targets.simt.opaque import opaque_kernel
from tensorize.targets.target import Built

# nvcc takes about a second to start, so kernels share files. The split does not depend on the
# machine, so that an artifact does not either.
KERNELS_PER_UNIT = 8
HOPPER = 90


@dataclass(frozen=True)
class CudaTarget:
    architecture: Architecture
    executor = "cuda"

    @cached_property
    def chip(self) -> Chip:
        name, capability = f"cuda:{self.architecture.name}", self.architecture.capability
        features = frozenset(x.name for x in ARCHITECTURES if x.capability <= capability)
        return Chip(name, name, features | ({FEATURE} if capability == HOPPER else set()))

    @cached_property
    def device(self) -> Device:
        facts = self.architecture
        return Device(
            CudaDialect(),
            lanes=32,
            processors=facts.processors,
            shared_bytes=facts.shared_kilobytes << 10,
            processor_shared_bytes=facts.shared_kilobytes << 10,
            static_shared_bytes=48 << 10,
            threads=1024,
            processor_threads=facts.processor_threads,
            thread_registers=255,
            processor_registers=64 << 10,
            matrix_rate=facts.matrix_rate,
            has_async_copy=facts.capability >= 80,
            has_matrix_loads=True,
            fp8_registers=48 if facts.capability == ADA else 0,
        )

    def space(self, kernel: Kernel) -> TilingSpace | GroupSpace | BothSpace:
        assert kernel.mapping is not None
        record, groups = kernel.mapping.instruction, partial(self._groups, kernel)
        if record and record.on_request:
            if isinstance(space := groups(), str):
                raise TensorizeError(f"{record.name} cannot compute this product. {space}")
            return space
        ordinary = TilingSpace(Contraction(kernel, self.device))
        is_open = record and record.family == "mma" and not kernel.mapping.is_forced
        return (
            BothSpace(ordinary, groups) if is_open and FEATURE in self.chip.features else ordinary
        )

    def _groups(self, kernel: Kernel) -> GroupSpace | str:
        return group_space(kernel, self.chip, self.device)

    def requested_for(self, kernel: Kernel) -> Instruction | str:
        if symbols_of(kernel):  # `check` reports on fixed sizes, so it cannot say this
            notes.warn("Products whose sizes vary run on mma.sync. For wgmma, fix them by --shape.")
        if isinstance(space := self._groups(kernel), str):
            return f"It runs on mma.sync, since wgmma cannot take it. {space}"
        return space.tiling(space.default).record

    def generate(self, kernel: Kernel, config: Config | None) -> Code:
        if config is None:
            return untiled_kernel(kernel, self.device)
        if config.get("loop") == LOOP and symbols_of(kernel):  # recorded for one of its sizes
            notes.warn(
                f"Skipped a tuning record for wgmma: the sizes of {kernel.stages[-1].source} vary."
            )
            config = self.space(at_typical_sizes(kernel)).default
        tiling = self.space(kernel).tiling(config)
        return group_kernel(tiling) if isinstance(tiling, GroupTiling) else tiled_kernel(tiling)

    def attention_instructions(self, attention: Attention) -> Instructions | None:
        return offer.attention_instructions(attention, self.device)

    def generate_attention(self, attention: Attention) -> Code:
        return offer.attention_kernel(attention, self.device)

    def generate_opaque(self, node: Opaque) -> Code:
        chip = self.architecture.name
        return opaque_kernel(
            node, self.chip.name, self.device, tvm_target(chip), lambda x: lower("trial", x, chip)
        )

    def build(self, functions: Mapping[str, Any], steps: Sequence[Step], emit: bool) -> Built:
        chip = self.architecture.name
        nvcc = tools.nvcc(self.architecture.toolkit, chip)
        readable = max(self.architecture.toolkit, (nvcc.version[0], 0))
        nvdisasm = tools.nvdisasm(readable, f"reading these cubins for {chip}") if emit else None
        symbols = list(functions)
        kernels: dict[str, dict[str, Any]] = {}
        files: dict[str, bytes] = {}
        listings: dict[str, bytes] = {}

        def finish(unit: str, source: str) -> tuple[str, str, Binary, str]:
            needed, purpose = max((self.architecture.toolkit, chip), toolkit_for(source))
            compiler = nvcc if nvcc.version >= needed else tools.nvcc(needed, purpose)
            binary = assemble(source, FEATURE if "wgmma." in source else chip, compiler)
            return unit, source, binary, disassemble(binary.cubin, nvdisasm) if nvdisasm else ""

        with Threads(host.cores()) as pool:
            jobs = []
            for start in range(0, len(symbols), KERNELS_PER_UNIT):
                unit = f"kernels{start // KERNELS_PER_UNIT}"
                group = [lower(x, functions[x], chip) for x in symbols[start:][:KERNELS_PER_UNIT]]
                jobs.append(pool.submit(finish, unit, cuda_source(group, chip)))
                kernels |= {x.symbol: x.facts(unit) for x in group}
            for unit, source, binary, machine_code in (job.result() for job in jobs):
                made = {f"{unit}.cu": source.encode(), f"{unit}.cubin": binary.cubin}
                files |= made | {f"{unit}.ptx": binary.ptx}
                listings |= made | {f"{unit}.s": machine_code.encode()} if emit else {}
                for symbol, usage in binary.usage.items():
                    kernels[symbol] |= usage
                _check_groups(binary, kernels)
        if any(b"wgmma." in text for name, text in files.items() if name.endswith(".cu")):
            chip = FEATURE
        return Built(files, {"chip": chip, "kernels": kernels}, listings)


def _check_groups(binary: Binary, kernels: Mapping[str, Mapping[str, Any]]) -> None:
    for why in binary.slowed:
        notes.warn(f"A kernel on wgmma will be slow, since ptxas says: {why}")
    for symbol, usage in binary.usage.items():
        # Consumers wait for the registers that the producer gives up, so those must exist.
        trades = "tensor_maps" in kernels[symbol] and kernels[symbol]["block"][0] > 2 * GROUP
        if trades and usage["registers"] != ENTRY_REGISTERS and not binary.slowed:
            raise MissingToolError(
                f"nvcc gave a kernel on wgmma {usage['registers']} registers, where it needs "
                f"{ENTRY_REGISTERS}. Run `tensorize doctor --install cuda` and unset CUDA_HOME, "
                "or compile with --instruction mma."
            )
