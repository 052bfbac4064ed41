"""Run artifacts on an Intel GPU through OpenCL."""

from tensorize.runtime.artifact import Artifact
from tensorize.runtime.executor import Executor
from tensorize.runtime.gpu.context import NoGpuError
from tensorize.runtime.gpu.executor import GpuExecutor
from tensorize.runtime.opencl.context import OpenClContext
from tensorize.runtime.opencl.devices import choose_device, chosen_name, list_devices
from tensorize.runtime.opencl.driver import Driver, no_gpu


def on_hardware(artifact: Artifact, threads: int | None = None) -> Executor | None:
    """None unless this machine has the artifact's chip, or the user names a device."""
    try:
        driver = Driver()
    except NoGpuError:
        if chosen_name():
            raise
        return None
    chip = artifact.plan.facts["chip"]
    device = choose_device(list_devices(driver), chip)
    return GpuExecutor(artifact, OpenClContext(driver, device, chip)) if device else None


def describe_devices() -> str:
    """Raises MissingToolError if none is an Intel GPU that is one of the targets."""
    devices = list_devices(Driver())
    listed = ", ".join(map(str, devices))
    if not any(device.chip for device in devices):
        raise no_gpu(f"OpenCL sees only {listed}" if devices else "OpenCL sees no device")
    return f"OpenCL: {listed}"
