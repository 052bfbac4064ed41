"""The process that tunes. It reads a job on its standard input, and writes messages to a pipe."""

from __future__ import annotations

import pickle
import signal
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

from tensorize.compiler.passes import prepare
from tensorize.frontend.load import load_workloads
from tensorize.intrin import registry
from tensorize.runtime.parent import end_with_parent
from tensorize.search.estimate.run import Estimation
from tensorize.search.job import Job
from tensorize.search.records.database import best_configs, path_of
from tensorize.search.result import Tuning
from tensorize.search.session import Session
from tensorize.search.trials.whole_model import WholeModel
from tensorize.support.errors import TensorizeError
from tensorize.targets.parse import parse_target
from tensorize.workarounds.stock_intrinsics import hide_stock_intrinsics


def work(job: Job, folder: Path, say: Callable[[str], None]) -> Tuning:
    hide_stock_intrinsics()
    target = parse_target(job.target)
    loaded = load_workloads(job.workload, fixed=True, **job.workload_options)
    if job.runner == "estimate":
        records = best_configs(job.db, target.chip.identity) if path_of(job.db).exists() else {}
        return Estimation(job, [prepare(x, target, job.policy, records) for x in loaded], say).run()
    models = [WholeModel(x, target, job.policy, number) for number, x in enumerate(loaded)]
    return Session(job, models, folder, say).run()


def main() -> None:
    end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and ends this process
    folder, descriptor = sys.argv[1:]
    with open(int(descriptor), "wb") as pipe:

        def send(message: str | Tuning | TensorizeError) -> None:
            pipe.write(pickle.dumps(message))
            pipe.flush()

        warnings.showwarning = lambda message, *_, **__: send(f"warning: {message}")
        try:
            job, instructions = pickle.load(sys.stdin.buffer)
            for record in instructions:
                registry.register(record)
            send(work(job, Path(folder), send))
        except TensorizeError as error:
            send(error)
