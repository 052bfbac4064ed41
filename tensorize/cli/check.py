"""The `check` command."""

import functools
import os
from pathlib import Path
from typing import Annotated, Any, Unpack

from typer import Option

from tensorize.cli import flags
from tensorize.cli.output import Result, result_stream, text_width
from tensorize.report.terminal import render
from tensorize.report.text import percent, visible, wrap
from tensorize.support.errors import TensorizeError
from tensorize.support.files import write_whole


@flags.with_options
def check(
    workload: flags.WorkloadArgument,
    targets: Annotated[
        list[str] | None,
        Option("--target", metavar="TARGET", help="host (the default) or FAMILY:CHIP. Repeatable."),
    ] = None,
    fail_under: Annotated[
        float | None,
        Option(metavar="FRACTION", help="Exit with 1 if coverage is lower, or compile would fail."),
    ] = None,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write a page with a map and search.")
    ] = None,
    everything: Annotated[
        bool, Option("--all", help="List every block and kernel, not only the largest.")
    ] = False,
    db: flags.Database = None,
    json: flags.Json = False,
    **options: Unpack[flags.Options],
) -> Result:
    """Report which contractions map on instructions, and why not."""
    from tensorize.cli.files import check_writable
    from tensorize.report.analysis import check_targets
    from tensorize.search.records.database import best_configs

    if fail_under is not None and not 0 <= fail_under <= 1:
        raise TensorizeError(f"--fail-under {fail_under:g} is no fraction. Give one like 0.9.")
    if html is not None:
        check_writable(html, workload)
    policy = flags.policy(options)
    records = functools.partial(best_configs, db)
    checked = check_targets(
        workload, targets or ["host"], policy, records, **flags.loading(options)
    )
    reports = [report.to_json() for report in checked]
    width = text_width()
    sections = [] if json else [render(reports, width, everything, _takes_colour())]
    if html is not None:
        _write_page(html, workload, reports)
        sections.append(f"Wrote {visible(str(html))}.")
    failures = [] if fail_under is None else [_shortfall(x, fail_under) for x in reports]
    sections += [wrap(failure, width) for failure in failures if failure]
    data = {"schema": 1, "targets": reports}
    return Result(data, "\n\n".join(sections), int(any(failures)), is_styled=True)


def _takes_colour() -> bool:
    is_wanted = not os.environ.get("NO_COLOR") and os.environ.get("TERM", "dumb") != "dumb"
    return is_wanted and result_stream.get().isatty()


def _write_page(path: Path, workload: str, reports: list[dict[str, Any]]) -> None:
    from tensorize.report.page import page

    title = os.path.basename(workload) if os.path.isfile(workload) else workload
    write_whole(path, page(title, reports))


def _shortfall(report: dict[str, Any], least: float) -> str | None:
    if report["not_imported"]:
        return f"Failed for {report['target']}: `compile` would refuse the model."
    missed = sum(block["macs"] for block in report["blocks"] if block["status"] == "unmatched")
    share = (report["macs"] - missed) / report["macs"] if missed else 1
    if share >= least:
        return None
    return f"Failed for {report['target']}: {percent(share)} is under --fail-under {least:g}."
