"""The commands that measure: `verify` and `bench`."""

import statistics
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Unpack

from typer import Argument, Option

from tensorize.cli import flags
from tensorize.cli.output import Result, text_width
from tensorize.report.profile import render as render_profile
from tensorize.report.text import table, wrap
from tensorize.support.errors import TensorizeError

if TYPE_CHECKING:
    from tensorize.measure.benchmark import Race
    from tensorize.measure.verification import Verification


@flags.with_options
def verify(
    workload: flags.WorkloadArgument,
    target: flags.Target = "host",
    db: flags.Database = None,
    inputs: flags.Inputs = None,
    tolerance: Annotated[
        float | None,
        Option(
            metavar="X", help="The largest error of an element, over its scale. For float32: 1e-4."
        ),
    ] = None,
    json: flags.Json = False,
    **options: Unpack[flags.Options],
) -> Result:
    """Compare a compiled workload's outputs with a reference's."""
    from tensorize import api
    from tensorize.cli.files import read_arrays

    arrays = read_arrays(inputs) if inputs else None
    result = api.verify(workload, target, db=db, inputs=arrays, tolerance=tolerance, **options)
    verdict = f"{_verdict(result)} against {result.reference} ({result.evidence})"
    if not result.untested:
        verdict += (
            f": the largest error is {result.max_error:.2g} of its element's scale, and the "
            f"tolerance {result.tolerance:g}"
        )
    lines = [
        wrap(f"{verdict}.", text_width()),
        *(wrap(x, text_width(), "  ", "    ") for x in result.notes),
    ]
    if result.members:
        rows = [
            (x.workload, f"{x.max_error:.1e}", "ok" if x else _verdict(x)) for x in result.members
        ]
        lines += ["", *table([("workload", "error", ""), *rows])]
    return Result(result.to_json(), "\n".join(lines), int(not result.ok))


def _verdict(result: "Verification") -> str:
    return "OK" if result else "NOT VERIFIED" if result.untested else "MISMATCH"


@flags.with_options
def bench(
    workload: Annotated[
        str, Argument(metavar="WORKLOAD|ARTIFACT", help="A workload, or what `compile` wrote.")
    ],
    target: Annotated[str | None, flags.TARGET_OPTION] = None,
    db: flags.Database = None,
    inputs: flags.Inputs = None,
    threads: flags.Threads = None,
    against: Annotated[
        list[str] | None,
        Option(
            metavar="ENGINE,...",
            help="Also time onnxruntime, openvino, numpy, torch, inductor or cublas.",
        ),
    ] = None,
    profile: Annotated[
        bool, Option("--profile", help="Also time each kernel, against the machine's peaks.")
    ] = False,
    json: flags.Json = False,
    **options: Unpack[flags.Options],
) -> Result:
    """Time a workload or an artifact, alone or against other engines."""
    from tensorize import api
    from tensorize.cli.files import read_arrays
    from tensorize.frontend.folder import DESCRIPTION, as_folder
    from tensorize.measure.benchmark import race
    from tensorize.measure.inputs import as_arrays
    from tensorize.measure.peers import peer_names
    from tensorize.runtime.archive import is_artifact
    from tensorize.runtime.model import artifact_of

    peers = peer_names(against or ())
    arrays = as_arrays(read_arrays(inputs) if inputs else None)
    compiling: dict[str, Any] = {"target": target or "host", "db": db, "threads": threads}
    if folder := as_folder(workload):
        decoder = api.decoder(folder, **compiling, **options)
        return _decoder_result(decoder, folder, peers, arrays, options, profile)
    if not is_artifact(workload):
        return _bench_result(dict(_races(workload, peers, arrays, options, compiling, profile)))
    for flag, value in {
        **{"--against": against, "--target": target, "--db": db, "--shape": options["shapes"]},
        **{"--size": options["sizes"], "--dtype": options["dtype"]},
        "--precision": options["precision"] != "keep",
        "--weights": options["weights"],
        "--instruction": options["instruction"],
        "--keep-precision": options["keep_precision"],
    }.items():
        if value:
            raise TensorizeError(
                f"{flag} does not apply to {workload}, which is compiled already. "
                "Remove it, or name the workload in place of the artifact."
            )
    model = api.load(workload, threads=threads)
    if DESCRIPTION in artifact_of(model).files:
        decoder = api.decoder(workload, threads=threads)
        return _decoder_result(decoder, None, peers, arrays, options, profile)
    timed = race(model, inputs=arrays)
    return _bench_result({workload: _profiled(timed, model, arrays) if profile else timed})


def _decoder_result(
    decoder: Any,
    folder: Any,
    peers: Sequence[str],
    arrays: Any,
    options: flags.Options,
    profile: bool,
) -> Result:
    from tensorize.measure.decoders import races

    if arrays is not None or set(peers) - {"onnxruntime"}:
        raise TensorizeError(
            "A language model is timed on prompts of 64 and 1,024 tokens, alone or against "
            "onnxruntime. Remove --inputs, and any other engine."
        )
    timed = {
        name: _profiled(race, decoder.model, inputs, 0.5) if profile else race
        for name, race, inputs in races(decoder, folder if peers else None, flags.policy(options))
    }
    result = _bench_result(timed)
    rates = [
        f"{x.results[0]['tokens_per_s']:,.0f} in {name}" for name, x in timed.items() if x.results
    ]
    line = wrap(f"Tokens a second: {'; '.join(rates)}.", text_width())
    return replace(result, text=f"{result.text}\n{line}") if rates else result


def _profiled(timed: "Race", model: Any, arrays: Any, seconds: float | None = None) -> "Race":
    from tensorize.measure.profile import profile

    return timed if timed.disagreements else replace(timed, profile=profile(model, arrays, seconds))


def _races(
    workload: str,
    peers: Sequence[str],
    arrays: Any,
    options: flags.Options,
    compiling: Any,
    profile: bool,
) -> "Iterator[tuple[str, Race]]":
    from tensorize import api
    from tensorize.frontend.load import for_other_engines, load_workloads
    from tensorize.measure.benchmark import race
    from tensorize.measure.cublas import race_with_cublas
    from tensorize.measure.draws import with_fixed_draws
    from tensorize.measure.inputs import shapes_of
    from tensorize.measure.peers import CUBLAS, check_can_run

    precision, loading = flags.policy(options).coarsest, flags.loading(options)
    members = load_workloads(workload, input_shapes=shapes_of(arrays), **loading)
    for number, member in enumerate(map(for_other_engines, members), 1):
        for peer in peers:
            check_can_run(peer, member)
        if len(members) > 1:
            print(f"[{number}/{len(members)}] {member.name}", file=sys.stderr)
        if peers:
            fixed = with_fixed_draws(member, input_shapes=shapes_of(arrays), **loading)
            member = fixed or member
        model = api.compile(member, **compiling, **options)
        seconds = None if len(members) == 1 else 0.3
        if CUBLAS in peers:
            blocks = api.check(member, compiling["target"], db=compiling["db"], **options).blocks
            timed = race_with_cublas(model, blocks, arrays)
        else:
            timed = race(model, member, peers, precision=precision, inputs=arrays, seconds=seconds)
        yield member.name, _profiled(timed, model, arrays, seconds) if profile else timed


def _bench_result(races: "dict[str, Race]") -> Result:
    from tensorize.support.host import processor

    threads = next(iter(races.values())).threads
    faults = [f"{name}: {x}" for name, race in races.items() for x in race.disagreements]
    data = {
        "cpu": processor(),
        "threads": threads,
        "evidence": "hardware",
        "results": [{"workload": name, **x} for name, race in races.items() for x in race.results],
        "quiet": all(race.quiet for race in races.values()),
        "disagreements": faults,
    }
    timed = {name: race for name, race in races.items() if race.results}
    lines = [f"{data['cpu']}, {threads} thread{'s' * (threads > 1)}"]
    if timed:
        lines += _engine_table(*timed.values()) if len(races) == 1 else _suite_table(timed)
    if profiles := {name: race.profile for name, race in races.items() if race.profile}:
        data["profiles"] = [{"workload": name, **x} for name, x in profiles.items()]
    for name, profile in profiles.items():
        lines += ["", *[name] * (len(races) > 1), *render_profile(profile, text_width())]
    if not data["quiet"]:
        lines.append("Other threads of this process were busy, so these times are too high.")
    if faults:
        lines.append(
            "Not timed, because the outputs were not seen to agree; `tensorize verify` checks ours:"
        )
        lines += [wrap(fault, text_width(), "  ", "    ") for fault in faults]
    return Result(data, "\n".join(lines), int(bool(faults)))


def _engine_table(race: "Race") -> list[str]:
    ours, *peers = race.results
    speeds = ["", *(f"{x['median_ms'] / ours['median_ms']:.2f}x" for x in peers)]
    rows = [
        (_label(x, ours), _milliseconds(x["median_ms"]), _milliseconds(x["min_ms"]), speed)
        for x, speed in zip(race.results, speeds, strict=True)
    ]
    headings = ("engine", "median ms", "fastest ms", "speed of tensorize" if peers else "")
    return table([headings, *rows], right=(1, 2, 3))


def _label(result: dict[str, Any], ours: dict[str, Any]) -> str:
    differs = result["precision"] != ours["precision"]
    return f"{result['engine']}{' (fp32)' * differs}"


def _suite_table(races: "dict[str, Race]") -> list[str]:
    first = next(iter(races.values())).results
    engines = [x["engine"] for x in first]

    def row(name: str, times: Iterable[float]) -> list[str]:
        return [name.rpartition("/")[2], *map(_milliseconds, times)]

    means = (statistics.geometric_mean(x.median_ms(e) for x in races.values()) for e in engines)
    rows = [row(name, map(race.median_ms, engines)) for name, race in races.items()]
    rows = [
        ["median ms", *(_label(x, first[0]) for x in first)],
        *rows,
        row("geometric mean", means),
    ]
    return table(rows, right=range(1, len(engines) + 1))


def _milliseconds(value: float) -> str:
    return f"{value:.0f}" if value >= 999.5 else f"{value:#.3g}".rstrip(".")
