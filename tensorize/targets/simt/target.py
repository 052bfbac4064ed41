"""What all GPU targets do alike: their kernels, and the loop that builds them."""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic

from tvm.ir import TensorLoad

from tensorize.frontend.actions import Scan
from tensorize.graph.ir import Opaque
from tensorize.kernels.attention import Attention, Instructions
from tensorize.kernels.kernel import Code, Kernel
from tensorize.kernels.simt.attention import offer
from tensorize.kernels.simt.contraction import Contraction
from tensorize.kernels.simt.device import VECTOR_BYTES, Device
from tensorize.kernels.simt.routine import routine_kernel
from tensorize.kernels.simt.scan import scan_kernel, suits_warps
from tensorize.runtime.artifact import Artifact, digest_of
from tensorize.runtime.steps import Step
from tensorize.support import host, notes
from tensorize.support.errors import MismatchError
from tensorize.support.interrupts import Threads
from tensorize.support.remembered import remembered
from tensorize.targets.roofline import Peaks
from tensorize.targets.simt.chips import Record
from tensorize.targets.simt.lowering import DeviceFunction, Unit
from tensorize.targets.simt.opaque import opaque_kernel
from tensorize.targets.target import Built, Target
from tensorize.tir.dtypes import unpadded

# Beside a unit's files, all else that the tools said of it.
REPORT = "report"


@dataclass(frozen=True)
class GpuTarget(Target, Generic[Record]):
    architecture: Record
    # The tools are slow to start, so kernels share files. The split does not depend on the
    # machine, so that an artifact does not either.
    kernels_per_unit: ClassVar[int] = 8
    uses_llvm: ClassVar[bool] = False

    @property
    @abstractmethod
    def device(self) -> Device: ...

    @abstractmethod
    def tvm_target(self) -> Any: ...

    @abstractmethod
    def lower(self, symbol: str, function: Any) -> DeviceFunction: ...

    @abstractmethod
    def source_of(self, kernels: Sequence[Any]) -> str:
        """One file's text, for kernels that `lower` gave."""

    @abstractmethod
    def assembler(self, emit: bool) -> Callable[[str], Unit]:
        """It finds the tools, so that a missing one is told of before the work."""

    def reviewed(self, kernel: dict[str, Any], unit: Unit) -> dict[str, Any]:
        """A kernel's facts, its usage among them, as they are stored. Raises if it cannot run."""
        return kernel

    def facts(self, files: Mapping[str, bytes]) -> dict[str, Any]:
        """What the executor must know besides."""
        return {"chip": self.architecture.name}

    @property
    def plain_device(self) -> Device:
        """As kernels without a matrix instruction use it."""
        return self.device

    def attention_device(self, attention: Attention) -> Device:
        return self.device if any(attention.instructions) else self.plain_device

    @property
    def roofline(self) -> Peaks:
        return self.architecture.peaks

    def attention_instructions(self, attention: Attention) -> Instructions | None:
        return offer.attention_instructions(attention, self.attention_device(attention))

    def generate_attention(self, attention: Attention) -> Code:
        return offer.attention_kernel(attention, self.attention_device(attention))

    def generate_opaque(self, node: Opaque) -> Code:
        return opaque_kernel(
            node, self.chip.name, self.plain_device, self.tvm_target(), self.lower, self.uses_llvm
        )

    def takes_as_it_lies(self, kernel: Kernel, operand: str) -> bool:
        assert kernel.mapping
        matrix = getattr(Contraction(kernel, self.device), kernel.mapping.side(operand))
        is_plain = isinstance(unpadded(matrix.value)[0], TensorLoad)
        is_turned = matrix.row_width * matrix.operand.staged_bytes == VECTOR_BYTES
        return is_plain and (
            is_turned or matrix.run.width * matrix.operand.staged_bytes == VECTOR_BYTES
        )

    def parts_of_attention(self, attention: Attention) -> int:
        return offer.parts_of_keys(attention, self.attention_device(attention))

    def generate_routine(self, function: Any, scan: Scan | None) -> Code:
        if scan and suits_warps(scan, function.params):
            return scan_kernel(scan, list(function.params), self.plain_device)
        return routine_kernel(function, self.plain_device)

    def build(self, functions: Mapping[str, Any], steps: Sequence[Step], emit: bool) -> Built:
        assemble, symbols = self.assembler(emit), list(functions)
        kernels: dict[str, dict[str, Any]] = {}
        files: dict[str, bytes] = {}
        listings: dict[str, bytes] = {}
        with Threads(host.cores()) as pool:
            jobs = {}
            for start in range(0, len(symbols), self.kernels_per_unit):
                name = f"kernels{start // self.kernels_per_unit}"
                own = symbols[start : start + self.kernels_per_unit]
                group = [self.lower(symbol, functions[symbol]) for symbol in own]
                kernels |= {kernel.symbol: kernel.facts(name) for kernel in group}
                jobs[name] = pool.submit(self._unit, group, assemble, emit)
            for name, job in jobs.items():
                unit: Unit = job.result()
                files |= {name + suffix: content for suffix, content in unit.files.items()}
                if unit.disassembly is not None:
                    listings[f"{name}.s"] = unit.disassembly.encode()
                for warning in unit.warnings:
                    notes.warn(warning)
                for symbol, usage in unit.usage.items():
                    kernels[symbol] = self.reviewed({**kernels[symbol], **usage}, unit)
        listings |= files
        digests = {name: digest_of(content) for name, content in files.items()}
        facts = self.facts(files) | {"kernels": kernels, "digests": digests}
        return Built(files, facts, listings if emit else {})

    def _unit(self, kernels: Sequence[Any], assemble: Callable[[str], Unit], emit: bool) -> Unit:
        chip, source = self.architecture.name, self.source_of(kernels)

        def make() -> dict[str, bytes]:
            files, *rest = assemble(source)
            return {**files, REPORT: json.dumps(rest).encode()}

        files = dict(remembered(self.executor, lambda: f"{chip} {emit} {source}", make))
        rest = json.loads(files.pop(REPORT))
        return Unit(files, *rest)

    def binaries_of(self, artifact: Artifact, unit: str) -> Mapping[str, bytes]:
        """By suffix, what the unit's emulated text assembles to, where that is always the same."""
        return {}

    def check_binaries(self, artifact: Artifact) -> None:
        units = sorted({kernel["file"] for kernel in artifact.plan.facts["kernels"].values()})
        with Threads(host.cores()) as pool:
            made = list(pool.map(lambda unit: self.binaries_of(artifact, unit), units))
        for unit, binaries in zip(units, made, strict=True):
            for suffix, content in binaries.items():
                if artifact.files[unit + suffix] != content:
                    raise MismatchError(
                        f"{unit}{suffix} is not what the text that is emulated assembles to, so "
                        "the emulator says nothing of it. Compile again with TENSORIZE_NO_CACHE=1, "
                        "and if this remains, report it as a bug."
                    )
