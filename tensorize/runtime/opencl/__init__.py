"""Run artifacts on an Intel GPU through OpenCL."""

from tensorize.runtime.opencl.devices import list_devices
from tensorize.runtime.opencl.driver import Driver, no_gpu


def describe_devices() -> str:
    """Raises MissingToolError if none is an Intel GPU that is one of the targets."""
    devices = list_devices(Driver())
    listed = ", ".join(map(str, devices))
    if not any(device.chip for device in devices):
        raise no_gpu(f"OpenCL sees only {listed}" if devices else "OpenCL sees no device")
    return f"OpenCL: {listed}"
