"""Time every configuration of four grids, on shapes for which the package carries no record."""

import argparse
import itertools
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorize.compiler.build import build
from tensorize.compiler.passes import prepare
from tensorize.frontend.workload import Workload
from tensorize.graph.policy import Policy
from tensorize.search.extract import Form, extract
from tensorize.search.records.record import spell
from tensorize.search.task import Task
from tensorize.search.trials import timing
from tensorize.support.errors import TensorizeError
from tensorize.targets.parse import parse_target
from tensorize.workloads.benchmarks import driver
from tensorize.workloads.benchmarks.awkward_shapes import convolution, product
from tensorize.workloads.benchmarks.gemm import with_constant_b

Grid = Mapping[str, Sequence[int | str]]
# A whole space would take days. A knob that a grid leaves out keeps the default's value.
BOTH, TILES = (0, 1), {"rows": (2, 4, 6, 8, 12), "columns": (1, 2, 3, 4)}
SHAPES: dict[str, tuple[Callable[[], Workload], Grid]] = {
    "200x3000x20": (
        lambda: product("mk,kn->mn", 200, 3000, 20),
        TILES | {"k_blocks": (1, 16), "k_lanes": (1, 2, 4), "prefetch_a": BOTH},
    ),
    "10x1024x1536, B transposed": (
        lambda: product("mk,nk->mn", 10, 1024, 1536),
        TILES | {"k_lanes": (1, 4, 16), "swap": BOTH, "pack_b": BOTH, "prefetch_a": BOTH},
    ),
    "150x700x330, B constant": (
        lambda: with_constant_b(product("mk,kn->mn", 150, 700, 330)),
        TILES | {"k_blocks": (1, 8), "order": ("nkm", "mnk"), "stage_a": BOTH, "prefetch": BOTH},
    ),
    "6x6, 192 to 192, 3x3": (
        lambda: convolution(6, 192, 192, 3),
        TILES | {"k_blocks": (1, 24), "direct": BOTH, "prefetch": BOTH},
    ),
}
# The best decides what counts as near it, so this share of the fastest is timed again, for longer.
SECONDS, LEADERS, LEADERS_SECONDS = 0.06, 0.15, 0.4


def task_of(name: str, target: str) -> tuple[Task, Form]:
    return only_task(SHAPES[name][0](), target)


def only_task(workload: Workload, target: str) -> tuple[Task, Form]:
    program = prepare(workload, parse_target(target), Policy())
    ((task, (form,)),) = extract([program]).items()
    task.space = task.space.on_threads(1)
    return task, form


def _space(name: str) -> dict[str, Any]:
    (task, form), grid = task_of(name, "host"), SHAPES[name][1]
    default = task.in_full(task.default)
    grid = {knob: sorted({x, *grid.get(knob, ())}) for knob, x in default.items()}
    rows = (dict(zip(grid, row, strict=True)) for row in itertools.product(*grid.values()))
    configs = list({spell(x): x for x in map(task.space.normalise, rows) if x}.values())
    print(f"{name}: {len(configs)} configurations", file=sys.stderr)
    baseline = build(form.program, {})[0]
    built = [build(form.program, {task.key: [config]})[0] for config in configs]

    def race(at: int, seconds: float) -> float:
        ours, theirs = timing.race(baseline, built[at], 1, form.model_bytes, seconds, False)
        return 1.0 if configs[at] == task.default else ours / theirs

    ratios = [race(at, SECONDS) for at in range(len(configs))]
    for at in sorted(range(len(configs)), key=ratios.__getitem__)[: int(LEADERS * len(configs))]:
        ratios[at] = race(at, LEADERS_SECONDS)
    lines = [
        " ".join(map(str, [*(task.in_full(config)[knob] for knob in grid), round(ratio, 3)]))
        for config, ratio in zip(configs, ratios, strict=True)
    ]
    return {
        "name": name,
        "key": task.key,
        "threads": 1,
        "columns": " ".join([*grid, "time_over_default"]),
        "rows": lines,
    }


def read_log(path: Path) -> tuple[str, list[Any]]:
    """The processor, and the spaces that were measured on it."""
    try:
        log = json.loads(path.read_text())
        return log["cpu"], log["spaces"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise TensorizeError(
            f"{path} holds no measured spaces ({error}). Give what the benchmark `spaces` wrote."
        ) from None


def read(space: Mapping[str, Any]) -> list[tuple[dict[str, int | str], float]]:
    """Each configuration of one measured space, with all knobs, and its time over the default's."""
    knobs = space["columns"].split()[:-1]
    return [
        ({k: int(x) if x.isdigit() else x for k, x in zip(knobs, values, strict=True)}, float(time))
        for *values, time in map(str.split, space["rows"])
    ]


def measure(_: argparse.Namespace) -> dict[str, Any]:
    return {"spaces": list(map(_space, SHAPES))}


if __name__ == "__main__":
    driver.drive("spaces", driver.parser(__doc__, timing_flags=False), measure)
