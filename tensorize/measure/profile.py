"""Time each kernel as it runs inside its model, against the peaks of the machine."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorize.frontend.workload import Arrays
from tensorize.intrin import registry
from tensorize.measure.benchmark import inputs_for, require_hardware
from tensorize.measure.peaks import PeakMeter, Peaks, can_measure, type_name
from tensorize.runtime.artifact import Plan
from tensorize.runtime.executor import seconds_by_step
from tensorize.runtime.model import Model, artifact_of, launch_of
from tensorize.runtime.steps import Step
from tensorize.sizes import Symbol, value_of
from tensorize.support import host

Json = dict[str, Any]
_SECONDS, _FEWEST_TURNS, _TURN_SECONDS = 2.0, 5, 0.1
_NO_COUNTS = (
    "This artifact does not record its kernels' operations and bytes, so their shares of the peak "
    "are not known. Compile the model again to get them."
)
_NO_GPU_PEAKS = "A GPU's peaks are not measured, so rates are given without shares."


def profile(model: Model, inputs: Arrays | None = None, seconds: float | None = None) -> Json:
    require_hardware(model)
    inputs = inputs_for(model, inputs)
    model.run(inputs)  # it is what refuses bad inputs
    artifact, launch = artifact_of(model), launch_of(model, inputs)
    plan = artifact.plan
    counts = Counter(number for number, _ in launch.timed())
    kernels = [_counted(plan.steps[at], n, plan, launch.sizes) for at, n in counts.items()]

    def time_steps() -> np.ndarray:
        return seconds_by_step(launch.timed(), len(plan.steps))[list(counts)]

    notes, meter = [], None
    if "work" not in plan.facts:
        notes.append(_NO_COUNTS)
    elif plan.executor != "cpu":
        notes.append(_NO_GPU_PEAKS)
    elif kernels:
        # What passes through the caches between two reads of a weight.
        footprint = sum(x["weight_bytes"] // x["launches"] for x in kernels)
        footprint = min(footprint, artifact.weights.size)
        footprint += max(x["bytes"] // x["launches"] for x in kernels)
        meter = PeakMeter({x["type"] for x in kernels}, model.threads, footprint)
    runs, turns, end = [], 0, time.perf_counter() + (seconds or _SECONDS)
    while turns < _FEWEST_TURNS or time.perf_counter() < end:
        if meter:
            meter.sample()
        time_steps()  # leaves the caches as a model that runs alone finds them
        turn_end = time.perf_counter() + min(_TURN_SECONDS, (seconds or _SECONDS) / 20)
        runs.append(time_steps())
        while time.perf_counter() < turn_end:
            runs.append(time_steps())
        turns += 1
    times, peaks = np.median(runs, axis=0).tolist(), meter.peaks() if meter else None
    return {
        "cpu": host.processor(),
        "target": plan.target,
        "threads": model.threads,
        "evidence": "hardware",
        "total_ms": 1e3 * sum(times),
        "peaks": peaks and _peaks_json(peaks),
        "kernels": [
            x | _rated(x, spent, sum(times), peaks) for x, spent in zip(kernels, times, strict=True)
        ],
        "notes": notes,
    }


def _counted(step: Step, launches: int, plan: Plan, sizes: Mapping[Symbol, int]) -> Json:
    work = plan.facts.get("work", {}).get(step.kernel, {})
    name = work.get("instruction") or plan.facts.get("instructions", {}).get(step.kernel)
    record = next((x for x in registry.instructions() if x.name == name), None)
    dtype = record.a.dtype if record else None if name else work.get("summed_in")
    return {
        "source": step.source,
        "kernel": step.kernel,
        "launches": launches,
        "instruction": name,
        "type": dtype and type_name(dtype),
        "shape": [value_of(n, sizes) for n in work["shape"]] if "shape" in work else None,
        **{
            key: launches * value_of(work[key], sizes) if key in work else None
            for key in ("macs", "bytes", "weight_bytes")
        },
    }


def _rated(kernel: Json, seconds: float, total: float, peaks: Peaks | None) -> Json:
    seconds = max(seconds, 1e-9)
    macs, nbytes = kernel["macs"], kernel["bytes"]
    least = _least_seconds(kernel, peaks) if peaks else {}
    bound = max(least, key=least.__getitem__, default=None)
    return {
        "median_ms": 1e3 * seconds,
        "share": seconds / max(total, seconds),
        "gop_per_s": None if macs is None else 2 * macs / seconds / 1e9,
        "gb_per_s": None if nbytes is None else nbytes / seconds / 1e9,
        "bound": bound,
        "share_of_peak": least[bound] / seconds if bound else None,
    }


def _least_seconds(kernel: Json, peaks: Peaks) -> dict[str, float]:
    """By each limit; nothing unless both are known."""
    weights, others = kernel["weight_bytes"], kernel["bytes"] - kernel["weight_bytes"]
    # Weights were last read a whole run ago, and other tensors were mostly just written.
    moving = weights / peaks.bandwidth[max(peaks.bandwidth)] + others / peaks.bandwidth_for(others)
    if kernel["macs"] == 0:
        return {"bandwidth": moving}
    if kernel["macs"] is None or kernel["type"] not in peaks.arithmetic:
        return {}
    if kernel["instruction"] and not can_measure(registry.instruction(kernel["instruction"])):
        return {}
    _, rate = peaks.arithmetic[kernel["type"]]
    return {"arithmetic": 2 * kernel["macs"] / rate, "bandwidth": moving}


def _peaks_json(peaks: Peaks) -> Json:
    return {
        "arithmetic": [
            {"type": name, "instruction": instruction, "gop_per_s": rate / 1e9}
            for name, (instruction, rate) in peaks.arithmetic.items()
        ],
        "bandwidth": [{"bytes": n, "gb_per_s": rate / 1e9} for n, rate in peaks.bandwidth.items()],
    }
