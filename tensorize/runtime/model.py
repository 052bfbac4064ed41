"""A compiled model, as users hold it."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from tensorize.runtime.artifact import Artifact, save_entries
from tensorize.runtime.executor import Evidence, Executor, Timed
from tensorize.sizes import Symbol
from tensorize.sizes.tensors import TensorSpec
from tensorize.support.errors import TensorizeError
from tensorize.support.files import check_not_read
from tensorize.support.interrupts import interruptible, interruptibly
from tensorize.support.memory import empty_array

DLPACK_CPU = 1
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
        self._started: Executor | None = None
        self._starting = threading.Lock()
        self._is_brief = False
        # Runs that share a state take turns.
        has_state = any(x.region == "state" for x in artifact.plan.places)
        self._turn = threading.Lock() if has_state else None
        self._expected = [(x, x.name, x.shape, np.dtype(x.dtype)) for x in self.inputs]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy loads the code for itself, on whichever machine it then is."""
        return type(self), (self._artifact, self._start, self._sources)

    @functools.cached_property
    def _produced(self) -> list[tuple[str, Callable[[], np.ndarray]]]:
        return [(x.name, empty_array(x.shape, x.dtype)) for x in self.outputs]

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
    def _executor(self) -> Executor:
        with self._starting:
            self._started = self._started or self._first_executor()
        return self._started

    @interruptible
    def _first_executor(self) -> Executor:
        return self._start(self._artifact)

    def save(self, path: str | Path) -> None:
        check_not_read([path], self._sources)
        self._artifact.save(path)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Takes NumPy arrays or DLPack tensors; contiguous ones are not copied."""
        # Written for speed: the smallest products take less time than this does.
        arrays, outputs = [], {}
        for spec, name, shape, dtype in self._expected:
            try:
                x = inputs[name]
            except (KeyError, TypeError, IndexError):
                raise self._wrong_names(inputs) from None
            fits = type(x) is ndarray and x.dtype is dtype and x.shape == shape
            arrays.append(x if fits and x.flags.carray else self._converted(x, spec))
        if len(inputs) != len(arrays):
            raise self._wrong_names(inputs)
        for name, make in self._produced:
            outputs[name] = make()
        if mapped := self._artifact.mapped:
            mapped.check()
        executor = self._started or self._executor
        if self._is_brief and not self._turn:
            executor.run(arrays, tuple(outputs.values()))
        else:
            self._run_in_turn(executor, arrays, tuple(outputs.values()))
        if mapped:
            mapped.check()
        return outputs

    def _run_in_turn(self, executor: Executor, *tensors: Sequence[Any]) -> None:
        with self._turn or nullcontext():
            if self._is_brief:
                executor.run(*tensors)
            else:
                self._is_brief = self._watch(executor, *tensors)

    def _watch(self, executor: Executor, inputs: Sequence[Any], outputs: Sequence[Any]) -> bool:
        """Run so that Ctrl-C is heard, and say whether the next run like it will be brief."""
        started = time.monotonic()
        run = functools.partial(executor.run, inputs, outputs)
        interruptibly(run, executor.stop)
        is_steady = not self._artifact.plan.facts.get("loops_on_data")
        return is_steady and time.monotonic() < started + BRIEF_SECONDS

    def _launch(self, inputs: Mapping[str, Any]) -> Launch:
        arrays = [self._converted(inputs[spec.name], spec) for spec in self.inputs]
        outputs = [make() for _, make in self._produced]
        return Launch(functools.partial(self._executor.timed_launches, arrays, outputs), {})

    def _wrong_names(self, inputs: Any) -> TensorizeError:
        names = [spec.name for spec in self.inputs]
        takes = ", ".join(f"{x.name} ({x.dtype}{list(x.shape)})" for x in self.inputs) or "nothing"
        if not isinstance(inputs, Mapping):
            return TensorizeError(f"The inputs must be a dict by name. Pass {takes}.")
        faults = [f"it has no input '{name}'" for name in inputs if name not in names]
        faults += [f"the input '{name}' is missing" for name in names if name not in inputs]
        return TensorizeError(f"Cannot run the model: {'; '.join(faults)}. Pass {takes}.")

    def _converted(self, value: Any, spec: TensorSpec) -> Any:
        is_foreign = hasattr(value, "__dlpack_device__") and not isinstance(value, np.ndarray)
        is_elsewhere = is_foreign and value.__dlpack_device__()[0] != DLPACK_CPU
        if is_elsewhere and (taken := self._executor.from_device(value, spec)) is not None:
            return taken
        array, wanted = as_array(value, spec.name), np.dtype(spec.dtype)
        if array.shape != spec.shape:
            raise TensorizeError(
                f"The input '{spec.name}' has the shape {list(array.shape)}, and the model was "
                f"compiled for {list(spec.shape)}. Reshape it, or compile again with --shape."
            )
        if array.dtype.name != spec.dtype:
            raise TensorizeError(
                f"The input '{spec.name}' is {array.dtype.name}, and the model takes "
                f"{spec.dtype}. Convert it, as with .astype('{spec.dtype}')."
            )
        return np.require(array, wanted, ["C_CONTIGUOUS", "ALIGNED"])


def artifact_of(model: Model) -> Artifact:
    return model._artifact


def save_models(models: Mapping[str, Model], path: str | Path) -> None:
    check_not_read([path], [source for x in models.values() for source in x._sources])
    save_entries({name: model._artifact for name, model in models.items()}, path)


def launch_of(model: Model, inputs: Mapping[str, Any]) -> Launch:
    """For a model on hardware, and inputs that its `run` has taken."""
    return model._launch(inputs)


def as_array(value: Any, name: str) -> np.ndarray:
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            return np.from_dlpack(value)
        return np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TensorizeError(
            f"The input '{name}' cannot be read as an array in host memory ({error}). "
            "Pass a NumPy array."
        ) from None
