"""Which OpenCL device runs a build. Bundles carry this file, so it imports no artifact."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tensorize.runtime.gpu.context import (
    DriverError,
    NoGpuError,
    OtherChipError,
    check_access,
    does_not_start,
)
from tensorize.runtime.opencl.driver import CONSTANTS, Driver, no_gpu
from tensorize.support.errors import MissingToolError

# A device's number, or a part of its name.
CHOICE = "TENSORIZE_OPENCL_DEVICE"
INTEL = 0x8086
MATRIX_EXTENSION = "cl_intel_subgroup_matrix_multiply_accumulate"
# By the high byte of the PCI device id, which unlike the name is the same under every driver.
CHIPS = {0x4F: "dg2", 0x56: "dg2", 0x0B: "pvc", 0xE2: "bmg"}
# Where Linux describes its GPUs, and where their device files are.
DESCRIPTIONS, DEVICE_FILES = Path("/sys/class/drm"), Path("/dev/dri")


class Device(NamedTuple):
    number: int
    handle: int
    name: str
    driver_version: str
    # None unless it is an Intel GPU that is one of our targets.
    chip: str | None
    # Whether a kernel can be given any address within an allocation.
    has_pointers: bool
    allocation_bytes: int

    def __str__(self) -> str:
        return f"[{self.number}] {self.name}" + (f" ({self.chip})" if self.chip else "")


def list_devices(driver: Driver) -> list[Device]:
    """Raises MissingToolError if a fault may be why none of them is one of our targets."""
    devices: list[Device] = []
    fault = None
    for platform in driver.platforms():
        try:
            for handle in driver.devices(platform):
                devices.append(_describe(driver, len(devices), handle))
        except DriverError as error:
            if _is_intels(driver, platform):  # another vendor's broken driver does not matter
                fault = error
    if not (_chosen_name() or any(device.chip for device in devices)):
        if fault:
            raise does_not_start("Intel's OpenCL driver", fault.cause, "Check it with `clinfo`.")
        for node in _device_files():
            check_access("Intel's OpenCL driver", node)
    return devices


def _is_intels(driver: Driver, platform: int) -> bool:
    with suppress(DriverError):
        return "Intel" in driver.text("clGetPlatformInfo", platform, question="CL_PLATFORM_VENDOR")
    return False


def _device_files() -> Iterator[Path]:
    """Of the GPUs that are among our targets."""
    for gpu in DESCRIPTIONS.glob("renderD*"):
        with suppress(OSError):  # it is not on the PCI bus
            vendor, model = (
                int((gpu / "device" / x).read_text(), 16) for x in ("vendor", "device")
            )
            if vendor == INTEL and model >> 8 in CHIPS:
                yield DEVICE_FILES / gpu.name


def _describe(driver: Driver, number: int, handle: int) -> Device:
    def text(question: str) -> str:
        return driver.text("clGetDeviceInfo", handle, question=question)

    def value(question: str) -> int:
        try:
            return driver.number("clGetDeviceInfo", handle, question=question)
        except DriverError:  # an older driver does not know the question
            return 0

    extensions = text("CL_DEVICE_EXTENSIONS").split()
    is_gpu = value("CL_DEVICE_TYPE") & CONSTANTS["CL_DEVICE_TYPE_GPU"]
    is_ours = is_gpu and value("CL_DEVICE_VENDOR_ID") == INTEL and MATRIX_EXTENSION in extensions
    chip = CHIPS.get(value("CL_DEVICE_ID_INTEL") >> 8) if is_ours else None
    memory = value("CL_DEVICE_SVM_CAPABILITIES") & CONSTANTS["CL_DEVICE_SVM_COARSE_GRAIN_BUFFER"]
    most = value("CL_DEVICE_MAX_MEM_ALLOC_SIZE")
    name, version = text("CL_DEVICE_NAME"), text("CL_DRIVER_VERSION")
    return Device(number, handle, name, version, chip, bool(memory), most)


def _chosen_name() -> str:
    return os.environ.get(CHOICE, "").strip()


def choose_device(devices: Sequence[Device], chip: str) -> Device | None:
    """The one that the user names, and otherwise the first that is this chip."""
    if not (choice := _chosen_name()):
        return next((device for device in devices if device.chip == chip), None)
    if choice.isdecimal() and any(str(device.number) == choice for device in devices):
        return next(device for device in devices if str(device.number) == choice)
    # A small number is a place in the list; a large one is a model, as in Max 1100.
    is_name = not choice.isdecimal() or len(choice) > 2
    named = [device for device in devices if is_name and choice.lower() in device.name.lower()]
    if not named:
        raise MissingToolError(
            f"{CHOICE} is {choice!r}, and no OpenCL device has that number or name. The devices "
            f"are: {', '.join(map(str, devices)) or 'none'}. Name one of them, or unset it."
        )
    return next((device for device in named if device.chip == chip), named[0])


def find_device(chip: str) -> tuple[Driver, Device]:
    try:
        driver = Driver()
    except NoGpuError as absence:  # nothing may take the place of a device that the user names
        raise MissingToolError(str(absence)) if _chosen_name() else absence from None
    devices = list_devices(driver)
    if device := choose_device(devices, chip):
        return driver, device
    for other in devices:
        if other.chip:
            raise OtherChipError(chip, other.name, "intel", other.chip)
    raise no_gpu(f"OpenCL sees no {chip}")
