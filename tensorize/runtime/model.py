"""A compiled model, as users hold it."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from tensorize.runtime.artifact import Artifact, save_entries
from tensorize.runtime.executor import NOTHING_LENT, Evidence, Executor, Lent, Timed
from tensorize.runtime.runner import Maker, Runner, Shapes, Trace
from tensorize.runtime.tensors import Destinations, as_input
from tensorize.sizes import Symbol, is_fixed
from tensorize.sizes.tensors import TensorSpec
from tensorize.support.errors import TensorizeError
from tensorize.support.files import check_not_read
from tensorize.support.interrupts import interruptible, interruptibly
from tensorize.support.memory import new_array

# A run as short as this needs no thread of its own for Ctrl-C's sake.
BRIEF_SECONDS = 0.1
Starter = Callable[[Artifact], Executor]


class Launch(NamedTuple):
    """One run, ready to be repeated."""

    timed: Callable[[], Timed]
    # As the run leaves them.
    sizes: Mapping[Symbol, int]


class Model:
    """Its code is loaded when it first runs. It may be run from several threads at once."""

    def __init__(self, artifact: Artifact, start: Starter, sources: tuple[Path, ...] = ()) -> None:
        """`sources` are the files that it was compiled from."""
        self._artifact, self._start, self._sources = artifact, start, sources
        self._started: Runner | None = None
        self._starting = threading.Lock()
        # Whether runs are brief, by the lengths in bits of the inputs that vary.
        self._brief: dict[tuple[int, ...], bool] = {}
        self._varying = [at for at, x in enumerate(self.inputs) if not is_fixed(*x.shape)]
        self._expected = [(x, x.name, np.dtype(x.dtype)) for x in self.inputs]
        self._names = [x.name for x in self.outputs]
        self._types = [np.dtype(x.dtype) for x in self.outputs]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy loads the code for itself, on whichever machine it then is."""
        return type(self), (self._artifact, self._start, self._sources)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._artifact.plan.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._artifact.plan.outputs

    @property
    def target(self) -> str:
        return self._artifact.plan.target

    @property
    def _source_only(self) -> str | None:
        """Why its kernels have no binaries, if it is for the GPU's driver to build them."""
        return self._artifact.plan.facts.get("source_only")

    @property
    def evidence(self) -> Evidence:
        """Whether it runs on its chip here, or is emulated."""
        return self._executor.evidence

    @property
    def threads(self) -> int:
        return self._executor.threads

    @property
    def executed(self) -> dict[str, int] | None:
        """How often each instruction ran in the last run, under an emulator."""
        return self._executor.executed

    @property
    def memory(self) -> dict[str, int] | None:
        """The last run's `requests` to global memory, `bytes` and `sectors`, on an emulated GPU."""
        return self._executor.memory

    @property
    def _executor(self) -> Executor:
        return self._runner.executor

    @property
    def _runner(self) -> Runner:
        with self._starting:
            self._started = self._started or self._first_runner()
        return self._started

    @interruptible
    def _first_runner(self) -> Runner:
        return Runner(self._artifact.plan, self._start(self._artifact))

    def fork(self, expected: Mapping[str, int]) -> Model:
        """The same code and weights, with a state of its own.

        Where memory is taken only as it is written, it has room for the `expected` sizes at once.
        """
        other = Model(self._artifact, self._start, self._sources)
        other._started, other._brief = self._runner.fork(expected), self._brief
        return other

    def save(self, path: str | Path) -> None:
        check_not_read([path], self._sources)
        self._artifact.save(path)

    def run(
        self, inputs: Mapping[str, Any], out: Any = None, *, stream: int | None = None
    ) -> dict[str, Any]:
        """Takes NumPy arrays or DLPack tensors; contiguous ones are not copied.

        `out` has tensors for the outputs, by name or in order. `stream` is a GPU's.
        """
        # Written for speed: the smallest products take less time than this does.
        lent = NOTHING_LENT if stream is None else Lent(stream=_checked_stream(stream))
        tensors, runner, make = (
            self._taken(inputs, stream),
            self._started or self._runner,
            self._new,
        )
        if out is not None:
            chosen = Destinations(out, self.outputs, runner.late, tensors, runner.executor, stream)
            make = chosen.make
        if mapped := self._artifact.mapped:
            mapped.check()
        outputs, shapes = self._heeding_interrupts(runner, tensors, make, lent)
        if mapped:
            mapped.check()
        for at in runner.late:
            outputs[at] = _start_of(outputs[at], shapes[at])
        if out is not None:
            chosen.deliver(outputs)
        return dict(zip(self._names, outputs))  # noqa: B905  (`strict` takes time)

    def _taken(self, inputs: Mapping[str, Any], stream: int | None = None) -> list[Any]:
        tensors = []
        for spec, name, dtype in self._expected:
            try:
                x = inputs[name]
            except (KeyError, TypeError, IndexError):
                raise self._wrong_names(inputs) from None
            fits = type(x) is ndarray and x.dtype is dtype and x.flags.carray
            tensors.append(x if fits else as_input(x, spec, self._executor, stream))
        if len(inputs) != len(tensors):
            raise self._wrong_names(inputs)
        return tensors

    def _new(self, shapes: Shapes) -> list[Any]:
        return [*map(new_array, shapes, self._types)]

    def _heeding_interrupts(
        self, runner: Runner, tensors: list[Any], make: Maker, lent: Lent
    ) -> tuple[list[Any], Shapes]:
        varying, started = self._varying, monotonic()
        kind = tuple([tensors[at].nbytes.bit_length() for at in varying]) if varying else ()
        if is_brief := self._brief.get(kind):
            if result := runner.run(tensors, make, lent, False):
                if monotonic() > started + 2 * BRIEF_SECONDS:  # it depends on the data, then
                    self._brief[kind] = False
                return result
            self._brief.clear()  # with more room, runs may take longer
        run = functools.partial(runner.run, tensors, make, lent)
        result, plan = interruptibly(run, runner.executor.stop), self._artifact.plan
        if is_brief is not False or not plan.flow:
            is_steady = not plan.facts.get("loops_on_data")
            self._brief[kind] = is_steady and monotonic() < started + BRIEF_SECONDS
        assert result
        return result

    def _wrong_names(self, inputs: Any) -> TensorizeError:
        names = [spec.name for spec in self.inputs]
        takes = ", ".join(f"{x.name} ({x.dtype}{list(x.shape)})" for x in self.inputs) or "nothing"
        if not isinstance(inputs, Mapping):
            return TensorizeError(f"The inputs must be a dict by name. Pass {takes}.")
        faults = [f"it has no input '{name}'" for name in inputs if name not in names]
        faults += [f"the input '{name}' is missing" for name in names if name not in inputs]
        return TensorizeError(f"Cannot run the model: {'; '.join(faults)}. Pass {takes}.")


def _checked_stream(stream: Any) -> int:
    if not isinstance(stream, int) or stream < 0:
        raise TensorizeError(
            f"A {type(stream).__name__} is no stream. Give its handle, as PyTorch's `cuda_stream`."
        )
    return stream


def _start_of(flat: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A small result does not keep a large block alive."""
    part = flat[: math.prod(shape)].reshape(shape)
    return part.copy() if 4 * part.size < flat.size else part


def artifact_of(model: Model) -> Artifact:
    return model._artifact


def sources_of(model: Model) -> tuple[Path, ...]:
    return model._sources


def runner_of(model: Model) -> Runner:
    return model._runner


def save_models(models: Mapping[str, Model], path: str | Path) -> None:
    check_not_read([path], [source for x in models.values() for source in x._sources])
    save_entries({name: model._artifact for name, model in models.items()}, path)


def launch_of(model: Model, inputs: Mapping[str, Any]) -> Launch:
    """For a model on hardware, and inputs that its `run` has taken."""
    tensors, outputs = model._taken(inputs), functools.cache(lambda *x: model._new([*x]))

    def traced() -> Trace:
        model._runner.run(tensors, lambda x: outputs(*x), trace=(trace := Trace([], {})))
        return trace

    return Launch(lambda: traced().times, traced().sizes if model._artifact.plan.variation else {})
