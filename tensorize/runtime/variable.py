"""Run an artifact whose sizes vary.

Kernels take only addresses, and read the sizes from one more input. So a plan with room for the
largest sizes so far serves all smaller ones, and executors see fixed plans only.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tensorize.runtime.arena import laid_out
from tensorize.runtime.artifact import Artifact, Plan
from tensorize.runtime.executor import UNKNOWN_LIMIT, Executor
from tensorize.runtime.model import Launch, Model, Starter, as_array
from tensorize.sizes import LARGEST, Extent, Symbol, is_fixed, largest, value_of
from tensorize.sizes.dimensions import solve
from tensorize.sizes.tensors import TensorSpec
from tensorize.support.errors import TensorizeError
from tensorize.support.integers import SIZE_TYPE
from tensorize.support.interrupts import interruptible
from tensorize.support.memory import aligned_bytes, empty_array

# Room for the largest of each size so far is kept, unless it takes this many times more memory.
MOST_WASTE = 4
NEAR = 256
Sizes = Mapping[Symbol, int]


class VariableModel(Model):
    def __init__(self, artifact: Artifact, start: Starter, sources: tuple[Path, ...] = ()) -> None:
        assert artifact.plan.variation
        self._variation = artifact.plan.variation
        self._room = {symbol: max(symbol.low, 1) for symbol in self._variation.symbols}
        super().__init__(artifact, start, sources)
        self._current = fixed_plan(artifact.plan, self._room)
        # The lengths in bits of sizes whose runs are brief.
        self._brief: set[tuple[int, ...]] = set()
        # A decoder has dozens of tensors, and two or three shapes.
        self._shapes = list(dict.fromkeys(x.shape for x in (*self.inputs, *self.outputs)))
        self._kinds = [
            [self._shapes.index(x.shape) for x in specs] for specs in (self.inputs, self.outputs)
        ]

    @interruptible
    def _first_executor(self) -> Executor:
        return self._start(replace(self._artifact, plan=self._current))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        sizes, arrays, outputs = self._tensors(inputs)
        executor, plan = self._with_room_for(sizes)
        if executor.takes_smaller:
            self._run(executor, sizes, arrays, tuple(outputs.values()))
            return outputs
        given, made = _padded(plan, arrays)
        self._run(executor, sizes, given, made)
        for padded, array in zip(made, outputs.values(), strict=True):
            array.reshape(-1)[:] = padded[: array.size]
        return outputs

    def _run(self, executor: Executor, sizes: Sizes, *tensors: Sequence[np.ndarray]) -> None:
        magnitudes = tuple(size.bit_length() for size in sizes.values())
        if magnitudes in self._brief:
            executor.run(*tensors)
        elif self._watch(executor, *tensors):
            self._brief.add(magnitudes)

    def _launch(self, inputs: Mapping[str, Any]) -> Launch:
        sizes, arrays, _ = self._tensors(inputs)
        executor, plan = self._with_room_for(sizes)
        return Launch(functools.partial(executor.time_steps, *_padded(plan, arrays)), sizes)

    def _tensors(
        self, inputs: Mapping[str, Any]
    ) -> tuple[Sizes, list[np.ndarray], dict[str, np.ndarray]]:
        """The sizes, the checked inputs with the sizes after them, and outputs to fill."""
        if not isinstance(inputs, Mapping) or set(inputs) != {x.name for x in self.inputs}:
            raise self._wrong_names(inputs)
        arrays = [as_array(inputs[spec.name], spec.name) for spec in self.inputs]
        sizes = self._sizes_of(arrays)
        shapes = [tuple(value_of(n, sizes) for n in shape) for shape in self._shapes]
        for at, (spec, kind) in enumerate(zip(self.inputs, self._kinds[0], strict=True)):
            x = arrays[at]
            if x.shape != shapes[kind]:
                raise TensorizeError(
                    f"The input '{spec.name}' has the shape {list(x.shape)}, and the model takes "
                    f"{list(spec.shape)}. With {_spelled(sizes)}, give it {list(shapes[kind])}."
                )
            if x.dtype != spec.dtype or not x.flags.carray:
                arrays[at] = self._converted(x, replace(spec, shape=x.shape))
        self._check(sizes)
        arrays.append(np.array([sizes[x] for x in self._variation.symbols], SIZE_TYPE))
        pairs = zip(self.outputs, self._kinds[1], strict=True)
        outputs = {spec.name: empty_array(shapes[kind], spec.dtype)() for spec, kind in pairs}
        return sizes, arrays, outputs

    def _sizes_of(self, arrays: Sequence[np.ndarray]) -> Sizes:
        pairs: dict[int, list[tuple[Extent, int]]] = {}
        for spec, kind, array in zip(self.inputs, self._kinds[0], arrays, strict=True):
            if array.ndim != len(spec.shape):
                raise TensorizeError(
                    f"The input '{spec.name}' has the shape {list(array.shape)}, and the model "
                    f"takes {list(spec.shape)}. Reshape it."
                )
            pairs.setdefault(kind, list(zip(spec.shape, array.shape, strict=True)))
        return solve([pair for each in pairs.values() for pair in each])

    def _check(self, sizes: Sizes) -> None:
        for symbol, size in sizes.items():
            if not symbol.low <= size <= symbol.high:
                bounds = "up" if symbol.high == LARGEST else f"to {symbol.high}"
                raise TensorizeError(
                    f"The inputs make {symbol} {size}, and the model takes from {symbol.low} "
                    f"{bounds}. Change the inputs, or compile again with "
                    f"--shape {symbol}=LOW..HIGH."
                )
        for requirement in self._variation.requirements:
            if not requirement.holds(sizes):
                raise TensorizeError(
                    f"The inputs have {_spelled(sizes)}, and {requirement}. "
                    f"Change the inputs{self._nearest(sizes)}."
                )

    def _nearest(self, sizes: Sizes) -> str:
        """The next sizes that fit, such as a U-Net's multiples of 16, if some are near."""
        fitting = dict(sizes)
        for symbol, size in sizes.items():
            own = [x for x in self._variation.requirements if x.symbols == {symbol}]
            larger = range(size, min(size + NEAR, symbol.high) + 1)
            fits = (n for n in larger if all(x.holds({symbol: n}) for x in own))
            fitting[symbol] = next(fits, size)
        is_found = all(x.holds(fitting) for x in self._variation.requirements)
        return f", for example to {_spelled(fitting)}" if is_found else ""

    def _with_room_for(self, sizes: Sizes) -> tuple[Executor, Plan]:
        with self._starting:
            if any(size > self._room[symbol] for symbol, size in sizes.items()):
                needed = {x: min(x.high, 1 << max(n - 1, 0).bit_length()) for x, n in sizes.items()}
                both = {symbol: max(size, self._room[symbol]) for symbol, size in needed.items()}
                plan, room = fixed_plan(self._artifact.plan, needed), needed
                if both != needed:
                    roomy = fixed_plan(self._artifact.plan, both)
                    if roomy.arena_bytes <= MOST_WASTE * plan.arena_bytes:
                        plan, room = roomy, both
                self._started = self._started and self._started.replanned(plan)
                self._current, self._room = plan, room
            self._started = self._started or self._first_executor()
            return self._started, self._current


def fixed_plan(plan: Plan, room: Sizes) -> Plan:
    """With flat inputs and outputs, and memory and blocks enough for all sizes up to `room`."""
    assert plan.variation
    narrowed = {x: replace(x, high=size).size for x, size in room.items()}

    @functools.cache
    def most(extent: Extent) -> int:
        return largest(value_of(extent, narrowed))

    def flat(specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
        return tuple(replace(x, shape=(most(math.prod(x.shape)),)) for x in specs)

    facts, grids = dict(plan.facts), plan.variation.blocks
    if grids:
        facts["kernels"] = {
            name: kernel | {"grid": [max(1, most(grids[name])), 1, 1]} if name in grids else kernel
            for name, kernel in facts["kernels"].items()
        }
    numbered = replace(
        plan,
        inputs=(*flat(plan.inputs), TensorSpec("sizes", (len(room),), SIZE_TYPE)),
        outputs=flat(plan.outputs),
        steps=tuple(
            step._replace(
                arguments=tuple(x._replace(nbytes=most(x.nbytes)) for x in step.arguments)
            )
            for step in plan.steps
        ),
        guards=tuple(
            x if is_fixed(x.limit) else x._replace(limit=UNKNOWN_LIMIT) for x in plan.guards
        ),
        facts=facts,
        variation=None,
    )
    return laid_out(numbered)


def _padded(plan: Plan, inputs: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Inputs and outputs of the plan's sizes, as an executor that copies whole tensors needs."""
    given, made = (
        [aligned_bytes(x.nbytes).view(x.dtype) for x in side]
        for side in (plan.inputs, plan.outputs)
    )
    for padded, array in zip(given, inputs, strict=True):
        padded[: array.size] = array.reshape(-1)
    return given, made


def _spelled(sizes: Sizes) -> str:
    return ", ".join(f"{symbol}={size}" for symbol, size in sizes.items())
