"""The `intel:` target."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from tvm import tirx
from tvm.ir import StringImm

from tensorize.graph.ir import Opaque
from tensorize.kernels.kernel import Code, Config, Kernel
from tensorize.kernels.simt.contraction import Contraction
from tensorize.kernels.simt.device import Device
from tensorize.kernels.simt.loops import SPACES, LoopSpace
from tensorize.kernels.simt.untiled import untiled_kernel
from tensorize.kernels.sized import at_typical_sizes
from tensorize.rules.chip import Chip
from tensorize.support.errors import TensorizeError
from tensorize.targets.intel import tools
from tensorize.targets.intel.assemble import OPTIONS, assemble, offline_support
from tensorize.targets.intel.block_loads import BlockLoads
from tensorize.targets.intel.chips import Architecture
from tensorize.targets.intel.dialect import OpenClDialect
from tensorize.targets.intel.source import OpenClKernel, lower, opencl_source, tvm_target
from tensorize.targets.simt.lowering import Unit
from tensorize.targets.simt.target import GpuTarget
from tensorize.tir.dtypes import types_in
from tensorize.tir.expressions import collect, dtype_of, rewrite, substitute

# With the large register file, an Xe core holds this many lanes.
CORE_THREADS = 512
PLAIN_LANES = 16


class IntelTarget(GpuTarget[Architecture]):
    executor = "intel"
    kernels_per_unit = 6

    @cached_property
    def chip(self) -> Chip:
        name = f"intel:{self.architecture.name}"
        return Chip(
            name, name, frozenset({f"dpas{self.architecture.lanes}"}), scales_every_operand=True
        )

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
            address_words=4,
            # A chip with no float64 has no 64-bit additions either, so addresses cost more.
            spare_registers=40 if facts.has_float64 else 64,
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

    def generate_opaque(self, node: Opaque) -> Code:
        body = rewrite(node.function.body, tirx.For, _in_scalars)
        return super().generate_opaque(replace(node, function=node.function.with_body(body)))

    def tvm_target(self) -> Any:
        return tvm_target()

    def lower(self, symbol: str, function: Any) -> OpenClKernel:
        return lower(symbol, function.with_body(rewrite(function.body, tirx.For, _written_out)))

    def accept(self, code: Code, source: str) -> None:
        if not self.architecture.has_float64 and "float64" in types_in(code.function.body):
            raise TensorizeError(
                f"{source} computes in float64, which {self.chip.name} lacks altogether. "
                "Convert the model to float32, or use intel:pvc or intel:bmg."
            )

    def source_of(self, kernels: Sequence[OpenClKernel]) -> str:
        return opencl_source(kernels)

    def assembler(self, emit: bool) -> Callable[[str], Unit]:
        chip, ocloc = self.architecture, offline_support(self.architecture).compiler
        if ocloc is None:
            return lambda source: Unit({".cl": source.encode()}, {})
        iga = tools.disassembler(ocloc) if emit else None
        return lambda source: assemble(source, chip, ocloc, iga)

    def facts(self, files: Mapping[str, bytes]) -> dict[str, Any]:
        support = offline_support(self.architecture)
        facts = super().facts(files) | {"options": OPTIONS, "extensions": list(support.extensions)}
        return facts | {"source_only": support.why_not} if support.why_not else facts


def _in_scalars(loop: Any) -> Any:
    """The chip's vectors run across work-items, and its compiler joins neighbouring accesses."""
    if loop.kind != tirx.ForKind.VECTORIZED:
        return loop
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.UNROLLED, loop.body)


def _written_out(loop: Any) -> Any:
    """The compiler gives up unrolling a long nest of shuffles, and its sums then lie in memory."""
    if loop.kind != tirx.ForKind.UNROLLED or not isinstance(loop.extent, tirx.IntImm):
        return loop
    if not any("sub_group_shuffle" in x.value for x in collect(loop.body, StringImm)):
        return loop
    counter, turns = loop.loop_var, range(int(loop.min), int(loop.min + loop.extent))
    values = (tirx.const(n, dtype_of(counter)) for n in turns)
    return tirx.stmt_seq(*(substitute(loop.body, {counter: x}) for x in values))
