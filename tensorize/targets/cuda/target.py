"""The `cuda:` target."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tensorize.graph.ir import Opaque
from tensorize.intrin.nvidia import toolkit_for
from tensorize.kernels.kernel import Code, Config, Kernel
from tensorize.kernels.simt.contraction import Contraction
from tensorize.kernels.simt.device import Device
from tensorize.kernels.simt.space import TilingSpace
from tensorize.kernels.simt.tiled import tiled_kernel
from tensorize.kernels.simt.untiled import untiled_kernel
from tensorize.rules.chip import Chip
from tensorize.runtime.artifact import Step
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


@dataclass(frozen=True)
class CudaTarget:
    architecture: Architecture
    executor = "cuda"

    @cached_property
    def chip(self) -> Chip:
        name, capability = f"cuda:{self.architecture.name}", self.architecture.capability
        features = frozenset(x.name for x in ARCHITECTURES if x.capability <= capability)
        return Chip(name, name, features)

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
        )

    def space(self, kernel: Kernel) -> TilingSpace:
        return TilingSpace(Contraction(kernel, self.device))

    def generate(self, kernel: Kernel, config: Config | None) -> Code:
        if config is None:
            return untiled_kernel(kernel, self.device)
        return tiled_kernel(self.space(kernel).tiling(config))

    def generate_opaque(self, node: Opaque) -> Code:
        chip = self.architecture.name
        return opaque_kernel(
            node, self.chip.name, self.device, tvm_target(chip), lambda x: lower("trial", x, chip)
        )

    def build(self, functions: Mapping[str, Any], steps: Sequence[Step], emit: bool) -> Built:
        chip = self.architecture.name
        nvcc = tools.nvcc(self.architecture.toolkit, chip)
        nvdisasm = tools.nvdisasm(self.architecture.toolkit, chip) if emit else None
        symbols = list(functions)
        kernels: dict[str, dict[str, Any]] = {}
        files: dict[str, bytes] = {}
        listings: dict[str, bytes] = {}

        def finish(unit: str, source: str) -> tuple[str, str, Binary, str]:
            needed, purpose = max((self.architecture.toolkit, chip), toolkit_for(source))
            compiler = nvcc if nvcc.version >= needed else tools.nvcc(needed, purpose)
            binary = assemble(source, chip, compiler)
            return unit, source, binary, disassemble(binary.cubin, nvdisasm) if nvdisasm else ""

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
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
        return Built(files, {"chip": chip, "kernels": kernels}, listings)
