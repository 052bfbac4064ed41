"""Check and time a bundle's cases, in a process that a faulty kernel may take down with it.

Bundles carry this file.
"""

from __future__ import annotations

import base64
import contextlib
import json
from multiprocessing.connection import Connection

import numpy as np

from tensorize.bundle.checks import mismatch
from tensorize.bundle.devices import EmulatedDevice, GpuDevice, OnGpu
from tensorize.bundle.format import Bundle, Json
from tensorize.runtime.cuda.cublas import Gemm
from tensorize.runtime.gpu.context import DriverError
from tensorize.runtime.parent import end_with_parent
from tensorize.support.errors import MissingToolError, TensorizeError

# More than the emulator does in about a minute.
MOST_EMULATED_MACS = 1 << 34


def serve(path: str, descriptor: int) -> None:
    """Take one request, and answer it with a message before and after each item of work."""
    end_with_parent()
    link = Connection(descriptor)
    request, bundle = json.loads(link.recv_bytes()), Bundle(path)
    if link.poll():  # the runner had ended before this process was tied to it
        return

    def send(**message: object) -> None:
        link.send_bytes(json.dumps(message).encode())

    try:
        device: EmulatedDevice | GpuDevice
        if request["emulate"]:
            device = EmulatedDevice(bundle)
        else:
            device = GpuDevice(bundle, announce=lambda what: send(running=what))
        send(device=device.description)
        timed = request["time"] and device.description["evidence"] == "hardware"
        with (
            device.context.current() if isinstance(device, GpuDevice) else contextlib.nullcontext()
        ):
            for number, items in request["work"]:
                trial = Trial(device, bundle.manifest["cases"][number], timed)
                for item in items:
                    send(start=[number, item])
                    send(result=trial.run(item))
    except DriverError as error:
        if error.is_out_of_memory:
            send(fatal=str(error), status=error.exit_status)
        else:  # after a kernel's fault, only a new process can use the GPU
            send(broken=error.cause)
    except TensorizeError as error:
        send(fatal=str(error), status=error.exit_status)


class Trial:
    """One case. Its first variant is the default, which the others are compared and timed with."""

    def __init__(self, device: GpuDevice | EmulatedDevice, case: Json, timed: bool) -> None:
        self._device, self._case, self._timed = device, case, timed and case["timed"]
        self._default: OnGpu | None = None
        self._default_outputs: list[np.ndarray] | None = None

    def run(self, item: int | str) -> Json:
        return self._peer(item) if isinstance(item, str) else self._variant(item)

    def _variant(self, number: int) -> Json:
        device, case = self._device, self._case
        if isinstance(device, EmulatedDevice) and case["macs"] > MOST_EMULATED_MACS:
            return {"skipped": "it is too large to emulate"}
        loaded = device.load(case, case["variants"][number])
        try:
            outputs = loaded.run()
        except Exception as error:
            if not hasattr(error, "kind"):
                raise
            return {"failure": str(error)}
        result: Json = {}
        if case["instruction"] and isinstance(device, GpuDevice):
            arrays = [*map(device.bundle.array, case["inputs"]), *outputs]
            result["recording"] = [base64.b64encode(x.tobytes()).decode() for x in arrays]
        for at, (output, raw) in enumerate(zip(case["outputs"], outputs, strict=True)):
            default = self._default_outputs[at] if self._default_outputs else None
            if wrong := mismatch(device.bundle, output, raw, default):
                return result | {"failure": f"wrong result: {wrong}"}
        if number == 0:
            self._default_outputs = outputs
        if self._timed and isinstance(device, GpuDevice) and isinstance(loaded, OnGpu):
            if number == 0:
                self._default, (result["seconds"],) = loaded, device.time([loaded.enqueue])
            elif self._default:
                times = device.time([self._default.enqueue, loaded.enqueue])
                result["default_seconds"], result["seconds"] = times
        return result

    def _peer(self, name: str) -> Json:
        if not (isinstance(self._device, GpuDevice) and self._default):
            return {"skipped": "there is no time of ours to compare it with"}
        device, case = self._device, self._case
        try:
            if name == "pytorch":
                return device.time_pytorch(case["pytorch_model"], self._default)
            return device.time_cublas(Gemm(*case["gemm"]), self._default, case.get("after_cublas"))
        except MissingToolError as error:
            return {"skipped": str(error)}
