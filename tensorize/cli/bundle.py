"""The commands that carry measurements to and from a GPU machine."""

import sys
from pathlib import Path
from typing import Annotated, Any, Unpack

from typer import Argument, Option

from tensorize.cli import flags
from tensorize.cli.output import Result
from tensorize.support.errors import TensorizeError


@flags.with_options
def pack(
    output: Annotated[Path, Option("--output", "-o", metavar="BUNDLE", help="The file to write.")],
    target: Annotated[
        str, Option("--target", metavar="TARGET", help="The GPU's chip, as in rocm:gfx942.")
    ],
    workload: Annotated[
        str | None, Argument(metavar="[WORKLOAD]", help="Whose contractions to tune.")
    ] = None,
    everything: Annotated[
        bool, Option("--all", help="Pack every hardware check and benchmark, not a workload.")
    ] = False,
    candidates: Annotated[
        int, Option(min=0, metavar="N", help="How many configurations to try, in all.")
    ] = 200,
    seed: Annotated[int, Option(metavar="N", help="For the choice of candidates.")] = 0,
    db: flags.Database = None,
    json: flags.Json = False,
    **options: Unpack[flags.Options],
) -> Result:
    """Write kernels, their checks and a runner to one file, for a GPU machine."""
    from tensorize.cli.files import check_writable
    from tensorize.graph.policy import Policy
    from tensorize.search.records.database import path_of

    policy, loading = flags.policy(options), flags.loading(options)
    if everything == (workload is not None):
        raise TensorizeError("Give either a WORKLOAD to tune, or --all for every hardware check.")
    if everything and (any(loading.values()) or policy != Policy()):
        raise TensorizeError(
            "--all has its own shapes, types and instructions. Leave those flags out, or give a "
            "WORKLOAD in its place."
        )
    check_writable(output, workload, path_of(db))
    from tensorize.bundle import pack as packing

    def tell(message: str) -> None:
        print(f"{message}...", file=sys.stderr)

    common: dict[str, Any] = {"candidates": candidates, "seed": seed, "db": db, "tell": tell}
    if everything:
        data = packing.pack_all(output, target, **common)
    else:
        data = packing.pack(workload, output, target, policy=policy, **common, **loading)
    return Result(
        data,
        f"Wrote {output} for {data['target']}: {data['cases']} cases, {data['candidates']} "
        f"candidates, {data['bytes'] / 1e6:.1f} MB.\nOn the GPU machine: python {output.name}",
    )


def import_(
    results: Annotated[Path, Argument(metavar="RESULTS", help="What `python BUNDLE` wrote.")],
    db: flags.Database = None,
    json: flags.Json = False,
) -> Result:
    """Put a bundle's measurements in the tuning database."""
    from tensorize.bundle.results import import_results

    data, text = import_results(results, db)
    return Result(data, text, int(not data["ok"]))
