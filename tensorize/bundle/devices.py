"""What a bundle's cases run on: a GPU, or the emulator. Bundles carry this file."""

from __future__ import annotations

import functools
import math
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
from tensorize.runtime.cuda.cublas import TYPES, Cublas, Gemm
from tensorize.runtime.gpu.context import Owned
from tensorize.runtime.gpu.plan import EVERY, LoadedPlan
from tensorize.support.errors import MissingToolError

POISON = 0xFF
ROUNDS = 9
# A graph repeats its work for about this long, so that the cost of starting it does not count.
GRAPH_SECONDS, MOST_REPEATS = 2e-3, 200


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
        self.inputs = [device.holding(bundle.array(blob)) for blob in case["inputs"]]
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

    def holding(self, array: np.ndarray) -> Owned:
        memory = self.context.allocate(array.nbytes)
        self.context.upload(memory.handle, array)
        self.context.synchronize()
        return memory

    def time(self, jobs: Sequence[Callable[[], None]]) -> list[float]:
        """The median seconds of each. They take turns, so that a drifting clock favours none."""
        context = self.context

        def repeated(job: Callable[[], None]) -> tuple[Any, int]:
            def enqueue() -> None:
                for _ in range(count):
                    job()

            single = context.capture(job)
            once = min(self._seconds(single) for _ in range(2))
            count = min(MOST_REPEATS, math.ceil(GRAPH_SECONDS / max(once, 1e-9)))
            return context.capture(enqueue), count

        graphs = [repeated(job) for job in jobs]
        rounds = [[self._seconds(x) / count for x, count in graphs] for _ in range(ROUNDS)]
        return [statistics.median(times) for times in zip(*rounds, strict=True)]

    def time_pytorch(self, model: str, ours: OnGpu) -> Json:
        assert isinstance(self.context, CudaContext)
        return time_pytorch(model, self.context.gpu.ordinal, lambda: self.time([ours.enqueue])[0])

    def time_cublas(self, gemm: Gemm, ours: OnGpu, after: Json | None) -> Json:
        """With B in whichever layout is faster, once its result is seen to be right.

        `after` is a case whose first input is the product, and whose time counts too.
        """
        assert isinstance(self.context, CudaContext)
        cublas = self._cublas = self._cublas or Cublas(self.context)
        context, (batch, m, n, k, dtype) = self.context, gemm
        random = np.random.default_rng(0)
        a, b = (
            random.choice(np.array([-3, -2, -1, 1, 2, 3], "int8"), (batch, x, k)) for x in (m, n)
        )
        second = self.load(after, after["variants"][0]) if after else None
        gemm = gemm._replace(dtype=f"{dtype}_to_{dtype}") if second else gemm
        c = np.empty((batch, m, n), TYPES[gemm.dtype].result_dtype)
        held = [self.holding(_operand(x, dtype)) for x in (a, b)]
        held.append(second.inputs[0] if second else context.allocate(c.nbytes))
        jobs, refusal = [], None
        for along_k in (True, False):

            def job(along_k: bool = along_k) -> None:
                cublas.enqueue(gemm, held[0].handle, held[1].handle, held[2].handle, along_k)
                if second:
                    second.enqueue()

            context.fill(held[2].handle, POISON, c.nbytes)
            try:
                job()
            except MissingToolError as error:  # int8 has few layouts and alignments
                refusal = error
                continue
            context.download(c, held[2].handle)
            context.synchronize()
            column = b[-1, -1] if along_k else b[-1].reshape(k, n)[:, -1]
            # float16 holds only the smaller of these sums exactly.
            if not np.allclose(c[-1, :, -1], a[-1] @ column.astype("int64"), 0, 2 * bool(second)):
                raise MissingToolError("cuBLAS's result differs from NumPy's")
            jobs.append(job)
        if refusal and not jobs:
            raise refusal
        default_seconds, *theirs = self.time([ours.enqueue, *jobs])
        return {
            "seconds": min(theirs),
            "default_seconds": default_seconds,
            "version": cublas.version,
        }


def _operand(values: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "bfloat16":
        return (values.astype("float32").view("uint32") >> 16).astype("uint16")
    return values.astype("float32" if dtype == "tf32" else dtype)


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
