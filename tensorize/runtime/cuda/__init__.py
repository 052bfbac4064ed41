"""Run artifacts on an NVIDIA GPU through its driver, with no compiler."""

from tensorize.runtime.artifact import Artifact
from tensorize.runtime.cuda.context import open_context
from tensorize.runtime.executor import Executor
from tensorize.runtime.gpu import dlpack
from tensorize.runtime.gpu.context import NoGpuError
from tensorize.runtime.gpu.executor import StreamExecutor


def on_hardware(artifact: Artifact, threads: int | None = None) -> Executor | None:
    """None unless this machine has an NVIDIA GPU."""
    try:
        context = open_context([artifact.plan.facts])
    except NoGpuError:
        return None
    memories = dlpack.CUDA, dlpack.CUDA_HOST, "CUDA_VISIBLE_DEVICES", dlpack.CUDA_MANAGED
    return StreamExecutor(artifact, context, dlpack.Device(context.gpu.ordinal, *memories))
