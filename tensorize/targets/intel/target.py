"""The `intel:` target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tvm import tirx

from tensorize.graph.expressions import rewrite
from tensorize.graph.ir import Opaque
from tensorize.kernels.attention import Attention, Instructions
from tensorize.kernels.kernel import Code, Config, Kernel
from tensorize.kernels.simt.attention import offer
from tensorize.kernels.simt.contraction import Contraction
from tensorize.kernels.simt.device import Device
from tensorize.kernels.simt.loops import SPACES, LoopSpace
from tensorize.kernels.simt.untiled import untiled_kernel
from tensorize.kernels.sized import at_typical_sizes
from tensorize.rules.chip import Chip
from tensorize.runtime.artifact import Step
from tensorize.support import host
from tensorize.support.errors import TensorizeError
from tensorize.support.interrupts import Threads
from tensorize.targets.intel import tools
from tensorize.targets.intel.assemble import OPTIONS, Binary, assemble, offline_support
from tensorize.targets.intel.block_loads import BlockLoads
from tensorize.targets.intel.chips import Architecture
from tensorize.targets.intel.dialect import OpenClDialect
from tensorize.targets.intel.source import OpenClKernel, lower, opencl_source, tvm_target
from tensorize.targets.intel.zebin import disassemble
from tensorize.targets.simt.lowering import DeviceFunction
from tensorize.targets.simt.opaque import opaque_kernel
from tensorize.targets.target import Built

# The compiler takes a third of a second to start, so kernels share files. The split does not
# depend on the machine, so that an artifact does not either.
KERNELS_PER_UNIT = 6
# With the large register file, an Xe core holds this many lanes.
CORE_THREADS = 512
PLAIN_LANES = 16


@dataclass(frozen=True)
class IntelTarget:
    architecture: Architecture
    executor = "intel"

    @cached_property
    def chip(self) -> Chip:
        name = f"intel:{self.architecture.name}"
        return Chip(name, name, frozenset({f"dpas{self.architecture.lanes}"}), scales_on_load=True)

    @cached_property
    def device(self) -> Device:
        """As kernels with DPAS use it."""
        facts = self.architecture
        return Device(
            OpenClDialect(facts.lanes),
            lanes=facts.lanes,
            processors=facts.processors,
            shared_bytes=facts.shared_kilobytes << 10,
            processor_shared_bytes=128 << 10,
            static_shared_bytes=32 << 10,
            threads=CORE_THREADS,
            processor_threads=CORE_THREADS,
            thread_registers=256,
            processor_registers=256 * CORE_THREADS,
            matrix_rate=facts.matrix_rate,
            has_async_copy=False,
            has_matrix_loads=False,
            warp_loads=BlockLoads(facts.lanes, facts.has_block_loads_2d),
            main_loops=tuple(SPACES),
            turns_operands=True,
            copies_runs=True,
            most_warps=32,
            # A chip with no float64 has no 64-bit additions either, so addresses cost more.
            spare_registers=40 if facts.has_float64 else 64,
            scales_weights=True,
        )

    @cached_property
    def plain_device(self) -> Device:
        """As all other kernels use it, in OpenCL C that any driver builds."""
        return replace(
            self.device,
            dialect=OpenClDialect(PLAIN_LANES),
            lanes=PLAIN_LANES,
            threads=2 * CORE_THREADS,
            thread_registers=128,  # the compiler may choose twice the lanes
            warp_loads=None,
            main_loops=("pipeline",),
            most_warps=16,
            spare_registers=40,
        )

    def space(self, kernel: Kernel) -> LoopSpace:
        assert kernel.mapping is not None
        device = self.device if kernel.mapping.instruction else self.plain_device
        return LoopSpace(Contraction(kernel, device))

    def generate(self, kernel: Kernel, config: Config | None) -> Code:
        if config is None:
            return untiled_kernel(kernel, self.plain_device)
        if config["loop"] == "direct" and (likeness := at_typical_sizes(kernel)) is not kernel:
            # Block loads need a surface of fixed measures, and without them staging pays.
            config = self.space(likeness).default_of("pipeline")
        return self.space(kernel).code(config)

    def attention_instructions(self, attention: Attention) -> Instructions | None:
        return offer.attention_instructions(attention, self._device_for(attention))

    def generate_attention(self, attention: Attention) -> Code:
        return offer.attention_kernel(attention, self._device_for(attention))

    def _device_for(self, attention: Attention) -> Device:
        return self.device if any(attention.instructions) else self.plain_device

    def generate_opaque(self, node: Opaque) -> Code:
        body = rewrite(node.function.body, tirx.For, _in_scalars)
        node = replace(node, function=node.function.with_body(body))

        def trial(function: Any) -> DeviceFunction:
            kernel = lower("trial", function)
            return replace(kernel.launch, shared_bytes=kernel.local_bytes)

        return opaque_kernel(node, self.chip.name, self.plain_device, tvm_target(), trial)

    def build(self, functions: Mapping[str, Any], steps: Sequence[Step], emit: bool) -> Built:
        chip = self.architecture
        support = offline_support(chip)
        ocloc = support.compiler
        disassembler = tools.disassembler(ocloc) if ocloc and emit else None
        symbols = list(functions)
        kernels: dict[str, dict[str, Any]] = {}
        files: dict[str, bytes] = {}
        listings: dict[str, bytes] = {}

        with Threads(host.cores()) as pool:
            jobs = {}
            for start in range(0, len(symbols), KERNELS_PER_UNIT):
                unit = f"kernels{start // KERNELS_PER_UNIT}"
                group = [lower(x, functions[x]) for x in symbols[start:][:KERNELS_PER_UNIT]]
                for x in group:
                    self._check_types(x, steps)
                    kernels[x.launch.symbol] = x.launch.facts(unit)
                source = opencl_source(group)
                files[f"{unit}.cl"] = source.encode()
                if ocloc:
                    jobs[unit] = pool.submit(assemble, source, chip, ocloc)
            for unit, job in jobs.items():
                binary: Binary = job.result()
                files[f"{unit}.bin"] = binary.zebin
                if disassembler:
                    listings[f"{unit}.s"] = disassemble(binary.zebin, chip, disassembler).encode()
                for symbol, usage in binary.usage.items():
                    kernels[symbol] |= usage
        facts = {"chip": chip.name, "options": OPTIONS, "extensions": list(support.extensions)}
        if support.why_not:
            facts["source_only"] = support.why_not
        return Built(files, facts | {"kernels": kernels}, files | listings if emit else {})

    def _check_types(self, kernel: OpenClKernel, steps: Sequence[Step]) -> None:
        if kernel.uses_float64 and not self.architecture.has_float64:
            symbol = kernel.launch.symbol
            source = next((step.source for step in steps if step.kernel == symbol), symbol)
            raise TensorizeError(
                f"{source} computes in float64, which {self.chip.name} lacks altogether. "
                "Convert the model to float32, or use intel:pvc or intel:bmg."
            )


def _in_scalars(loop: Any) -> Any:
    """The chip's vectors run across work-items, and its compiler joins neighbouring accesses."""
    if loop.kind != tirx.ForKind.VECTORIZED:
        return loop
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.UNROLLED, loop.body)
