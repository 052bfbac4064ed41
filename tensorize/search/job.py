"""What a tuning run is asked."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensorize.graph.policy import Policy

# With no budget given: so many trials for each task, within so many seconds.
USUAL_TRIALS, USUAL_SECONDS = 32, 300.0


@dataclass(frozen=True)
class Job:
    workload: Any
    # The arguments of `load_workloads`.
    workload_options: Mapping[str, Any]
    policy: Policy
    target: Any
    db: str | Path | None
    trials: int | None
    seconds: float | None
    seed: int
    threads: int | None
    # All processes share this clock.
    started: float = field(default_factory=time.monotonic)
    # "local", "estimate" or "rpc://host:port/key".
    runner: str = "local"

    def budget(self, tasks: int) -> tuple[float, float]:
        """The most trials and seconds for so many tasks. One of the two may be infinite."""
        if self.trials is None and self.seconds is None:
            return USUAL_TRIALS * tasks, USUAL_SECONDS
        return math.inf if self.trials is None else self.trials, self.seconds or math.inf
