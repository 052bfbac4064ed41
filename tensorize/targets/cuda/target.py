"""The `cuda:` target."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from tensorize.graph.mapping import Mapping as StageMapping
from tensorize.intrin.instruction import Form, Instruction
from tensorize.intrin.nvidia.emitters import ADA
from tensorize.intrin.nvidia.records import toolkit_for
from tensorize.intrin.nvidia.wgmma_emitters import GROUP
from tensorize.kernels.attention import Attention
from tensorize.kernels.blackwell.attention import TensorAttention
from tensorize.kernels.blackwell.kernel import TensorRing
from tensorize.kernels.blackwell.tiling import TensorTiling
from tensorize.kernels.hopper.attention import GroupAttention
from tensorize.kernels.hopper.kernel import GroupRing
from tensorize.kernels.hopper.tiling import ENTRY_REGISTERS, GroupTiling
from tensorize.kernels.kernel import Code, Config, Kernel
from tensorize.kernels.ring.attention.plan import GroupPlan, group_plan
from tensorize.kernels.ring.attention.writer import RingAttention
from tensorize.kernels.ring.feeds import UnfedError
from tensorize.kernels.ring.kernel import Ring
from tensorize.kernels.ring.space import LEAST_SIDE, BothSpace, RingSpace, is_for_ring, ring_space
from tensorize.kernels.ring.tiling import RingTiling
from tensorize.kernels.simt.attention import offer
from tensorize.kernels.simt.contraction import Contraction
from tensorize.kernels.simt.device import Device, Pace
from tensorize.kernels.simt.space import TilingSpace
from tensorize.kernels.simt.tiled import Pipeline
from tensorize.kernels.simt.tiling import LEAST_MACS
from tensorize.kernels.simt.untiled import untiled_kernel
from tensorize.kernels.sized import at_typical_sizes, symbols_of
from tensorize.rules.chip import Chip
from tensorize.runtime.artifact import Artifact
from tensorize.sizes import typical
from tensorize.support import notes
from tensorize.support.errors import MissingToolError, TensorizeError
from tensorize.targets.cuda import tools
from tensorize.targets.cuda.assemble import assemble, cubin_of
from tensorize.targets.cuda.chips import ARCHITECTURES, OWN_FEATURES, PACES, Architecture
from tensorize.targets.cuda.dialect import CudaDialect
from tensorize.targets.cuda.source import cuda_source, lower, tvm_target
from tensorize.targets.simt.lowering import DeviceFunction, Unit
from tensorize.targets.simt.target import GpuTarget
from tensorize.targets.tools import Tool

# The sums of a ring's smallest tile that is still worth its while.
NARROW_TILE = 64 * 32
# Text that only the chip's own architecture, such as sm_90a, assembles.
SPECIFIC = ("wgmma.", "tcgen05.", ".block_scale")


class Loops(NamedTuple):
    """A family's kernels."""

    tiling: type[RingTiling]
    product: Callable[[Any], Ring]
    attention: type[RingAttention]


LOOPS = {
    "wgmma": Loops(GroupTiling, GroupRing, GroupAttention),
    "tcgen05": Loops(TensorTiling, TensorRing, TensorAttention),
}


class CudaTarget(GpuTarget[Architecture]):
    executor = "cuda"
    peers = ("cublas", "pytorch")

    @cached_property
    def chip(self) -> Chip:
        name, capability = f"cuda:{self.architecture.name}", self.architecture.capability
        features = frozenset(x.name for x in ARCHITECTURES if x.capability <= capability)
        return Chip(name, name, features | set(OWN_FEATURES.get(capability, ())))

    @cached_property
    def _family(self) -> str:
        """The one that TMA feeds, if any."""
        return next((x.family for x in self.chip.on_request if x.family in LOOPS), "")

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
            pace=PACES.get(facts.capability, Pace()),
            fp8_registers=48 if facts.capability == ADA else 0,
        )

    def space(self, kernel: Kernel) -> TilingSpace | RingSpace | BothSpace:
        assert kernel.mapping is not None
        record, groups = kernel.mapping.instruction, partial(self._groups, kernel)
        if record and record.on_request:
            if isinstance(space := groups(), str):
                raise TensorizeError(f"{record.name} cannot compute this product. {space}")
            return space
        ordinary = TilingSpace(Contraction(kernel, self.device))
        is_open = (
            record and record.family == "mma" and record.is_plain and not kernel.mapping.is_forced
        )
        return BothSpace(ordinary, groups) if is_open and self._family else ordinary

    def _groups(self, kernel: Kernel) -> RingSpace | str:
        return ring_space(kernel, self.chip, self.device, LOOPS[self._family].tiling)

    def requested_for(self, kernel: Kernel) -> Instruction | str:
        if symbols_of(kernel):
            notes.warn(
                "Products whose sizes vary run on mma.sync. "
                f"For {self._family}, fix them by --shape."
            )
        found = self._group_plan(kernel.attention) if kernel.attention else self._groups(kernel)
        if isinstance(found, str):
            return f"It runs on mma.sync, since {self._family} cannot take it. {found}"
        return (
            found.records[1] if isinstance(found, GroupPlan) else found.tiling(found.default).record
        )

    def takes_as_it_lies(self, kernel: Kernel, operand: str) -> bool:
        if not super().takes_as_it_lies(kernel, operand):
            return False
        assert kernel.mapping is not None
        if not self._family or kernel.mapping.is_forced or kernel.mapping.form is Form.SPARSE:
            return True
        matrix = getattr(Contraction(kernel, self.device), operand)
        return (
            not isinstance(self._groups(kernel), str)
            or operand == "a"
            or matrix.run.axis is matrix.axes[2]
        )

    def may_split(self, mapping: StageMapping) -> bool:
        """TMA cannot slide a part of a window, and a ring's narrow tiles fill the chip too."""
        m, n, _ = map(typical, mapping.roles.shape)
        is_enough = mapping.requested or self.device.is_filled_by(m * n // NARROW_TILE)
        return not (self._family and len(mapping.roles.k) > 1 and is_enough)

    def _group_plan(self, attention: Attention) -> GroupPlan | str:
        problem = offer.problem_of(attention, self.device)
        assert problem is not None
        try:
            return group_plan(problem, self.chip.on_request)
        except UnfedError as error:
            return str(error)

    def _chosen_plan(self, attention: Attention) -> GroupPlan | None:
        is_large = min(typical(attention.query.extent), typical(attention.key.extent)) >= LEAST_SIDE
        is_wanted = attention.is_requested or (
            is_large and 4 * typical(attention.macs) >= LEAST_MACS
        )
        if not self._family or attention.is_forced or not is_wanted:
            return None
        return plan if isinstance(plan := self._group_plan(attention), GroupPlan) else None

    def parts_of_attention(self, attention: Attention) -> int:
        plan = self._chosen_plan(attention)
        return plan.parts_to_fill if plan else super().parts_of_attention(attention)

    def generate_attention(self, attention: Attention) -> Code:
        plan = self._chosen_plan(attention)
        if plan:
            return LOOPS[self._family].attention(plan).write()
        return super().generate_attention(attention)

    def generate(self, kernel: Kernel, config: Config | None) -> Code:
        if config is None:
            return untiled_kernel(kernel, self.device)
        if is_for_ring(config) and symbols_of(kernel):  # chosen for one of its sizes
            space = self.space(at_typical_sizes(kernel))
            assert isinstance(space, BothSpace)
            if config != space.default:
                source = kernel.stages[-1].source
                notes.warn(
                    f"Skipped a tuning record for {self._family}: the sizes of {source} vary."
                )
            config = space.ordinary_default
        tiling = self.space(kernel).tiling(config)
        if isinstance(tiling, RingTiling):
            return LOOPS[self._family].product(tiling).write()
        return Pipeline(tiling).write()

    def tvm_target(self) -> Any:
        return tvm_target(self.architecture.name)

    def lower(self, symbol: str, function: Any) -> DeviceFunction:
        return lower(symbol, function, self.architecture.name)

    def source_of(self, kernels: Sequence[DeviceFunction]) -> str:
        return cuda_source(kernels, self.architecture.name)

    def assembler(self, emit: bool) -> Callable[[str], Unit]:
        chip, toolkit = self.architecture.name, self.architecture.toolkit
        nvcc = tools.nvcc(toolkit, chip)
        readable = max(toolkit, (nvcc.version[0], 0))
        nvdisasm = tools.nvdisasm(readable, f"reading these cubins for {chip}") if emit else None

        return lambda source: assemble(source, *self._tools_for(source), nvdisasm)

    def _tools_for(self, source: str) -> tuple[str, Tool]:
        """The chip as nvcc is to name it, and that nvcc."""
        chip, toolkit = self.architecture.name, self.architecture.toolkit
        nvcc = tools.nvcc(*max((toolkit, chip), toolkit_for(source)))
        return chip + "a" * any(text in source for text in SPECIFIC), nvcc

    def binaries_of(self, artifact: Artifact, unit: str) -> Mapping[str, bytes]:
        chosen = self._tools_for(artifact.files[f"{unit}.cu"].decode())
        return {".cubin": cubin_of(artifact.files[f"{unit}.ptx"], *chosen)[0]}

    def reviewed(self, kernel: dict[str, Any], unit: Unit) -> dict[str, Any]:
        # Consumers wait for the registers that the producer gives up, so those must exist.
        trades = "tensor_maps" in kernel and kernel["block"][0] > 2 * GROUP
        trades &= self._family == "wgmma"
        if trades and kernel["registers"] != ENTRY_REGISTERS and not unit.warnings:
            raise MissingToolError(
                f"nvcc gave a kernel on wgmma {kernel['registers']} registers, where it needs "
                f"{ENTRY_REGISTERS}. Run `tensorize doctor --install cuda` and unset CUDA_HOME, "
                "or compile with --instruction mma."
            )
        return kernel

    def facts(self, files: Mapping[str, bytes]) -> dict[str, Any]:
        sources = [text for name, text in files.items() if name.endswith(".cu")]
        is_specific = any(x.encode() in text for x in SPECIFIC for text in sources)
        return {"chip": self.architecture.name + "a" * is_specific}
