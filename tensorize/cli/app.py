"""The tree of commands."""

from typing import Annotated, Any

import typer

from tensorize.cli import (
    bundle,
    check,
    db,
    farm,
    generate,
    measure_commands,
    model_commands,
    registry_commands,
)

_STYLE: dict[str, Any] = {
    "add_completion": False,
    "rich_markup_mode": None,  # Rich would take longer to load than all the rest
    "context_settings": {"help_option_names": ["-h", "--help"]},
}

app = typer.Typer(**_STYLE)
app.command()(check.check)
app.command()(model_commands.tune)
app.command()(model_commands.compile)
app.command()(model_commands.run)
app.command()(model_commands.export)
app.command()(generate.generate)
app.command()(measure_commands.verify)
app.command()(measure_commands.bench)
app.command()(registry_commands.doctor)

database = typer.Typer(help="Look into a tuning database, and keep it in order.", **_STYLE)
for command in (db.list_, db.show, db.merge, db.export, db.import_, db.prune, db.check):
    database.command(command.__name__.rstrip("_"))(command)
app.add_typer(database, name="db")

farms = typer.Typer(help="Start the processes for tuning on other machines.", **_STYLE)
farms.command()(farm.tracker)
farms.command()(farm.server)
app.add_typer(farms, name="farm")

bundles = typer.Typer(help="Check and time kernels on a GPU machine.", **_STYLE)
bundles.command("pack")(bundle.pack)
bundles.command("import")(bundle.import_)
app.add_typer(bundles, name="bundle")

intrin = typer.Typer(help="List, show and verify the instructions.", **_STYLE)
intrin.command("list")(registry_commands.intrin_list)
intrin.command("show")(registry_commands.intrin_show)
intrin.command("verify")(registry_commands.intrin_verify)
app.add_typer(intrin, name="intrin")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        print(f"tensorize {metadata.version('tensorize')}")
        raise typer.Exit


@app.callback()
def tensorize(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Map the contractions of a model on matrix instructions."""
