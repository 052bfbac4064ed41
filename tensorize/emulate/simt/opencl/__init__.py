"""Run Intel kernels without the chip."""

from tensorize.errors import MissingToolError
from tensorize.runtime.artifact import Artifact
from tensorize.runtime.executor import Executor


def emulated(artifact: Artifact, threads: int | None) -> Executor:
    raise MissingToolError(f"There is no emulator for {artifact.plan.target}. Run it on the chip.")
