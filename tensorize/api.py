"""The public functions. Each loads the compiler only when it needs it."""

from __future__ import annotations

import functools
import os
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from tensorize.executors import load, model_of
from tensorize.frontend.folder import DECODER_ENTRY, Folder, as_folder, read_folder, user_path
from tensorize.frontend.torch import traced_if_pytorch
from tensorize.graph.policy import Policy
from tensorize.reuse.store import reused
from tensorize.runtime.archive import entry_names, is_artifact
from tensorize.runtime.artifact import Artifact
from tensorize.runtime.model import Model, artifact_of, save_models, sources_of
from tensorize.search.records.database import best_configs, path_of
from tensorize.support import notes
from tensorize.support.errors import TensorizeError
from tensorize.support.files import check_not_read, write_files
from tensorize.support.interrupts import interruptible
from tensorize.support.scratch import explaining_full_disks

if TYPE_CHECKING:
    from tensorize.compiler.code import Configs
    from tensorize.decoding.decoder import Decoder
    from tensorize.emulate.simt.cuda.standalone import PtxRun
    from tensorize.frontend.options import Assignments
    from tensorize.measure.verification import Verification
    from tensorize.report.profile import Profile
    from tensorize.report.report import Report
    from tensorize.search.result import Tuning


Function = TypeVar("Function", bound=Callable[..., Any])


def _tracing(function: Function) -> Function:
    """Takes `example_inputs`. It traces in the caller's thread, whose autocast PyTorch follows."""

    @functools.wraps(function)
    def call(workload: Any, *arguments: Any, example_inputs: Any = None, **options: Any) -> Any:
        return function(traced_if_pytorch(workload, example_inputs), *arguments, **options)

    return cast(Function, call)


@_tracing
@interruptible
def check(
    workload: Any,
    target: Any = "host",
    *,
    db: str | Path | None = None,
    shapes: Assignments | None = None,
    sizes: Assignments | None = None,
    dtype: Any = None,
    precision: str = "keep",
    keep_precision: str | Iterable[str] | None = None,
    instruction: str | None = None,
    weights: str | None = None,
    example_inputs: Any = None,
) -> Report:
    """Report which contractions map on the target's instructions, and why the rest do not."""
    from tensorize.report.analysis import check_targets

    policy = Policy.parse(precision, keep_precision, instruction, weights)
    options = {"shapes": shapes, "sizes": sizes, "dtype": dtype}
    records = functools.partial(best_configs, db)
    return check_targets(workload, [target], policy, records, **options)[0]


@_tracing
@interruptible
@explaining_full_disks()
def compile(
    workload: Any,
    target: Any = "host",
    *,
    db: str | Path | None = None,
    shapes: Assignments | None = None,
    sizes: Assignments | None = None,
    dtype: Any = None,
    precision: str = "keep",
    keep_precision: str | Iterable[str] | None = None,
    instruction: str | None = None,
    weights: str | None = None,
    example_inputs: Any = None,
    emit: str | Path | None = None,
    threads: int | None = None,
    emulate: bool = False,
) -> Model:
    """Compile with the database's best configurations, and with defaults where it has none."""
    policy = Policy.parse(precision, keep_precision, instruction, weights)
    options = {"shapes": shapes, "sizes": sizes, "dtype": dtype}

    def sources() -> tuple[Path, ...]:
        return *taken.files, path_of(db)

    def compiler(records: Callable[[str], Configs]) -> Artifact:
        from tensorize.compiler.build import build
        from tensorize.compiler.passes import prepare
        from tensorize.frontend.load import load_workload
        from tensorize.targets.parse import parse_target

        chosen = parse_target(target)
        configs = records(chosen.chip.identity)
        loaded = load_workload(workload, **options)
        configs = ChainMap(dict(loaded.configs), configs)  # type: ignore[arg-type]
        program = prepare(loaded, chosen, policy, configs)
        artifact, listings = build(program, configs, emit is not None)
        if emit is not None:
            check_not_read([Path(emit, name) for name in listings], sources())
            write_files(emit, listings)
        return artifact

    workload = as_folder(workload) or workload
    with notes.taking() as taken:
        if emit is None:
            artifact = reused(workload, (target, asdict(policy), options), db, compiler)
        else:
            artifact = compiler(functools.partial(best_configs, db))
    return model_of(artifact, threads, emulate, sources=sources())


def decoder(
    model: Any,
    target: Any = None,
    *,
    context: int | None = None,
    threads: int | None = None,
    emulate: bool = False,
    **options: Any,
) -> Decoder:
    """A language model: from its folder, an ONNX file in that, or its artifact.

    `context` is the most tokens that a sequence may hold. The options are those of `compile`.
    """
    from tensorize.decoding.decoder import Decoder, is_decoder
    from tensorize.decoding.sampling import check_count

    check_count("--context", context, 1)
    if not isinstance(model, str | os.PathLike | Folder):
        raise TensorizeError(f"A {type(model).__name__} is no language model. Give its folder.")
    if options.get("shapes"):
        raise TensorizeError("A decoder takes prompts of any length. Remove --shape.")
    if isinstance(model, Folder) or not is_artifact(path := user_path(model)):
        folder = model if isinstance(model, Folder) else read_folder(path)
        compiled = compile(folder, target or "host", threads=threads, emulate=emulate, **options)
        return Decoder(compiled, str(folder.path), context)
    for name, value in {"target": target, **options}.items():
        if value not in (None, "keep", [], ()):
            raise TensorizeError(
                f"--{name.replace('_', '-')} does not apply to {model}, which is compiled already. "
                "Remove it, or name the model's folder in place of the artifact."
            )
    entry = DECODER_ENTRY if DECODER_ENTRY in entry_names(path) else None
    if not is_decoder(loaded := load(path, entry=entry, threads=threads, emulate=emulate)):
        raise TensorizeError(
            f"{model} was not compiled as a language model. Compile the folder that holds the ONNX "
            "file and tokenizer.json, with no --shape."
        )
    return Decoder(loaded, str(model), context)


@_tracing
@explaining_full_disks()
def tune(
    workload: Any,
    target: Any = "host",
    *,
    db: str | Path | None = None,
    trials: int | None = None,
    time: float | None = None,
    seed: int = 0,
    runner: str = "local",
    threads: int | None = None,
    shapes: Assignments | None = None,
    sizes: Assignments | None = None,
    dtype: Any = None,
    precision: str = "keep",
    keep_precision: str | Iterable[str] | None = None,
    instruction: str | None = None,
    weights: str | None = None,
    example_inputs: Any = None,
) -> Tuning:
    """Search for faster kernels, for `trials` or `time` seconds, and store them for `compile`."""
    from tensorize.search.job import Job
    from tensorize.search.tuning import run_job

    policy = Policy.parse(precision, keep_precision, instruction, weights)
    options = {"shapes": shapes, "sizes": sizes, "dtype": dtype}
    job = Job(workload, options, policy, target, db, trials, time, seed, threads, runner=runner)
    return run_job(job)


def save(models: Mapping[str, Model], path: str | Path) -> None:
    """Write several models as the entries of one artifact, which holds equal weights once."""
    is_named = isinstance(models, Mapping) and all(isinstance(x, str) for x in models)
    if not (is_named and models and all(isinstance(x, Model) for x in models.values())):
        raise TensorizeError('Give the models by name, as in {"prompt": first, "step": second}.')
    save_models(models, path)


@interruptible
@explaining_full_disks()
def export(model: Model, folder: str | Path) -> list[Path]:
    """Write what a C program needs to run a model, with no Python and no TVM. Gives the files."""
    from tensorize.shipping.folder import write_folder

    model = getattr(model, "model", model)  # a decoder's
    if not isinstance(model, Model):
        raise TensorizeError(
            f"A {type(model).__name__} cannot be exported. Give what `compile` or `load` returns."
        )
    return write_folder(artifact_of(model), folder, sources_of(model))


@_tracing
@interruptible
@explaining_full_disks()
def verify(
    workload: Any,
    target: Any = "host",
    *,
    db: str | Path | None = None,
    inputs: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    shapes: Assignments | None = None,
    sizes: Assignments | None = None,
    dtype: Any = None,
    precision: str = "keep",
    keep_precision: str | Iterable[str] | None = None,
    instruction: str | None = None,
    weights: str | None = None,
    example_inputs: Any = None,
) -> Verification:
    """Compile, run, and compare with an independent reference, on `inputs` or made-up ones."""
    from tensorize.frontend.load import for_other_engines, load_workloads
    from tensorize.measure.draws import FIXED_DRAWS, with_fixed_draws
    from tensorize.measure.inputs import as_arrays, shapes_of
    from tensorize.measure.rounding import as_rounded
    from tensorize.measure.verification import check_tolerance, of_suite, verify_model
    from tensorize.targets.parse import parse_target

    check_tolerance(tolerance)
    chosen = parse_target(target)
    policy, arrays = (
        Policy.parse(precision, keep_precision, instruction, weights),
        as_arrays(inputs),
    )

    def compiler(source: Any, given: Any) -> Model:
        return compile(source, target, db=db, shapes=shapes_of(given), **asdict(policy))

    results, options = [], {"shapes": shapes, "sizes": sizes, "dtype": dtype}
    if folder := as_folder(workload):
        from tensorize.measure.decoders import verify_decoder

        def opened(policy: Policy) -> Decoder:
            made = decoder(folder, target, db=db, **asdict(policy), **options)
            chosen.check_binaries(artifact_of(made.model))
            return made

        return verify_decoder(folder, opened, policy, arrays, tolerance)
    members = load_workloads(workload, input_shapes=shapes_of(arrays), **options)
    for member in [for_other_engines(x) for x in members]:
        fixed = with_fixed_draws(member, input_shapes=shapes_of(arrays), shapes=shapes)
        member = fixed or member
        model = compile(member, target, db=db, **asdict(policy))
        chosen.check_binaries(artifact_of(model))
        member, rest, said = as_rounded(member, policy)
        by_node = None if policy.weights else compiler  # it would round the weights again
        result = verify_model(member, model, rest.coarsest, arrays, tolerance, by_node)
        results.append(replace(result, notes=(*result.notes, *said, *[FIXED_DRAWS] * bool(fixed))))
    return results[0] if len(results) == 1 else of_suite(str(workload), results)


@interruptible
def run_ptx(
    text: str | bytes | Path,
    kernel: str,
    arguments: Sequence[Any],
    *,
    target: Any = None,
    grid: int | Sequence[int] = 1,
    block: int | Sequence[int] = 1,
    shared_bytes: int = 0,
    cluster: int | Sequence[int] | None = None,
    timeout: float | None = 20,
    strict: bool = False,
) -> PtxRun:
    """Run a kernel of any PTX on the emulator, with every access checked. Arrays change in place.

    `timeout` is the seconds that one block may take.
    """
    from tensorize.emulate.simt.cuda.standalone import Source
    from tensorize.targets.cuda.chips import CATALOG

    source = Source(text)
    family, _, name = str(target or source.module.target).rpartition(":")
    if family.lower() not in ("", "cuda", "nvidia"):
        raise TensorizeError(
            f'PTX is for NVIDIA\'s chips, not {target}. Give one like "cuda:sm_90".'
        )
    chip = CATALOG.find(name)
    limits, sizes = (chip.capability, chip.shared_kilobytes << 10), (grid, block, cluster)
    return source.run(kernel, arguments, *limits, sizes, shared_bytes, timeout, strict)


@interruptible
def profile(model: Model, inputs: Mapping[str, Any] | None = None) -> Profile:
    """Time each kernel inside a compiled model, against the peaks of this machine."""
    from tensorize.measure.inputs import as_arrays
    from tensorize.measure.profile import profile
    from tensorize.report.profile import Profile

    if not isinstance(model, Model):
        raise TensorizeError(
            f"A {type(model).__name__} cannot be profiled. Give what `compile` or `load` returns."
        )
    return Profile(profile(model, as_arrays(inputs)))


def tensor_core(
    sch: Any,
    block: Any,
    *,
    m: Any = None,
    n: Any = None,
    k: Any = None,
    target: Any = None,
    instruction: str | None = None,
    precision: str = "keep",
) -> Any:
    """Put the loops `m`, `n` and `k` of a block on an instruction, inside its other loops."""
    from tensorize.interop import schedule

    policy = Policy.parse(precision, None, instruction)
    return schedule.tensor_core(sch, block, {"m": m, "n": n, "k": k}, target, policy)


def schedule_rules(target: Any = "host") -> list[Any]:
    """MetaSchedule's rules for a target, after one that tiles contractions for its instructions."""
    from tensorize.interop import tilers
    from tensorize.targets.parse import parse_target

    return tilers.schedule_rules(parse_target(target))


def pipeline(target: Any = "host", db: str | Path | None = None, *, precision: str = "keep") -> Any:
    """A Relax pass that tensorizes the contractions that have no schedule yet."""
    from tensorize.interop.relax_pass import relax_pass
    from tensorize.targets.parse import parse_target

    chosen = parse_target(target)
    return relax_pass(chosen, best_configs(db, chosen.chip.identity), Policy.parse(precision))
