"""The commands that tune a workload, compile it and run it."""

import os
import shlex
from pathlib import Path
from time import monotonic
from typing import Annotated, Any, Unpack

from typer import Argument, Option

from tensorize.cli import flags
from tensorize.cli.output import Result
from tensorize.report.text import visible

ArtifactArgument = Annotated[Path, Argument(metavar="ARTIFACT", help="What `compile` wrote.")]
Entry = Annotated[
    str | None, Option(metavar="NAME", help="Which of its entries, if not the first.")
]


@flags.with_options
def tune(
    workload: flags.WorkloadArgument,
    target: flags.Target = "host",
    db: flags.Database = None,
    trials: Annotated[
        int | None, Option(metavar="N", help="Stop after this many candidates.")
    ] = None,
    time: Annotated[float | None, Option(metavar="SECONDS", help="Stop after this long.")] = None,
    seed: Annotated[int, Option(metavar="N", help="The search's random seed.")] = 0,
    runner: Annotated[
        str,
        Option(metavar="local|estimate|rpc://HOST:PORT/KEY", help="Where candidates are timed."),
    ] = "local",
    threads: flags.Threads = None,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write a page with the search's curves.")
    ] = None,
    json: flags.Json = False,
    **options: Unpack[flags.Options],
) -> Result:
    """Search for faster kernels, and store them for `compile`."""
    started = monotonic()
    from tensorize import api
    from tensorize.cli.files import check_writable
    from tensorize.search.page import html_page
    from tensorize.search.records.database import path_of
    from tensorize.support.errors import TensorizeError
    from tensorize.support.files import write_whole

    if html is not None:
        if html.resolve() == path_of(db).resolve():  # which may not exist yet
            raise TensorizeError(f"{html} is also the tuning database. Write to another file.")
        check_writable(html, workload, path_of(db))
        if html.is_file() and os.path.isfile(os.path.expanduser(workload)):
            from tensorize.frontend.load import load_workloads

            # To see which files it reads: tuning loads it in another process.
            load_workloads(workload, fixed=True, **flags.loading(options))
    if time is not None and time > 0:  # the imports above are a tenth of a short budget
        time = max(time / 2, time - (monotonic() - started))
    budget: dict[str, Any] = {"trials": trials, "time": time, "seed": seed}
    tuning = api.tune(workload, target, db=db, runner=runner, threads=threads, **budget, **options)
    if html is not None:
        write_whole(html, html_page(tuning))
    return Result(tuning.to_json(), str(tuning))


@flags.with_options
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
    json: flags.Json = False,
    **options: Unpack[flags.Options],
) -> Result:
    """Compile a workload to one file, with its weights in it."""
    from tensorize import api
    from tensorize.cli.files import check_folder, check_writable
    from tensorize.frontend.folder import DECODER_ENTRY
    from tensorize.reuse.store import keeping_meanwhile
    from tensorize.runtime.archive import MAIN
    from tensorize.runtime.launches import launches_of
    from tensorize.runtime.model import artifact_of
    from tensorize.search.records.database import path_of

    check_writable(output, workload, path_of(db))
    if emit is not None:
        check_folder(emit)
    with keeping_meanwhile():
        model = api.compile(workload, target, db=db, emit=emit, **options)
        lines = [f"Wrote {output} for {model.target}."]
        if decoder := _also_a_decoder(workload, model, target, db, options):
            api.save({MAIN: model, DECODER_ENTRY: decoder}, output)
            lines.append(
                "It also holds the model as `generate` runs it. Its folder gives that alone."
            )
        else:
            model.save(output)
    data: dict[str, Any] = {"artifact": str(output), "target": model.target}
    if launches := launches_of(artifact_of(model).plan):
        data["launches"] = launches
    if why := model._source_only:
        data["source_only"] = why
        lines.append(f"It holds source only, for the GPU's driver to build: {why}.")
    return _with_tensors(model, data, lines)


def _with_tensors(model: Any, data: dict[str, Any], lines: list[str]) -> Result:
    for role, specs in ("input", model.inputs), ("output", model.outputs):
        data[f"{role}s"] = [
            {"name": x.name, "shape": _spelled(x.shape), "dtype": x.dtype} for x in specs
        ]
        lines += [
            f"  {role:8}{visible(x.name)}: {x.dtype}{visible(str(list(x.shape)))}" for x in specs
        ]
    return Result(data, "\n".join(lines))


def _also_a_decoder(
    workload: str, model: Any, target: str, db: Path | None, options: flags.Options
) -> Any:
    """For a file in a language model's folder, which `run` takes with its cache as inputs."""
    from tensorize import api
    from tensorize.frontend.folder import user_path
    from tensorize.support.errors import TensorizeError

    has_cache = any("float" in x.dtype and "past" in x.name for x in model.inputs)
    if options["shapes"] or not (has_cache and user_path(workload).is_file()):
        return None
    try:
        return api.decoder(workload, target, db=db, **options).model
    except TensorizeError:  # `generate` on the file says why
        return None


def _spelled(shape: tuple[Any, ...]) -> list[int | str]:
    return [n if isinstance(n, int) else str(n) for n in shape]


def run(
    artifact: ArtifactArgument,
    entry: Entry = None,
    inputs: flags.Inputs = None,
    outputs: Annotated[
        Path | None, Option(metavar="OUT.npz", help="Where to write the outputs.")
    ] = None,
    threads: flags.Threads = None,
    emulate: Annotated[bool, Option("--emulate", help="Emulate even if the chip is here.")] = False,
    vector_bits: Annotated[
        int | None, Option(metavar="N", help="Emulate an Arm chip with vectors of this length.")
    ] = None,
    json: flags.Json = False,
) -> Result:
    """Run an artifact: on its chip if that is here, else emulated."""
    from tensorize.cli.files import check_writable, read_arrays, write_arrays
    from tensorize.executors import load
    from tensorize.measure.inputs import from_carriers, made_up_inputs

    if outputs is not None:
        check_writable(outputs, artifact, inputs)
    model = load(artifact, entry=entry, threads=threads, emulate=emulate, vector_bits=vector_bits)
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
    if model.memory is not None:
        data["memory"] = model.memory
        counts = "{requests:,} requests, for {bytes:,} bytes in {sectors:,} sectors"
        lines.append(f"  global memory: {counts.format(**model.memory)}")
    if outputs is None:
        lines.append("Add --outputs OUT.npz to keep the outputs:")
    else:
        write_arrays(outputs, results)
        lines.append(f"Wrote {outputs}:")
    lines += [f"  {visible(name)}: {x.dtype}{list(x.shape)}" for name, x in results.items()]
    return Result(data, "\n".join(lines))


def export(
    artifact: ArtifactArgument,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    entry: Entry = None,
    json: flags.Json = False,
) -> Result:
    """Write a header, a library and the model, for a C program with no Python and no TVM."""
    from tensorize import api
    from tensorize.cli.files import check_folder

    check_folder(output)
    files = api.export(model := api.load(artifact, entry=entry), output)
    data = {"folder": str(output), "target": model.target, "files": list(map(str, files))}
    folder = shlex.quote(str(output.absolute()))
    lines = [f"Wrote {output} for {model.target}. Build a program that calls tz_load with:"]
    lines.append(f"  cc main.c -I {folder} -L {folder} -ltensorize -Wl,-rpath,{folder}")
    return _with_tensors(model, data, lines)
