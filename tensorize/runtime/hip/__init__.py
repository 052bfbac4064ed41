"""Run a launch plan through HIP."""

from tensorize.runtime.artifact import Artifact
from tensorize.runtime.executor import Executor


def on_hardware(artifact: Artifact) -> Executor | None:
    return None
