"""What `bundle pack` does."""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensorize.bundle import fused, models, suite
from tensorize.bundle.attention import attention_workloads
from tensorize.bundle.candidates import choose_candidates
from tensorize.bundle.contractions import Contraction, add_contractions
from tensorize.bundle.writer import Writer
from tensorize.compiler.code import Configs
from tensorize.compiler.passes import prepare
from tensorize.compiler.program import Program
from tensorize.frontend.load import load_workload, load_workloads
from tensorize.frontend.workload import Workload
from tensorize.graph.policy import Policy
from tensorize.kernels.kernel import Kernel
from tensorize.search.extract import extract
from tensorize.search.records.database import Database, best_configs
from tensorize.search.records.record import HARDWARE, Record, standing
from tensorize.search.task import Task
from tensorize.support.errors import MissingToolError, TensorizeError
from tensorize.support.files import replacing
from tensorize.targets.parse import parse_target
from tensorize.targets.target import Target

Tell = Callable[[str], None]


def pack(
    workload: Any,
    output: Path,
    target: str,
    *,
    candidates: int,
    seed: int = 0,
    db: Path | None = None,
    policy: Policy | None = None,
    tell: Tell = lambda message: None,
    **loading: Any,
) -> dict[str, Any]:
    """Candidates for the workload's contractions, and what `bundle pack --json` says of them."""
    chosen, database = _gpu_target(target), _known(db)
    members = load_workloads(workload, fixed=True, **loading)
    programs = {x.name: prepare(x, chosen, policy or Policy()) for x in members}
    contractions = _with_candidates(programs, database, candidates, seed)
    if not contractions:
        raise TensorizeError(
            f"{members[0].name} has no contraction to measure. `tensorize check` shows what it has."
        )
    with _writing(output, chosen) as writer:
        tell(f"Compiling {sum(len(x.configs) for x in contractions)} kernels")
        add_contractions(writer, chosen, contractions)
    return _describe(output, chosen, writer)


def pack_all(
    output: Path,
    target: str,
    *,
    candidates: int,
    seed: int = 0,
    db: Path | None = None,
    tell: Tell = lambda message: None,
) -> dict[str, Any]:
    """Every check and benchmark. The candidates go to the benchmarks' products."""
    chosen, database = _gpu_target(target), _known(db)
    with _writing(output, chosen) as writer:
        configs = best_configs(db, chosen.chip.identity) if database else {}

        def compare(workloads: Iterable[Workload], has_baseline: bool = True) -> None:
            for workload in workloads:
                tell(f"Compiling {workload.name}")
                try:
                    models.add_comparison(writer, workload, chosen, configs, has_baseline)
                except MissingToolError:
                    raise
                except TensorizeError as error:
                    tell(f"warning: {workload.name} is left out: {str(error).rstrip('.')}")

        def time(programs: Mapping[str, Program], layers: Mapping[str, Any], count: int) -> None:
            products = [
                replace(x, after_cublas=fused.second_kernel(writer, chosen, *layers[x.name][:2]))
                if x.name in layers
                else x
                for x in _with_candidates(programs, database, count, seed)
            ]
            tell(f"Compiling {sum(len(x.configs) for x in products)} matrix products")
            add_contractions(writer, chosen, products)

        # The most telling come first: whether each family is right, then what takes most time.
        add_contractions(writer, chosen, list(suite.loop_checks(chosen)))
        compare(suite.operator_workloads(), has_baseline=False)
        compare(attention_workloads())
        layers = {
            "gelu/m{}_n{}_k{}".format(*x): x for x in fused.SHAPES if "cublas" in chosen.peers
        }
        fused_layers = {name: fused.fused_program(chosen, *x) for name, x in layers.items()}
        time(suite.square_programs(chosen) | fused_layers, layers, candidates // 2)
        for name in suite.MODELS:
            tell(f"Compiling and emulating {name}")
            _add_model(writer, name, chosen, configs)
        tell(f"Compiling checks of {len(chosen.chip.instructions)} instructions")
        suite.add_recordings(writer, chosen)
        suite.add_further_checks(writer, chosen)
        add_contractions(writer, chosen, list(suite.instruction_checks(chosen)))
        shapes = load_workloads(suite.SHAPES, dtype="float16")
        programs = {x.name: prepare(x, chosen, Policy()) for x in shapes}
        compare([x for x in shapes if len(programs[x.name].kernels) > 1], has_baseline=False)
        singles = {name: x for name, x in programs.items() if len(x.kernels) == 1}
        time(singles, {}, candidates - candidates // 2)
        compare(load_workloads(suite.PROGRAMS))
    return _describe(output, chosen, writer)


def _add_model(writer: Writer, name: str, target: Target, configs: Configs) -> None:
    """On a chip with two families of instruction, it is also timed on each alone."""
    workload, policy = load_workload(name), Policy(models.PRECISION)
    families = [*(x.family for x in target.chip.on_request[:1]), target.chip.instructions[0].family]
    others = {
        f"--instruction {x}": prepare(workload, target, replace(policy, instruction=x))
        for x in (families if len(families) > 1 else ())
    }
    program, peer = prepare(workload, target, policy), name if "pytorch" in target.peers else None
    models.add_model(writer, f"model/{name}", program, configs, others, peer)


def _known(db: Path | None) -> Database | None:
    """Before the first import there is no database yet."""
    return Database(db) if db is None or db.expanduser().exists() else None


def _gpu_target(target: str) -> Target:
    chosen = parse_target(target)
    if chosen.device is None:
        raise TensorizeError(
            f"Bundles are for GPUs, and {target} is not one. Give the GPU's chip, as in --target "
            "cuda:sm_80, rocm:gfx942 or intel:pvc; `tensorize tune` measures a CPU directly."
        )
    return chosen


def _with_candidates(
    programs: Mapping[str, Program], database: Database | None, count: int, seed: int
) -> list[Contraction]:
    forms = extract(list(programs.values()))
    owners = {id(kernel): name for name, x in programs.items() for kernel in x.kernels}
    estimates: dict[Task, list[Record]] = {task: [] for task in forms}
    for task, (form, *_) in forms.items():
        chip = form.program.target.chip.identity
        for record in standing(database.records(chip, task.key)) if database else ():
            if not task.applies(record.config):
                continue
            if record.evidence == HARDWARE:
                task.remember(record)
            else:
                estimates[task].append(record)
    contractions: list[Contraction] = []
    names = set()
    for task, configs in choose_candidates(estimates, count, seed).items():
        program = forms[task][0].program
        (kernel,) = program.kernels
        assert isinstance(kernel, Kernel)
        name = owners[id(kernel)] if len(programs) > 1 else kernel.stages[0].source
        name += f" ({len(contractions)})" if name in names else ""
        names.add(name)
        # The best so far is timed again, so that the table shows where tuning stands.
        best = [task.ranking[0].config] if task.best_ratio < 1 else []
        every = [task.default, *best, *configs]
        contractions.append(Contraction(name, kernel, every, program.graph.constants))
    return contractions


@contextmanager
def _writing(output: Path, target: Target) -> Iterator[Writer]:
    # Lower levels give up their search before they find a tensor's period.
    with (
        replacing(output) as partial,
        zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=9) as archive,
    ):
        writer = Writer(archive)
        yield writer
        writer.finish(target.chip, target.executor)


def _describe(output: Path, target: Target, writer: Writer) -> dict[str, Any]:
    return {
        "bundle": str(output),
        "target": target.chip.name,
        "cases": len(writer.cases),
        "candidates": sum(len(case["variants"]) - 1 for case in writer.cases if case["key"]),
        "bytes": output.stat().st_size,
    }
