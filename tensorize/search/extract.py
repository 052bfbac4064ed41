"""From programs to tuning tasks: one for each distinct contraction key."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tvm.ir import Call

from tensorize.compiler.flow import Schedule
from tensorize.compiler.program import Program
from tensorize.graph.ir import Graph, Opaque
from tensorize.graph.mapping import Mapping
from tensorize.kernels.kernel import Kernel
from tensorize.kernels.key import Signature, contraction_key
from tensorize.kernels.sized import at_typical_sizes
from tensorize.search.task import Task
from tensorize.sizes.tensors import TensorSpec
from tensorize.tir.expressions import Buffer, call_name, collect, dtype_of, loads_in, shape_of


@dataclass(eq=False)
class Form:
    """One of the kernels that share a key, which differ in their epilogues, as a program."""

    program: Program
    model_bytes: int
    uses: int = 0


def key_of_kernel(kernel: Kernel | Opaque) -> str | None:
    leader = kernel.leader if isinstance(kernel, Kernel) else None
    return contraction_key(leader) if leader and leader.mapping else None


def weight_bytes(program: Program) -> int:
    return sum(array.nbytes for array in program.graph.constants.values())


def extract(programs: Sequence[Program]) -> dict[Task, list[Form]]:
    """Each task's forms, the most used first."""
    tasks: dict[str, Task] = {}
    forms: dict[str, dict[Signature, Form]] = {}
    for program in programs:
        model_bytes = weight_bytes(program)
        for kernel in (x.leader for x in program.kernels if isinstance(x, Kernel)):
            if not (kernel.mapping and kernel.mapping.roles.macs):
                continue
            key, kernel = contraction_key(kernel), at_typical_sizes(kernel)
            assert kernel.mapping
            if key not in tasks:
                tasks[key], forms[key] = _task(key, program, kernel, kernel.mapping), {}
            tasks[key].uses += 1
            form = Form(_alone(program, kernel), model_bytes)
            forms[key].setdefault(Signature(kernel), form).uses += 1
    return {
        task: sorted(forms[key].values(), key=lambda form: -form.uses)
        for key, task in tasks.items()
    }


def _task(key: str, program: Program, kernel: Kernel, mapping: Mapping) -> Task:
    return Task(
        key,
        program.target.space(kernel),
        mapping.issued_macs,
        uses=0,
        name=kernel.stages[-1].source,
        instruction=mapping.instruction.name if mapping.instruction else "",
    )


def value_type(buffer: Buffer, kernel: Kernel) -> str:
    """What the elements mean, where they are stored as unsigned integers."""
    if dtype_of(buffer) == "uint16":
        return "bfloat16"
    for call in collect([x for stage in kernel.stages for x in stage.expressions], Call):
        is_float8 = call_name(call) == "reinterpret" and dtype_of(call).startswith("float8")
        if is_float8 and any(read.source.same_as(buffer) for read in loads_in(call.args[0])):
            return dtype_of(call) if dtype_of(buffer) == "uint8" else dtype_of(buffer)
    return dtype_of(buffer)


def _alone(program: Program, kernel: Kernel) -> Program:
    def named(buffers: Iterable[Buffer], prefix: str) -> dict[str, Buffer]:
        return {f"{prefix}{at}": buffer for at, buffer in enumerate(buffers)}

    def specs(buffers: dict[str, Buffer]) -> tuple[TensorSpec, ...]:
        types = [value_type(b, kernel) for b in buffers.values()]
        return tuple(map(TensorSpec, buffers, map(shape_of, buffers.values()), types))

    known, written = program.graph.constants, {stage.output for stage in kernel.stages}
    constants = {b: known[b] for b in kernel.parameters if b in known}
    inputs = named((b for b in kernel.parameters if b not in known and b not in written), "in")
    outputs = named((b for b in kernel.parameters if b in written), "out")
    graph = Graph(inputs, outputs, constants, list(kernel.stages))
    return Program(program.target, graph, Schedule([kernel]), specs(inputs), specs(outputs))
