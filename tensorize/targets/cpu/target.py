"""A CPU as a target: its kernels, and the library that they are linked into."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from tensorize.frontend.actions import Scan
from tensorize.graph.ir import Opaque
from tensorize.intrin import registry
from tensorize.kernels.attention import Attention, Instructions
from tensorize.kernels.cpu import loops
from tensorize.kernels.cpu.attention.kernel import attention_kernel
from tensorize.kernels.cpu.attention.plan import plan_for, preferred
from tensorize.kernels.cpu.blocks.kernel import BlockKernel
from tensorize.kernels.cpu.blocks.space import BlockSpace
from tensorize.kernels.cpu.machine import Machine
from tensorize.kernels.cpu.problem import Problem
from tensorize.kernels.cpu.space import CpuSpace
from tensorize.kernels.cpu.tiled import TiledKernel
from tensorize.kernels.cpu.varying import tiling_of
from tensorize.kernels.cpu.vectors import INSTRUCTION_ATTRIBUTE, NEEDS
from tensorize.kernels.cpu.winograd import space as winograd
from tensorize.kernels.float8 import without_float8
from tensorize.kernels.kernel import Code, Config, Kernel, Space
from tensorize.rules.blocks import InBlocks
from tensorize.rules.chip import Chip
from tensorize.rules.winograd.choice import Winograd
from tensorize.runtime.cpu import LIBRARY
from tensorize.runtime.steps import Step
from tensorize.support import host
from tensorize.support.errors import TensorizeError
from tensorize.support.interrupts import Threads
from tensorize.support.remembered import remembered
from tensorize.support.scratch import scratch_folder
from tensorize.targets.cpu import rounding
from tensorize.targets.cpu.entry import entry_source
from tensorize.targets.cpu.independent import with_vector_loops
from tensorize.targets.cpu.lowering import to_llvm
from tensorize.targets.roofline import Core
from tensorize.targets.target import Built, Target
from tensorize.tir.dtypes import types_in
from tensorize.tir.expressions import call_name, collect
from tensorize.workarounds.inlined_lets import without_lets_of_bfloat16
from tensorize.workarounds.llvm_output import object_code
from tensorize.workarounds.llvm_process import LlvmFailure, run_llvm
from tensorize.workarounds.nan import keep_nan
from tensorize.workarounds.values import safe_to_simplify

# Only a kernel that is built on one of these may use it, so that the rest runs on more chips.
SPECIAL_FEATURES = {"avxvnni", "avx512vnni", "avx512bf16", "amx-tile", "amx-bf16", "amx-int8"}
SPECIAL_FEATURES |= {"amx-fp16", "amx-fp8"}
SPECIAL_FEATURES |= set(host.ARM_FEATURES.values()) - {"neon"}
LINK = ["-lm", "-O1", "-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic", "-s", "-o", LIBRARY]
# Marks an opaque function, with the name that the user knows.
SOURCE = "tensorize.source"
# Any of its runtime's functions but those for errors, threads and memory, which ours provides.
_CALLS_TVM = re.compile(rb"@_*TVM(?!FFIErrorSet|Backend(ParallelLaunch|(Alloc|Free)Workspace))")


@dataclass(frozen=True)
class CpuTarget(Target):
    chip: Chip
    architecture: str
    machine: Machine
    executor = "cpu"

    @property
    def roofline(self) -> Core:
        return Core(self.machine.vector_bytes)

    @property
    def is_native(self) -> bool:
        return self.architecture == host.architecture()

    def space(self, kernel: Kernel) -> Space:
        if isinstance(kernel.mapping, InBlocks):
            return BlockSpace(kernel.mapping, self.machine)
        if isinstance(kernel.mapping, Winograd):
            return winograd.WinogradSpace(kernel, self.machine)
        return CpuSpace(Problem(kernel, self.machine))

    def generate(self, kernel: Kernel, config: Config | None) -> Code:
        code = self._generate(kernel, config)
        if not any("float8" in x for x in types_in([x.expressions for x in kernel.stages])):
            return code
        return replace(code, function=code.function.with_body(without_float8(code.function.body)))

    def _generate(self, kernel: Kernel, config: Config | None) -> Code:
        if config is None:
            return loops.generate(kernel, self.machine)
        if isinstance(mapping := kernel.leader.mapping, InBlocks):
            return BlockKernel(kernel, BlockSpace(mapping, self.machine).plan(config)).generate()
        return self._contraction(kernel, config)

    def _contraction(self, kernel: Kernel, config: Config) -> Code:
        if isinstance(kernel.mapping, Winograd):
            return winograd.generate(kernel, self.machine, config)
        return TiledKernel(tiling_of(kernel, self.machine, config)).generate()

    def attention_instructions(self, attention: Attention) -> Instructions | None:
        records = preferred(attention, self.machine, self.chip.instructions)
        return records if plan_for(replace(attention, instructions=records), self.machine) else None

    def generate_attention(self, attention: Attention) -> Code:
        parts = attention.q, attention.k, attention.v, attention.score, attention.result
        _refuse_fp8(list(parts), "Attention")
        plan = plan_for(attention, self.machine)
        assert plan is not None
        return attention_kernel(plan)

    def flushing(self, code: Code) -> Code:
        if rounding.FEATURE not in self.chip.features:
            return code
        return replace(code, function=rounding.with_flushing_casts(code.function))

    def generate_opaque(self, node: Opaque) -> Code:
        _refuse_fp8(list(node.function.params), node.source)
        loops_in_it = collect(node.function.body, tirx.For)
        if any(loop.kind == tirx.ForKind.THREAD_BINDING for loop in loops_in_it):
            raise TensorizeError(
                f"{node.source} is scheduled for a GPU, and {self.chip.name} is a CPU. "
                "Give the function as it was before scheduling."
            )
        function = with_vector_loops(node.function, self.machine.lanes)
        return Code(function.with_attr(SOURCE, node.source), tuple(range(len(node.arguments))))

    def generate_routine(self, function: Any, scan: Scan | None) -> Code:
        return loops.routine(function)

    def build(self, functions: Mapping[str, Any], steps: Sequence[Step], emit: bool) -> Built:
        used = {
            name: str(function.attrs[INSTRUCTION_ATTRIBUTE])
            for name, function in functions.items()
            if INSTRUCTION_ATTRIBUTE in function.attrs
        }
        common = self.chip.features - SPECIAL_FEATURES - registry.further_features()
        needs = {name: common | registry.instruction(x).needs for name, x in used.items()}
        opaque = {name: x for name, x in functions.items() if SOURCE in x.attrs}
        # LLVM aborts on an intrinsic that lacks its feature, and these do not say which they need.
        by_hand = {x: f for x, f in opaque.items() if x not in used and _calls_llvm(f)}
        needs |= dict.fromkeys(by_hand, self.chip.features)
        # These may call one that the chip lacks, or that their record does not ask for. One
        # kernel answers for a record.
        outside = {record.name for record in registry.outside()}
        samples = {name: x for x, name in used.items() if name in outside}
        doubtful = {x: f"The function of {f.attrs[SOURCE]}" for x, f in by_hand.items()}
        doubtful |= {x: f"The code of {name}" for name, x in samples.items()}
        # A function may hold several instructions, and `used` names only one.
        several = {x: f.attrs[NEEDS] for x, f in functions.items() if NEEDS in f.attrs}
        needs |= {x: needs.get(x, common).union(more) for x, more in several.items()}
        files = {"entry.c": entry_source(opaque).encode()}
        with scratch_folder() as folder:

            def compile_one(symbol: str) -> None:
                function, target = functions[symbol], self.tvm_target(needs.get(symbol, common))
                make = partial(self._compiled, function, symbol, target, doubtful.get(symbol), emit)
                source = partial(_spelt, function, symbol, target, emit)
                for suffix, content in remembered(self.architecture, source, make).items():
                    (folder / f"{symbol}.{suffix}").write_bytes(content)

            with Threads(host.cores()) as pool:  # TVM and LLVM release the interpreter
                list(pool.map(compile_one, doubtful))
                list(pool.map(compile_one, [x for x in functions if x not in doubtful]))
            listings = {path.name: path.read_bytes() for path in folder.iterdir()} if emit else {}
            files |= {path.name: path.read_bytes() for path in sorted(folder.glob("*.ll"))}
            (folder / "entry.c").write_bytes(files["entry.c"])
            if library := self._link(folder, ["entry.c", *(f"{x}.o" for x in sorted(functions))]):
                files[LIBRARY] = library
        facts: dict[str, Any] = {
            "architecture": self.architecture,
            "features": sorted(common.union(*needs.values())),
            "instructions": used,
            "needs_tvm": any(_CALLS_TVM.search(files[f"{x}.ll"]) for x in opaque),
        }
        if any(map(_loops_on_data, opaque.values())):
            facts["loops_on_data"] = True
        return Built(files, facts, listings)

    def _compiled(
        self, function: Any, symbol: str, target: Any, doubt: str | None, emit: bool
    ) -> dict[str, bytes]:
        """By suffix. `doubt` names what may end LLVM's process."""
        module = (_build_opaque if SOURCE in function.attrs else to_llvm)(function, symbol, target)
        text = module.inspect_source("ll")
        code = self._object_code_apart(text, target, doubt) if doubt else object_code(module)
        listing = {"s": module.inspect_source("asm").encode()} if emit else {}
        return {"ll": text.encode(), "o": code, **listing}

    def _object_code_apart(self, text: str, target: Any, owner: str) -> bytes:
        try:
            return run_llvm("object", text, json.loads(str(target)))["o"]
        except LlvmFailure as error:
            raise TensorizeError(
                f"{owner} has an instruction that LLVM cannot build for {self.chip.name} "
                f"({error}). Choose a target that has it, and name its features in a record's "
                "`needs`."
            ) from None

    def _link(self, folder: Path, inputs: Sequence[str]) -> bytes | None:
        if not self.is_native:
            return None  # the IR alone serves the emulator
        host.compile_c("link the model", *inputs, *LINK, folder=folder)
        return (folder / LIBRARY).read_bytes()

    def tvm_target(self, features: frozenset[str]) -> Any:
        """By feature bits alone: a virtual machine may lack some that its name implies."""
        return tvm.target.Target(
            {
                "kind": "llvm",
                "mtriple": f"{self.architecture}-linux-gnu",
                "mcpu": "x86-64" if self.architecture == "x86_64" else "generic",
                "mattr": [f"+{feature}" for feature in sorted(features)],
            }
        )


def _spelt(function: Any, *settings: Any) -> str:
    return " ".join([tvm.ir.save_json(function), *map(str, settings)])


def _build_opaque(function: Any, symbol: str, target: Any) -> Any:
    """Through TVM's own pipeline, to a packed function, which `entry_source` adapts."""
    function = function.with_body(without_lets_of_bfloat16(keep_nan(function.body)))
    function = safe_to_simplify(function, for_llvm=True)
    try:
        return tirx.build(function.with_attr("global_symbol", symbol), target)
    except (RuntimeError, ValueError, TypeError) as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[-1]
        raise TensorizeError(
            f"TVM cannot build the function of {function.attrs[SOURCE]}: {cause}. "
            "Write it as loop nests that each define a whole tensor."
        ) from error


def _loops_on_data(function: Any) -> bool:
    """Then one run says nothing of how long the next will take."""
    extents = [loop.extent for loop in collect(function.body, tirx.For)]
    has_while = bool(collect(function.body, tirx.While))
    return has_while or not all(isinstance(x, tirx.IntImm) for x in extents)


def _calls_llvm(function: Any) -> bool:
    """As one does that was tensorized by hand."""
    marks = [call_name(x) or "" for x in collect(function.body, tvm.ir.Call)]
    marks += [str(x.attr_key) for x in collect(function.body, tirx.AttrStmt)]
    return any("llvm" in mark for mark in marks)


def _refuse_fp8(expressions: list[Any], source: str) -> None:
    if any(dtype.startswith("float8") for dtype in types_in(expressions)):
        raise TensorizeError(
            f"{source} uses an 8-bit float type, which CPU targets do not support. "
            "Convert those tensors to float16, or choose a GPU target."
        )
