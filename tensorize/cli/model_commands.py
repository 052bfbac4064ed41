"""The commands that report on a workload, compile it and run it."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tensorize.cli import flags
from tensorize.cli.flags import Result, text_width
from tensorize.errors import TensorizeError
from tensorize.report.terminal import percent, render, wrap


def check(
    workload: flags.WorkloadArgument,
    targets: Annotated[
        list[str] | None,
        Option("--target", metavar="TARGET", help="host (the default) or FAMILY:CHIP. Repeatable."),
    ] = None,
    fail_under: Annotated[
        float | None,
        Option(metavar="FRACTION", help="Exit with 1 if coverage is lower, or a node is unknown."),
    ] = None,
    shape: flags.Shapes = None,
    size: flags.Sizes = None,
    dtype: flags.Dtypes = None,
    precision: flags.Precision = "keep",
    keep_precision: flags.KeepPrecision = None,
    instruction: flags.Instruction = None,
    json: flags.Json = False,
) -> Result:
    """Report which contractions map on instructions, and why not."""
    from tensorize import api

    if fail_under is not None and not 0 <= fail_under <= 1:
        raise TensorizeError(f"--fail-under {fail_under:g} is no fraction. Give one like 0.9.")
    options = flags.options(shape, size, dtype, precision, keep_precision, instruction)
    reports = [api.check(workload, target, **options).to_json() for target in targets or ["host"]]
    failures = [] if fail_under is None else [_shortfall(x, fail_under) for x in reports]
    sections = [render(reports, text_width()), *(wrap(x, text_width()) for x in failures if x)]
    return Result({"schema": 1, "targets": reports}, "\n\n".join(sections), int(any(failures)))


def _shortfall(report: dict[str, Any], least: float) -> str | None:
    if report["not_imported"]:
        return f"Failed for {report['target']}: not every node was imported."
    missed = sum(block["macs"] for block in report["blocks"] if block["status"] == "unmatched")
    share = (report["macs"] - missed) / report["macs"] if missed else 1
    if share >= least:
        return None
    return f"Failed for {report['target']}: {percent(share)} is under --fail-under {least:g}."


def tune(
    workload: flags.WorkloadArgument,
    target: flags.Target = "host",
    db: flags.Database = None,
    trials: Annotated[
        int | None, Option(metavar="N", help="Stop after this many candidates.")
    ] = None,
    time: Annotated[float | None, Option(metavar="SECONDS", help="Stop after this long.")] = None,
    seed: Annotated[int, Option(metavar="N", help="The search's random seed.")] = 0,
    runner: Annotated[str, Option(metavar="local", help="Where candidates are timed.")] = "local",
    threads: flags.Threads = None,
    shape: flags.Shapes = None,
    size: flags.Sizes = None,
    dtype: flags.Dtypes = None,
    precision: flags.Precision = "keep",
    keep_precision: flags.KeepPrecision = None,
    instruction: flags.Instruction = None,
    json: flags.Json = False,
) -> Result:
    """Search for faster kernels, and store them for `compile`."""
    from tensorize import api

    if runner.lower() != "local":
        raise TensorizeError(
            f"There is no runner '{runner}'. Use --runner local, on a machine with the chip."
        )
    options = flags.options(shape, size, dtype, precision, keep_precision, instruction)
    tuning = api.tune(
        workload, target, db=db, trials=trials, time=time, seed=seed, threads=threads, **options
    )
    return Result(tuning.to_json(), str(tuning))


def compile(
    workload: flags.WorkloadArgument,
    output: Annotated[
        Path, Option("--output", "-o", metavar="ARTIFACT", help="The file to write.")
    ],
    target: flags.Target = "host",
    db: flags.Database = None,
    emit: Annotated[
        Path | None, Option(metavar="DIR", help="Also write source, binaries and disassembly.")
    ] = None,
    shape: flags.Shapes = None,
    size: flags.Sizes = None,
    dtype: flags.Dtypes = None,
    precision: flags.Precision = "keep",
    keep_precision: flags.KeepPrecision = None,
    instruction: flags.Instruction = None,
    json: flags.Json = False,
) -> Result:
    """Compile a workload to one file, with its weights in it."""
    from tensorize import api
    from tensorize.cli.files import check_folder, check_writable

    check_writable(output, workload, db)
    if emit is not None:
        check_folder(emit)
    options = flags.options(shape, size, dtype, precision, keep_precision, instruction)
    model = api.compile(workload, target, db=db, emit=emit, **options)
    model.save(output)
    data: dict[str, Any] = {"artifact": str(output), "target": model.target}
    lines = [f"Wrote {output} for {model.target}."]
    for role, specs in ("input", model.inputs), ("output", model.outputs):
        data[f"{role}s"] = [{"name": x.name, "shape": x.shape, "dtype": x.dtype} for x in specs]
        lines += [f"  {role:8}{x.name}: {x.dtype}{list(x.shape)}" for x in specs]
    return Result(data, "\n".join(lines))


def run(
    artifact: Annotated[Path, Argument(metavar="ARTIFACT", help="What `compile` wrote.")],
    inputs: flags.Inputs = None,
    outputs: Annotated[
        Path | None, Option(metavar="OUT.npz", help="Where to write the outputs.")
    ] = None,
    threads: flags.Threads = None,
    emulate: Annotated[bool, Option("--emulate", help="Emulate even if the chip is here.")] = False,
    json: flags.Json = False,
) -> Result:
    """Run an artifact: on its chip if that is here, else emulated."""
    from tensorize import api
    from tensorize.cli.files import check_writable, read_arrays, write_arrays
    from tensorize.measure.inputs import from_carriers, made_up_inputs

    if outputs is not None:
        check_writable(outputs, artifact, inputs)
    model = api.load(artifact, threads=threads, emulate=emulate)
    specs = model.inputs
    results = model.run(
        from_carriers(read_arrays(inputs), specs) if inputs else made_up_inputs(specs)
    )
    data: dict[str, Any] = {"evidence": model.evidence, "target": model.target}
    how = "on hardware" if model.evidence == "hardware" else "emulated"
    lines = [f"Ran {artifact} for {model.target}, {how}{'' if inputs else ', on made-up inputs'}."]
    if model.executed is not None:
        data["executed"] = model.executed
        lines += [f"  {name}: {count:,} times" for name, count in model.executed.items()]
    if outputs is None:
        lines.append("Add --outputs OUT.npz to keep the outputs:")
    else:
        write_arrays(outputs, results)
        lines.append(f"Wrote {outputs}:")
    lines += [f"  {x.name}: {x.dtype}{list(x.shape)}" for x in model.outputs]
    return Result(data, "\n".join(lines))
