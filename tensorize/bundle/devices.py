"""What a bundle's cases run on: a GPU, or the emulator. Bundles carry this file."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from typing import Any

import numpy as np

from tensorize.bundle.format import Bundle, Json
from tensorize.bundle.pytorch import time_pytorch
from tensorize.runtime.contexts import OPENERS
from tensorize.runtime.cuda.context import CudaContext
from tensorize.runtime.cuda.cublas import Cublas, Gemm, Products
from tensorize.runtime.gpu.plan import EVERY, LoadedPlan
from tensorize.runtime.gpu.timing import Job, holding, in_turns
from tensorize.support.errors import MissingToolError

POISON = 0xFF


class OnGpu:
    """One variant of a case, ready to run."""

    def __init__(self, device: GpuDevice, case: Json, variant: Json) -> None:
        context, bundle = device.context, device.bundle
        self._device, self._context = device, context
        self._names = [
            f"the kernel {symbol}" + (f" of {source}" if source else "")
            for symbol, _, source in variant["steps"]
        ]
        self._plan = LoadedPlan(
            context,
            bundle.manifest["code"][variant["code"]]["facts"],
            bundle.files(variant["code"]),
            variant["steps"],
            bundle.array(variant["weights"]),
            variant["arena_bytes"],
        )
        self.inputs = [holding(context, bundle.array(blob)) for blob in case["inputs"]]
        self._sizes = [output["nbytes"] for output in case["outputs"]]
        self._outputs = [context.allocate(size) for size in self._sizes]

    def enqueue(self, steps: slice = EVERY) -> None:
        inputs, outputs = ([x.handle for x in side] for side in (self.inputs, self._outputs))
        self._plan.enqueue(inputs, outputs, steps)

    def run(self) -> list[np.ndarray]:
        """One kernel at a time, so that a fault or a hang has a name."""
        context, results = self._context, [np.empty(size, np.uint8) for size in self._sizes]
        self._plan.arena.fill(POISON)
        for memory, size in zip(self._outputs, self._sizes, strict=True):
            context.fill(memory.handle, POISON, size)
        for at, name in enumerate(self._names):
            graph = context.capture(functools.partial(self.enqueue, slice(at, at + 1)))
            with self._device.running(name):
                context.replay(graph)
                context.synchronize()
        for result, memory in zip(results, self._outputs, strict=True):
            context.download(result, memory.handle)
        context.synchronize()
        return results


class GpuDevice:
    def __init__(self, bundle: Bundle, announce: Callable[[str | None], None]) -> None:
        self._announce = announce
        self.bundle, builds = bundle, [code["facts"] for code in bundle.manifest["code"]]
        self.context = context = OPENERS[bundle.manifest["executor"]](builds)
        self.description = context.description
        self._cublas: Cublas | None = None

    def load(self, case: Json, variant: Json) -> OnGpu:
        return OnGpu(self, case, variant)

    @contextmanager
    def running(self, what: str) -> Iterator[None]:
        """After an error, the last that was announced is what failed."""
        self._announce(what)
        yield
        self._announce(None)

    def _seconds(self, graph: Any) -> float:
        with self.running("while it was timed"):
            return self.context.seconds(graph)

    def time(self, jobs: Sequence[Job]) -> list[float]:
        """The median seconds of each."""
        return list(map(statistics.median, in_turns(self.context, jobs, self._seconds)))

    def time_pytorch(self, model: str, ours: OnGpu) -> Json:
        assert isinstance(self.context, CudaContext)
        return time_pytorch(model, self.context.gpu.ordinal, lambda: self.time([ours.enqueue])[0])

    def time_cublas(self, gemm: Gemm, ours: OnGpu, after: Json | None) -> Json:
        """With B in whichever layout is faster, once its result is seen to be right.

        `after` is a case whose first input is the product, and whose time counts too.
        """
        assert isinstance(self.context, CudaContext)
        cublas = self._cublas = self._cublas or Cublas(self.context)
        second = self.load(after, after["variants"][0]) if after else None
        gemm = gemm._replace(dtype=f"{gemm.dtype}_to_{gemm.dtype}") if second else gemm
        products = Products(cublas, self.context, gemm, second.inputs[0] if second else None)
        jobs = products.checked_jobs(second.enqueue if second else lambda: None)
        default_seconds, *theirs = self.time([ours.enqueue, *jobs])
        return {
            "seconds": min(theirs),
            "default_seconds": default_seconds,
            "version": cublas.version,
        }


class Emulated:
    def __init__(self, bundle: Bundle, case: Json, variant: Json) -> None:
        from tensorize.executors import start
        from tensorize.runtime.artifact import Artifact, plan_of_bytes

        self._inputs = [bundle.array(blob) for blob in case["inputs"]]
        self._sizes = [output["nbytes"] for output in case["outputs"]]
        manifest, code = bundle.manifest, variant["code"]
        built = manifest["target"], manifest["executor"], manifest["code"][code]["facts"]
        sizes = variant["arena_bytes"], [array.nbytes for array in self._inputs], self._sizes
        plan = plan_of_bytes(*built, variant["steps"], *sizes)
        artifact = Artifact(plan, bundle.array(variant["weights"]), bundle.files(code))
        self._executor = start(artifact, emulate=True)

    def run(self) -> list[np.ndarray]:
        results = [np.empty(size, np.uint8) for size in self._sizes]
        self._executor.run(self._inputs, results)
        return results


class EmulatedDevice:
    """It has no clock. The emulator is the installed tensorize's, since bundles do not carry it."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle, wanted = bundle, bundle.manifest["release"]
        self.description: dict[str, Any] = {"evidence": "emulated", "device": "the emulator"}
        if [x.version for x in metadata.distributions(name="tensorize")][:1] != [wanted]:
            raise MissingToolError(
                f"--emulate needs tensorize {wanted}, which packed this bundle. Install it, or "
                "run the bundle on a GPU."
            )

    def load(self, case: Json, variant: Json) -> Emulated:
        return Emulated(self.bundle, case, variant)
