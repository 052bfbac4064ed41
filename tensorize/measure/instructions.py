"""Check instructions through the real pipeline: match, tensorize, build, disassemble and run."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tensorize import executors
from tensorize.compiler import passes
from tensorize.compiler.build import build
from tensorize.compiler.program import Program
from tensorize.emulate.simt.device import KernelFault
from tensorize.graph.policy import Policy
from tensorize.intrin import registry
from tensorize.intrin.instruction import Instruction
from tensorize.kernels.kernel import Kernel
from tensorize.measure.exact_cases import ExactModel, exact_model
from tensorize.measure.inputs import aligned
from tensorize.runtime.artifact import Artifact
from tensorize.runtime.executor import Executor
from tensorize.runtime.gpu.context import StartError
from tensorize.support.errors import MissingToolError, NotEmulatedError, TensorizeError
from tensorize.targets.parse import FAMILIES, parse_target
from tensorize.targets.target import Target

# No right answer is made of these bytes: as a float it is huge, and as an integer beyond any sum.
POISON = 0x7B


@dataclass(frozen=True)
class InstructionCheck:
    name: str
    ok: bool
    # "hardware" or "emulated" if it ran; "compiled" if it only built; "none" if it did not.
    evidence: str
    target: str
    # What went wrong, or was left unchecked.
    detail: str = ""


def verify_instruction(
    record: Instruction, target: Target | None = None, emulate: bool = False
) -> InstructionCheck:
    """Without a target it is built for the host if that has it, else for a chip that does."""
    target = target or _target_for(record)
    model, evidence, note = exact_model(record), "none", ""
    precision = "tf32" if record.a.dtype == "tf32" else "keep"
    faults: list[str] = []
    try:
        program = passes.prepare(model.workload, target, Policy(precision, (), record.name))
        artifact, listings = build(program, {}, emit=True)
        faults += _mapping_faults(record, program)
        if why := artifact.plan.facts.get("source_only"):
            note = f"No binary was read: {why}."
        else:
            evidence = "compiled"
            faults += _listing_faults(record, listings)
        executor = _start(artifact, emulate)
        evidence = executor.evidence
        faults += _run_faults(record, model, executor)
    except MissingToolError:
        raise
    except (TensorizeError, RuntimeError, ValueError) as error:  # TVM raises the last two
        if record in registry.outside() and _lacks_semantics(error):
            evidence = "compiled"
        else:
            faults.append(str(error).strip().partition("\n")[0])
    detail = " ".join(faults) or note
    return InstructionCheck(record.name, not faults, evidence, target.chip.name, detail)


def _lacks_semantics(error: Exception) -> bool:
    is_unsupported = isinstance(error, KernelFault) and error.kind == "unsupported"
    return is_unsupported or isinstance(error, NotEmulatedError)


def _target_for(record: Instruction) -> Target:
    named = (f"{family}:{chip}" for family, x in FAMILIES.items() for chip in x.chips)
    for target in map(parse_target, ["host", *named]):
        if record.needs <= target.chip.features:
            return target
    needs = " and ".join(sorted(record.needs))
    raise TensorizeError(f"No known chip has {needs}, which {record.name} needs. Give --target.")


def _start(artifact: Artifact, emulate: bool) -> Executor:
    try:
        return executors.start(artifact, emulate=emulate)
    except StartError:
        raise
    except TensorizeError:  # the device that is present is of another generation
        return executors.start(artifact, emulate=True)


def _mapping_faults(record: Instruction, program: Program) -> Iterator[str]:
    mappings = [x.mapping for x in program.kernels if isinstance(x, Kernel) and x.mapping]
    used = sum(mapping.instruction == record for mapping in mappings)
    if used != len(program.outputs):
        yield f"Only {used} of {len(program.outputs)} products were mapped on it."


def _listing_faults(record: Instruction, listings: Mapping[str, bytes]) -> Iterator[str]:
    texts = [content.decode() for name, content in listings.items() if name.endswith(".s")]
    if not any(re.search(record.disassembly, text) for text in texts):
        yield f"Nothing in the disassembly matches /{record.disassembly}/."


def _run_faults(record: Instruction, model: ExactModel, executor: Executor) -> Iterator[str]:
    outputs = [aligned(x, x.dtype.name) for x in model.expected.values()]
    for output in outputs:
        output.view(np.uint8).fill(POISON)
    executor.run(list(model.inputs.values()), outputs)
    for (case, wanted), got in zip(model.expected.items(), outputs, strict=True):
        if len(wrong := np.argwhere(got != wanted)):
            at = tuple(map(int, wrong[0]))
            yield (
                f"The {case} product is wrong in {len(wrong)} of {got.size} elements: "
                f"{list(at)} is {got[at]}, not {wanted[at]}."
            )
    # An emulator counts by the names that it knows.
    counts = None if record in registry.outside() else executor.executed
    if counts is not None and not counts.get(record.name):
        yield "The emulator never executed it."
