"""The `db` commands."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tensorize.cli.flags import Database, Json
from tensorize.cli.output import Result, text_width
from tensorize.report.text import table, wrap
from tensorize.support.errors import TensorizeError

Words = Annotated[
    list[str] | None,
    Argument(metavar="[WORD]...", help="Only kernels whose keys hold these, as in m=128."),
]
OnlyTarget = Annotated[
    str | None, Option("--target", metavar="TARGET", help="Only this target's records.")
]


def list_(db: Database = None, json: Json = False) -> Result:
    """List the tuned kernels."""
    from tensorize.search.records.upkeep import list_database

    data = list_database(db)
    workloads = data["workloads"]
    lines = [f"{data['path']} has {data['records']} records of {len(workloads)} kernels."]
    for target in dict.fromkeys(x["target"] for x in workloads):
        rows = [
            (str(x["records"]), f"{x['speedup']:.2f}x", x["evidence"], x["key"])
            for x in workloads
            if x["target"] == target
        ]
        headings = ("records", "speedup", "evidence", "kernel")
        lines += ["", target, *table([headings, *rows], right=(0, 1))]
    return Result(data, "\n".join(lines))


def show(
    words: Words = None, target: OnlyTarget = None, db: Database = None, json: Json = False
) -> Result:
    """Show each configuration's result, and which one `compile` uses."""
    from tensorize.search.records import upkeep

    def row(x: dict[str, Any]) -> tuple[str, ...]:
        config = " ".join(f"{name}={value}" for name, value in x["config"].items())
        return (
            "*" if x["used"] else "",
            "failed" if x["speedup"] is None else f"{x['speedup']:.2f}x",
            "" if x["ms"] is None else f"{x['ms']:.4g}",
            x["evidence"],
            str(x["threads"] or ""),
            f"{config} ({x['failure']})" if x["failure"] else config,
        )

    data = upkeep.show(db, " ".join(words or ()), _chip(target))
    sections = []
    for kernel in data["workloads"]:
        headings = ("", "speedup", "ms", "evidence", "threads", "configuration")
        rows = table([headings, *map(row, kernel["configs"])], right=(1, 2, 4))
        sections.append("\n".join([*table([[kernel["target"]], [kernel["key"]]]), *rows]))
    legend = "`compile` uses what is marked *, and otherwise the default."
    return Result(data, "\n\n".join([*sections, legend if sections else "There are no records."]))


def merge(
    sources: Annotated[list[Path], Argument(metavar="FILE...", help="Databases to take from.")],
    db: Database = None,
    json: Json = False,
) -> Result:
    """Add the records of other databases."""
    from tensorize.search.records import upkeep

    data = upkeep.merge(db, sources)
    return Result(data, _added(data))


def export(
    file: Annotated[Path | None, Argument(metavar="[FILE]", help="Default: stdout.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="The same.")
    ] = None,
    db: Database = None,
    json: Json = False,
) -> Result:
    """Write all records as text that diffs well."""
    from tensorize.cli.files import check_writable
    from tensorize.search.records import database
    from tensorize.search.records.text import export_text
    from tensorize.support.files import write_whole

    if file and output:
        raise TensorizeError(f"Both {file} and {output} are named to write to. Give one.")
    source = database.Database(db)
    records = source.records()
    text = export_text(records)
    if (path := file or output) is None:
        return Result({"records": len(records), "text": text}, text.rstrip("\n"))
    check_writable(path, source.path)
    if database.is_sqlite(path):
        raise TensorizeError(f"{path} is a database. To export it, name it with --db.")
    write_whole(path, text)
    data = {"records": len(records), "path": str(path)}
    return Result(data, f"Wrote {len(records)} records to {path}.")


def import_(
    sources: Annotated[list[Path], Argument(metavar="FILE...", help="What `db export` wrote.")],
    db: Database = None,
    json: Json = False,
) -> Result:
    """Add every whole record of exported text, and name the other lines."""
    from tensorize.search.records import upkeep

    data = upkeep.import_text(db, sources)
    skipped = ["Skipped line {line} of {file}: {fault}.".format(**x) for x in data["skipped"]]
    return Result(data, "\n".join([*(wrap(x, text_width()) for x in skipped), _added(data)]))


def prune(
    words: Words = None,
    target: OnlyTarget = None,
    keep: Annotated[
        int | None, Option(min=0, metavar="N", help="Keep only each kernel's N best.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Count, and remove nothing.")] = False,
    db: Database = None,
    json: Json = False,
) -> Result:
    """Remove records that are superseded or damaged."""
    from tensorize.search.records import upkeep

    data = upkeep.prune(db, " ".join(words or ()), _chip(target), keep, dry_run)
    verbs = ("Would remove", "keep") if dry_run else ("Removed", "kept")
    text = f"{verbs[0]} {data['removed']} records of {data['path']}, and {verbs[1]} {data['kept']}."
    return Result(data, text)


def check(db: Database = None, json: Json = False) -> Result:
    """Read every page and record, and name any damage."""
    from tensorize.search.records import upkeep

    data = upkeep.check(db)
    lines = data["faults"] or [f"All {data['records']} records of {data['path']} are whole."]
    return Result(data, "\n".join(wrap(x, text_width()) for x in lines), int(not data["ok"]))


def _added(data: dict[str, Any]) -> str:
    return "Added {added} records to {path}; it had {known} more of these already.".format(**data)


def _chip(target: str | None) -> str | None:
    """Another machine's `host` is written as `db list` shows it."""
    if target is None or target.startswith("host:"):
        return target
    from tensorize.targets.parse import parse_target

    return parse_target(target).chip.identity
