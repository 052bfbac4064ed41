"""Take a user's inputs, and the tensors that are to receive the outputs."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorize.runtime import dlpack
from tensorize.runtime.executor import Executor
from tensorize.sizes.tensors import TensorSpec
from tensorize.support.errors import TensorizeError, did_you_mean
from tensorize.support.memory import new_array


def as_array(value: Any, name: str, role: str = "input") -> np.ndarray:
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            return dlpack.host_array(value)
        return np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TensorizeError(
            f"The {role} '{name}' cannot be read as an array in host memory ({error}). "
            "Pass a NumPy array."
        ) from None


def _taken(value: Any, spec: TensorSpec, role: str, executor: Executor, stream: int | None) -> Any:
    if dlpack.is_on_a_device(value) and (own := executor.from_device(value, spec, role, stream)):
        return own
    array = as_array(value, spec.name, role)
    if array.dtype.name != spec.dtype:
        raise TensorizeError(
            f"The {role} '{spec.name}' is {array.dtype.name}, and the model "
            f"{'takes' if role == 'input' else 'gives'} {spec.dtype}. "
            f"Convert it, as with .astype('{spec.dtype}')."
        )
    return array


def as_input(value: Any, spec: TensorSpec, executor: Executor, stream: int | None) -> Any:
    tensor = _taken(value, spec, "input", executor, stream)
    is_array = isinstance(tensor, np.ndarray)
    return np.require(tensor, spec.dtype, ["C_CONTIGUOUS", "ALIGNED"]) if is_array else tensor


class Destinations:
    """What `out` names. Kernels write there, unless a copy is the only way to be right."""

    def __init__(
        self,
        out: Any,
        specs: Sequence[TensorSpec],
        late: Sequence[int],
        inputs: Sequence[Any],
        executor: Executor,
        stream: int | None,
    ) -> None:
        self._specs, self._late, self.given = specs, late, _by_number(out, specs)
        self._taken = {
            at: _taken(value, specs[at], "output", executor, stream)
            for at, value in self.given.items()
        }
        self._in_place = {at for at in self._taken if self._is_in_place(at, inputs)}
        for (first, a), (second, b) in itertools.combinations(self._taken.items(), 2):
            if type(a) is type(b) and (
                np.shares_memory(a, b) if isinstance(a, np.ndarray) else a.overlaps(b)
            ):
                raise TensorizeError(
                    f"The outputs '{specs[first].name}' and '{specs[second].name}' share memory. "
                    "Give each a tensor of its own."
                )

    def _is_in_place(self, at: int, inputs: Sequence[Any]) -> bool:
        tensor, name = self._taken[at], self._specs[at].name
        if not isinstance(tensor, np.ndarray):
            if at in self._late:
                raise TensorizeError(
                    f"Only the run finds out the shape of the output '{name}', so it cannot stay "
                    "on the GPU. Leave it out of `out`."
                )
            return True
        is_tensor = isinstance(self.given[at], np.ndarray) or hasattr(self.given[at], "__dlpack__")
        if not (is_tensor and tensor.flags.writeable):
            raise TensorizeError(
                f"The output '{name}' cannot be written to. Give an array that is not read-only."
            )
        arrays = (x for x in inputs if isinstance(x, np.ndarray))
        is_apart = not any(np.may_share_memory(tensor, x) for x in arrays)
        return is_apart and tensor.flags.carray and tensor.dtype.isnative and at not in self._late

    def make(self, shapes: Sequence[tuple[int, ...]]) -> list[Any]:
        for at in self._taken.keys() - self._late:
            self._check(at, shapes[at])
        return [
            self._taken[at] if at in self._in_place else new_array(shape, np.dtype(spec.dtype))
            for at, (spec, shape) in enumerate(zip(self._specs, shapes, strict=True))
        ]

    def deliver(self, outputs: list[Any]) -> None:
        for at, tensor in self._taken.items():
            if at not in self._in_place:
                self._check(at, outputs[at].shape)
                tensor[...] = outputs[at]
            outputs[at] = self.given[at]

    def _check(self, at: int, shape: tuple[int, ...]) -> None:
        if (given := self._taken[at].shape) != shape:
            raise TensorizeError(
                f"The output '{self._specs[at].name}' has the shape {list(shape)}, and `out` has "
                f"{list(given)} for it. Give a tensor of that shape."
            )


def _by_number(out: Any, specs: Sequence[TensorSpec]) -> dict[int, Any]:
    names = [x.name for x in specs]
    if isinstance(out, Mapping):
        for name in out.keys() - set(names):
            raise TensorizeError(
                f"The model has no output '{name}'.{did_you_mean(str(name), names)} "
                f"Its outputs are {', '.join(names)}."
            )
        return {names.index(name): value for name, value in out.items()}
    listed = out if isinstance(out, list | tuple) else [out]
    if len(listed) != len(names):
        raise TensorizeError(
            f"`out` has {len(listed)} tensors, and the model's outputs are {', '.join(names)}. "
            "Give one for each, or a dict by name."
        )
    return dict(enumerate(listed))
