"""The `check` command."""

from typing import Annotated, Any

from typer import Option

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
