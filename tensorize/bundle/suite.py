"""Every check and benchmark that needs a GPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from tvm import tirx

from tensorize.bundle import ring
from tensorize.bundle.contractions import Contraction
from tensorize.bundle.recordings import NAME, Probe, source_of
from tensorize.bundle.writer import Writer
from tensorize.compiler.build import build
from tensorize.compiler.passes import prepare
from tensorize.compiler.program import Program
from tensorize.emulate.simt import cuda
from tensorize.frontend.load import load_workload
from tensorize.frontend.workload import Workload
from tensorize.graph.ir import Combiner, Origin, Reduction, Stage
from tensorize.graph.mapping import Mapping, Roles
from tensorize.graph.policy import Policy
from tensorize.intrin.instruction import Form, Instruction
from tensorize.intrin.registry import available
from tensorize.kernels.kernel import Kernel
from tensorize.measure.exact_cases import exact_model
from tensorize.runtime.steps import Place, Step
from tensorize.targets.simt.target import GpuTarget
from tensorize.targets.target import Target
from tensorize.tir.expressions import Axis, cast, load, new_buffer
from tensorize.tir.storage import loaded, storage_type
from tensorize.workloads import operators

MODELS = ("minilm", "resnet50")
PROGRAMS, SHAPES = "programs", "gemm20"
# m, n and k, and the order in memory of the axes of A and of B.
PRODUCTS = {
    "aligned": ((64, 64, 256), "mk", "nk"),
    "ragged": ((67, 35, 101), "mk", "kn"),
    "transposed": ((48, 80, 128), "km", "kn"),
}
# The side of a square product, its type, and the precision to ask for.
SQUARES = (
    *((side, "float16", "keep") for side in (1024, 2048, 4096)),
    *((4096, "bfloat16", "keep"), (4096, "int8", "keep"), (4096, "float32", "tf32")),
)


def add_recordings(writer: Writer, target: Target) -> None:
    """For each instruction that has a probe."""
    probes = [Probe(x.name) for x in target.chip.instructions if NAME.fullmatch(x.name)]
    if not probes:
        return
    assert isinstance(target, GpuTarget)
    unit = target.assembler(emit=False)(source_of(probes))
    files = {f"probes{suffix}": content for suffix, content in unit.files.items()}
    launch = {"file": "probes", "grid": [1, 1, 1], "block": [32, 1, 1], "shared_bytes": 0}
    facts = target.facts(files) | {"kernels": {probe.symbol: launch for probe in probes}}
    code, program = writer.code(facts, files), cuda.load(facts, files, "probes")
    for probe in probes:
        inputs = probe.inputs()
        result = probe.emulate(program, inputs)
        places = [Place("input", at, x.nbytes) for at, x in enumerate(inputs)]
        step = Step(probe.symbol, (*places, Place("output", 0, result.nbytes)), probe.name)
        sizes = (probe.dtype, result.nbytes, result.size, np.arange(result.size), result)
        writer.case(
            f"instruction/{probe.name}/alone",
            "emulator",
            inputs,
            [writer.output(*sizes, of_scale=probe.tolerance)],
            [writer.variant(code, [step], np.zeros(0, np.uint8), 0)],
            instruction=probe.name,
        )


def add_further_checks(writer: Writer, target: Target) -> None:
    """Of each block-scaled and sparse instruction, with the kernels that pack its operands."""
    forms = Form.SCALED, Form.SPARSE
    for record in (x for form in forms for x in available(target.chip.features, form)):
        model, name = exact_model(record), f"instruction/{record.name}/all"
        artifact, _ = build(prepare(model.workload, target, Policy(instruction=record.name)), {})
        outputs = []
        for values in (x.ravel() for x in model.expected.values()):
            at = np.arange(0, values.size, 7)
            outputs.append(
                writer.output(values.dtype.name, values.nbytes, values.size, at, values[at])
            )
        given, variants = list(model.inputs.values()), [writer.whole(artifact)]
        writer.case(name, "numpy", given, outputs, variants, instruction=record.name)


def instruction_checks(target: Target) -> Iterator[Contraction]:
    for instruction in (*target.chip.instructions, *target.chip.on_request):
        products = ring.products_for(instruction) if instruction.on_request else PRODUCTS
        for label, form in products.items():
            kernel, name = _product(instruction, *form), f"instruction/{instruction.name}/{label}"
            yield Contraction(name, kernel, [target.space(kernel).default], timed=False)


def loop_checks(target: Target) -> Iterator[Contraction]:
    if target.chip.on_request:
        yield from ring.loop_checks(target)


def operator_workloads() -> Iterator[Workload]:
    for name, make in operators.CASES.items():
        yield replace(load_workload(make()), name=f"kernel/{name}")


def _product(instruction: Instruction, shape: tuple[int, ...], *orders: Sequence[str]) -> Kernel:
    """Built directly, since no front end can spell every instruction's types."""
    axes = {name: Axis.new(name, extent) for name, extent in zip("mnk", shape, strict=True)}
    types = [x.staged_dtype for x in (instruction.a, instruction.b, instruction.c)]
    a, b, c = (
        load(
            new_buffer([axes[row].extent * axes[column].extent], storage_type(dtype), name),
            [axes[row].var * axes[column].extent + axes[column].var],
        )
        for name, dtype, (row, column) in zip("ABC", types, (*orders, "mn"), strict=True)
    )
    term = tirx.Mul(cast(types[2], loaded(a, types[0])), cast(types[2], loaded(b, types[1])))
    total = tirx.Var("total", types[2])
    reduction = Reduction(Combiner.SUM, (axes["k"],), term, total, Origin("product"))
    stage = Stage(c.source, tuple(c.indices), (axes["m"], axes["n"]), total, "product", reduction)
    mapping = Mapping(Roles((), (axes["m"],), (axes["n"],), (axes["k"],)), instruction)
    return Kernel((stage,), (a.source, b.source, c.source), frozenset(), mapping)


def square_programs(target: Target) -> dict[str, Program]:
    programs = {}
    for side, dtype, precision in SQUARES:
        workload = load_workload("mk,nk->mn", sizes=dict.fromkeys("mnk", side), dtype=dtype)
        name = f"gemm/{side}_{dtype if precision == 'keep' else precision}"
        programs[name] = prepare(workload, target, Policy(precision))
    return programs
