"""Run an artifact whose sizes vary.

Kernels take only addresses, and read the sizes from one more input. So a plan with room for the
largest sizes so far serves all smaller ones, and executors see fixed plans only. A run that
computes a size for which there is no room stops there, and starts again once there is.
"""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorize.runtime.artifact import Artifact, Plan
from tensorize.runtime.executor import Executor, Timed, fault_message
from tensorize.runtime.model import BRIEF_SECONDS, Launch, Model, Starter, as_array
from tensorize.runtime.room import Planner, Room, Sizes
from tensorize.runtime.steps import Check, Guard, Let
from tensorize.sizes import LARGEST, Extent, symbols_in, value_of
from tensorize.sizes.dimensions import solve
from tensorize.sizes.requirement import nearest_fit
from tensorize.support.errors import TensorizeError
from tensorize.support.integers import SIZE_TYPE
from tensorize.support.interrupts import interruptible
from tensorize.support.memory import aligned_bytes, empty_array

Arrays = Sequence[np.ndarray]
SHAPES_KEPT = 1024


class _Layout(NamedTuple):
    room: Room
    plan: Plan
    # How a run's table starts, if the plan has a flow.
    table: np.ndarray | None


class VariableModel(Model):
    def __init__(self, artifact: Artifact, start: Starter, sources: tuple[Path, ...] = ()) -> None:
        assert artifact.plan.variation
        self._variation, self._flow = artifact.plan.variation, artifact.plan.flow
        super().__init__(artifact, start, sources)
        self._planner = Planner(artifact.plan)
        self._layout = self._laid_out(self._planner.least)
        self._first_layouts: dict[tuple[tuple[str, int], ...], _Layout] = {}
        # Whether runs are brief, by the lengths in bits of their inputs' sizes.
        self._brief: dict[tuple[int, ...], bool] = {}
        # The sizes and shapes that follow from inputs' shapes that were met lately.
        self._solved: dict[tuple[tuple[int, ...], ...], tuple[Sizes, list[Any]]] = {}
        # A decoder has dozens of tensors, and two or three shapes.
        self._shapes = list(dict.fromkeys(x.shape for x in (*self.inputs, *self.outputs)))
        self._kinds = [
            [self._shapes.index(x.shape) for x in specs] for specs in (self.inputs, self.outputs)
        ]
        self._types = [[np.dtype(x.dtype) for x in specs] for specs in (self.inputs, self.outputs)]
        self._names = {x.name for x in self.inputs}
        # The kinds of shape that only a run finds out, and the symbols that they need.
        late = [symbols_in(shape) - set(self._variation.symbols) for shape in self._shapes]
        self._late = {kind for kind, symbols in enumerate(late) if symbols}
        slots = enumerate(self._flow.symbols if self._flow else ())
        self._late_slots = {x: at for at, x in slots if any(x in symbols for symbols in late)}

    @interruptible
    def _first_executor(self) -> Executor:
        return self._start(replace(self._artifact, plan=self._layout.plan))

    def fork(self, expected: Mapping[str, int]) -> VariableModel:
        """The same code and weights, with a state of its own.

        Where memory is taken only as it is written, it has room for the `expected` sizes at once.
        """
        executor, room = self._executor, self._planner.least
        key = tuple(expected.items()) if executor.takes_smaller else ()
        if key not in self._first_layouts:
            sizes = {x: min(n, x.high) for x in room.most for name, n in key if x.name == name}
            self._first_layouts[key] = self._laid_out(self._planner.reserved(sizes))
        other = object.__new__(type(self))  # `copy` would load the code again
        vars(other).update(vars(self))
        other._layout, other._starting = self._first_layouts[key], threading.Lock()
        other._started = executor.replanned(other._layout.plan, is_fresh=True)
        other._turn = self._turn and threading.Lock()
        return other

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        sizes, arrays, shapes = self._tensors(inputs)
        if mapped := self._artifact.mapped:
            mapped.check()
        with self._turn or nullcontext():
            run = functools.partial(self._run, sizes)
            table, outputs = self._completed(sizes, arrays, shapes, run)
        if mapped:
            mapped.check()
        if self._late:
            found = {**sizes, **{x: int(table[at]) for x, at in self._late_slots.items()}}
            for kind in self._late:
                shapes[kind] = tuple(value_of(n, found) for n in self._shapes[kind])
            for at, kind in enumerate(self._kinds[1]):
                if kind in self._late:
                    outputs[at] = _start_of(outputs[at], shapes[kind])
        return {spec.name: array for spec, array in zip(self.outputs, outputs, strict=True)}

    def _run(self, sizes: Sizes, executor: Executor, inputs: Arrays, outputs: Arrays) -> None:
        magnitudes = tuple(size.bit_length() for size in sizes.values())
        if not (is_brief := self._brief.get(magnitudes)):
            was_brief = self._watch(executor, inputs, outputs)
            if self._flow and self._flow.stop_in(inputs[-1]):
                self._brief.clear()  # with more room, runs may take longer
            elif is_brief is None or not self._flow:
                self._brief[magnitudes] = was_brief
            return
        started = time.monotonic()
        executor.run(inputs, outputs)
        if self._flow and self._flow.stop_in(inputs[-1]):
            self._brief.clear()
        elif time.monotonic() > started + 2 * BRIEF_SECONDS:  # it depends on the data, then
            self._brief[magnitudes] = False

    def _completed(
        self,
        sizes: Sizes,
        arrays: Arrays,
        shapes: Sequence[Any],
        run: Callable[[Executor, Arrays, Arrays], None],
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """The table and the outputs of a run that had room enough."""
        needed, cause = sizes, None
        while True:
            executor, layout = self._with_room_for(needed, cause)
            given = [sizes[x] for x in self._variation.symbols]
            table = np.array(given, SIZE_TYPE) if layout.table is None else layout.table.copy()
            table[: len(given)] = given
            outputs = [
                empty_array(spec.shape if kind in self._late else shapes[kind], dtype)()
                for spec, kind, dtype in zip(
                    layout.plan.outputs, self._kinds[1], self._types[1], strict=True
                )
            ]
            if executor.takes_smaller:
                run(executor, (*arrays, table), outputs)
            else:
                padded, made = _padded(layout.plan, arrays)
                run(executor, (*padded, table), made)
                for whole, array in zip(made, outputs, strict=True):
                    array.reshape(-1)[:] = whole[: array.size]
            if not (flow := layout.plan.flow) or not (stop := flow.stop_in(table)):
                return table, outputs
            cause = _short_of_room(*stop, flow.values_in(table))
            needed = {**needed, cause.symbol: stop[1]}

    def _launch(self, inputs: Mapping[str, Any]) -> Launch:
        sizes, arrays, shapes = self._tensors(inputs)

        def timed() -> tuple[np.ndarray, Timed]:
            def run(executor: Executor, *tensors: Arrays) -> None:
                times[:] = executor.timed_launches(*tensors)

            times: Timed = []
            return self._completed(sizes, arrays, shapes, run)[0], times

        return Launch(lambda: timed()[1], self._flow.values_in(timed()[0]) if self._flow else sizes)

    def _tensors(self, inputs: Mapping[str, Any]) -> tuple[Sizes, list[np.ndarray], list[Any]]:
        """The sizes, the checked inputs, and each kind of shape that follows from those."""
        if not isinstance(inputs, Mapping) or inputs.keys() != self._names:
            raise self._wrong_names(inputs)
        arrays = [as_array(inputs[spec.name], spec.name) for spec in self.inputs]
        if (known := self._solved.get(given := tuple(x.shape for x in arrays))) is None:
            if len(self._solved) >= SHAPES_KEPT:
                self._solved.clear()
            known = self._solved[given] = self._solve(arrays)
        for at, (x, dtype) in enumerate(zip(arrays, self._types[0], strict=True)):
            if x.dtype != dtype or not x.flags.carray:
                arrays[at] = self._converted(x, replace(self.inputs[at], shape=x.shape))
        return known[0], arrays, list(known[1])

    def _solve(self, arrays: Arrays) -> tuple[Sizes, list[Any]]:
        sizes = self._sizes_of(arrays)
        shapes = [
            None if kind in self._late else tuple(value_of(n, sizes) for n in shape)
            for kind, shape in enumerate(self._shapes)
        ]
        for spec, kind, x in zip(self.inputs, self._kinds[0], arrays, strict=True):
            if x.shape != (due := shapes[kind] or ()):
                raise TensorizeError(
                    f"The input '{spec.name}' has the shape {list(x.shape)}, and the model takes "
                    f"{list(spec.shape)}. With {_spelled(sizes)}, give it {list(due)}."
                )
        self._check(sizes)
        return sizes, shapes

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
        fitting = nearest_fit(sizes, self._variation.requirements)
        return f", for example to {_spelled(fitting)}" if fitting else ""

    def _laid_out(self, room: Room) -> _Layout:
        table = self._flow.new_table(room.most) if self._flow else None
        return _Layout(room, self._planner.fixed(room), table)

    def _with_room_for(self, sizes: Sizes, cause: Let | None) -> tuple[Executor, _Layout]:
        """`cause` has computed one of the sizes."""
        with self._starting:
            old = self._layout
            if self._started and all(size <= old.room.most[x] for x, size in sizes.items()):
                return self._started, old
            self._started = self._started or self._first_executor()
            try:
                layout = self._laid_out(self._planner.grown(old.room, sizes))
                self._started, self._layout = self._started.replanned(layout.plan), layout
            except (TensorizeError, MemoryError) as error:
                if cause is None:
                    raise
                why = "There is no memory for that." if isinstance(error, MemoryError) else error
                raise TensorizeError(
                    f"{cause.source} makes {cause.symbol} {sizes[cause.symbol]:,}. {why}"
                ) from None
            return self._started, layout


def _short_of_room(check: Check, value: int, sizes: Sizes) -> Let:
    """The check that stopped a run, if more room is all that it needs."""
    if isinstance(check, Guard):
        raise TensorizeError(fault_message(check, value))
    if not isinstance(check, Let):
        found = _spelled({x: sizes[x] for x in sorted(check.symbols, key=str)})
        raise TensorizeError(f"{check}{found and ', and this run has '}{found}. Change the inputs.")
    symbol = check.symbol
    if symbol.low <= value <= symbol.high:
        return check
    computed = f"{value:,}{' or beyond' * (abs(value) == LARGEST)}"
    limit = f"at least {symbol.low:,}" if value < symbol.low else f"at most {symbol.high:,}"
    raise TensorizeError(
        f"{check.source} makes {symbol} {computed}, and it must be {limit}. Change the inputs."
    )


def _start_of(flat: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A small result does not keep a large block alive."""
    part = flat[: math.prod(shape)].reshape(shape)
    return part.copy() if 4 * part.size < flat.size else part


def _padded(plan: Plan, inputs: Arrays) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Inputs and outputs of the plan's sizes, as an executor that copies whole tensors needs."""
    given, made = (
        [aligned_bytes(x.nbytes).view(x.dtype) for x in side]
        for side in (plan.inputs[:-1], plan.outputs)
    )
    for padded, array in zip(given, inputs, strict=True):
        padded[: array.size] = array.reshape(-1)
    return given, made


def _spelled(sizes: Sizes) -> str:
    return ", ".join(f"{symbol}={size}" for symbol, size in sizes.items())
