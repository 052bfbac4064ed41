"""Run artifacts on an AMD GPU through HIP, with no compiler."""

from tensorize.runtime.artifact import Artifact
from tensorize.runtime.executor import Executor
from tensorize.runtime.gpu import dlpack
from tensorize.runtime.gpu.context import NoGpuError
from tensorize.runtime.gpu.executor import StreamExecutor
from tensorize.runtime.hip.context import HipContext, choose_gpu
from tensorize.runtime.hip.driver import Driver


def on_hardware(artifact: Artifact, threads: int | None = None) -> Executor | None:
    """None unless this machine has the artifact's chip."""
    try:
        driver = Driver()
    except NoGpuError:
        return None
    if (gpu := choose_gpu(driver, artifact.plan.facts)) is None:
        return None
    device = dlpack.Device(gpu.ordinal, dlpack.ROCM, dlpack.ROCM_HOST, "HIP_VISIBLE_DEVICES")
    return StreamExecutor(artifact, HipContext(driver, gpu), device)


def describe_devices() -> str:
    """Raises MissingToolError if there is no AMD GPU."""
    driver = Driver()
    return f"HIP {driver.version}: " + ", ".join(f"{x.name} ({x.chip})" for x in driver.gpus)
