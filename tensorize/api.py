"""The public functions. Each loads the compiler only when it needs it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorize.executors import model_of
from tensorize.files import write_files
from tensorize.intrin.registry import instruction as instruction
from tensorize.rules.policy import Policy
from tensorize.runtime.artifact import Artifact
from tensorize.runtime.model import Model

if TYPE_CHECKING:
    from tensorize.frontend.workload import Workload
    from tensorize.report.report import Report


def check(
    workload: Any,
    target: Any = "host",
    *,
    shapes: Mapping[str, Any] | None = None,
    sizes: Mapping[str, int] | str | None = None,
    dtype: Any = None,
    precision: str = "keep",
    keep_precision: str | Iterable[str] | None = None,
    instruction: str | None = None,
) -> Report:
    """Report which contractions map on the target's instructions, and why the rest do not."""
    from tensorize.driver import analyse
    from tensorize.report.collect import make_report
    from tensorize.targets.parse import parse_target

    chosen, policy = parse_target(target), Policy.parse(precision, keep_precision, instruction)
    loaded = _loaded(workload, shapes=shapes, sizes=sizes, dtype=dtype, assume=True)
    return make_report(loaded, chosen.chip, policy, *analyse(loaded, chosen, policy))


def compile(
    workload: Any,
    target: Any = "host",
    *,
    db: str | Path | None = None,
    shapes: Mapping[str, Any] | None = None,
    sizes: Mapping[str, int] | str | None = None,
    dtype: Any = None,
    precision: str = "keep",
    keep_precision: str | Iterable[str] | None = None,
    instruction: str | None = None,
    emit: str | Path | None = None,
    threads: int | None = None,
    emulate: bool = False,
) -> Model:
    """Compile with the database's best configurations, and with defaults where it has none."""
    from tensorize.driver import build, prepare
    from tensorize.search.database import best_configs
    from tensorize.targets.parse import parse_target

    chosen, policy = parse_target(target), Policy.parse(precision, keep_precision, instruction)
    configs = best_configs(db, chosen.chip.identity)
    program = prepare(_loaded(workload, shapes=shapes, sizes=sizes, dtype=dtype), chosen, policy)
    artifact, listings = build(program, configs, emit is not None)
    if emit is not None:
        write_files(emit, listings)
    return model_of(artifact, threads, emulate)


def load(path: str | Path, *, threads: int | None = None, emulate: bool = False) -> Model:
    """Open an artifact. It holds machine code, so open only those that you trust."""
    return model_of(Artifact.load(path), threads, emulate)


def _loaded(workload: Any, **options: Any) -> Workload:
    from tensorize.frontend.load import load_workload
    from tensorize.frontend.workload import Workload

    return workload if isinstance(workload, Workload) else load_workload(workload, **options)
