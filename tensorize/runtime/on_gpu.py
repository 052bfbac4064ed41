"""Start an artifact on this machine's GPU, whoever made it."""

from tensorize.runtime.artifact import Artifact
from tensorize.runtime.contexts import OPENERS
from tensorize.runtime.gpu.context import NoGpuError, OtherChipError
from tensorize.runtime.gpu.executor import GpuExecutor


def on_hardware(artifact: Artifact, threads: int | None = None) -> GpuExecutor | None:
    """None where the artifact's chip is absent."""
    try:
        context = OPENERS[artifact.plan.executor]([artifact.plan.facts])
    except (NoGpuError, OtherChipError):
        return None
    return GpuExecutor(artifact, context)
