"""Cases that run a whole launch plan: the catalog's models, and its ordinary programs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tensorize import executors
from tensorize.bundle.data import stand_in
from tensorize.bundle.format import Json
from tensorize.bundle.writer import Writer
from tensorize.compiler.build import build
from tensorize.compiler.code import Configs
from tensorize.compiler.passes import prepare
from tensorize.compiler.program import Program
from tensorize.frontend.workload import Workload
from tensorize.graph.policy import Policy
from tensorize.kernels.kernel import Kernel
from tensorize.measure.inputs import made_up_inputs
from tensorize.measure.reference import reference_answer
from tensorize.runtime.artifact import Artifact, Plan
from tensorize.runtime.cuda.cublas import Gemm
from tensorize.targets.target import Target

PRECISION, TOLERANCE = "fp16", 1e-2
MODEL_SAMPLES, PROGRAM_SAMPLES = 8192, 2048
BASELINE = "--instruction none"


def add_model(
    writer: Writer,
    name: str,
    program: Program,
    configs: Configs,
    others: Mapping[str, Program] | None = None,
    pytorch: str | None = None,
) -> None:
    """Its large weights are replaced by ones that repeat, so the emulator gives the reference.

    `others` are the same model under further flags, by those flags.
    """

    def built(program: Program) -> Artifact:
        # A weight's stand-in must be the same in every build, whatever their order.
        constants = {x: stand_in(y, y.size) for x, y in program.graph.constants.items()}
        graph = replace(program.graph, constants=constants)
        return build(replace(program, graph=graph), configs)[0]

    def weights(program: Program) -> set[int]:
        return {hash(np.asarray(x).tobytes()) for x in program.graph.constants.values()}

    assert all(weights(x) == weights(program) for x in (others or {}).values()), "layouts differ"
    artifact = built(program)
    inputs = list(_inputs(artifact.plan).values())
    results = [np.empty(spec.shape, spec.dtype) for spec in artifact.plan.outputs]
    executors.start(artifact, emulate=True).run(inputs, results)
    outputs = [_sampled(writer, result, MODEL_SAMPLES) for result in results]
    variants = [writer.whole(artifact)]
    variants += [writer.whole(built(x)) | {"label": flags} for flags, x in (others or {}).items()]
    more = {"macs": _macs(program)} | ({"pytorch_model": pytorch} if pytorch else {})
    writer.case(name, "emulator", inputs, outputs, variants, timed=True, **more)


def add_comparison(
    writer: Writer, workload: Workload, target: Target, configs: Configs, has_baseline: bool = True
) -> None:
    """The workload as `compile` builds it, and then with tensorization turned off.

    Without that baseline, a lone product is timed beside cuBLAS's, with all its launches.
    """
    program = prepare(workload, target, Policy(PRECISION))
    ours, _ = build(program, configs)
    variants, more = [writer.whole(ours)], dict[str, Any]()
    if has_baseline:
        plain, _ = build(prepare(workload, target, Policy(PRECISION, instruction="none")), {})
        variants.append(writer.whole(plain) | {"label": BASELINE})
        more["instructions"] = list(ours.plan.instructions)
    elif "cublas" in target.peers:
        more["gemm"] = _lone_product(program)
    inputs = _inputs(ours.plan)
    answer = reference_answer(workload, inputs)
    results = (answer.outputs[spec.name].astype(spec.dtype) for spec in ours.plan.outputs)
    outputs = [_sampled(writer, result, PROGRAM_SAMPLES) for result in results]
    given = list(inputs.values())
    writer.case(
        workload.name,
        answer.reference,
        given,
        outputs,
        variants,
        timed=True,
        macs=_macs(program),
        **more,
    )


def _lone_product(program: Program) -> Gemm | None:
    decisions = [x.decision for stage in program.graph.stages for x in stage.products if x.decision]
    if len(decisions) != 1 or program.inputs[0].dtype != "float16":
        return None
    roles, is_narrow = decisions[0].roles, program.outputs[0].dtype == "float16"
    return Gemm(roles.batches, *roles.shape, "float16" + "_to_float16" * is_narrow)


def _inputs(plan: Plan) -> dict[str, np.ndarray]:
    made_up = made_up_inputs(plan.inputs).items()
    return {name: stand_in(array, at) for at, (name, array) in enumerate(made_up)}


def _sampled(writer: Writer, result: np.ndarray, most: int) -> Json:
    values = result.reshape(-1)
    assert np.isfinite(values).all(), "the stand-ins overflow, so nothing is checked"
    at = np.sort(np.random.default_rng(0).choice(values.size, min(most, values.size), False))
    sizes = (values.dtype.name, values.nbytes, values.size, at, values[at])
    return writer.output(*sizes, of_scale=TOLERANCE if "float" in values.dtype.name else 0)


def _macs(program: Program) -> int:
    return sum(y.roles.macs for x in program.kernels if isinstance(x, Kernel) for y in x.mappings)
