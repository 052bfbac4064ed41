"""Configurations as MetaSchedule traces that hold decisions and nothing else.

A configuration may change a packed weight's shape, which no schedule primitive can. So a trace
only samples each knob and notes the choice on an empty function, and the target makes the code.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import s_tir
from tvm.script import tirx as T

from tensorize.kernels.kernel import Config
from tensorize.search.task import Task

# The chance that a random sample leaves a knob as the default has it, on top of its even share.
NEAR_DEFAULT = 0.4


@T.prim_func(s_tir=True)
def _empty() -> None:
    with T.sblock("root"):
        T.evaluate(0)


class Traces:
    """Translates between one task's configurations and traces, whose decisions are positions."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.module = tvm.IRModule({"main": _empty})
        self._knobs = dict(task.space.knobs)
        self._default = task.in_full(task.space.default)
        # A normalised configuration may hold values that no knob lists. They are added here.
        self._values = {name: list(values) for name, values in self._knobs.items()}
        self._configs: dict[tuple[int, ...], Config | None] = {}

    def sample(self, schedule: Any, positions: Sequence[int] | None = None) -> None:
        root = schedule.get_sblock("root", func_name="main")
        for number, (name, values) in enumerate(self._values.items()):
            listed, default = len(self._knobs[name]), self._default[name]
            chances = [
                (1 - NEAR_DEFAULT) / listed * (at < listed) + NEAR_DEFAULT * (value == default)
                for at, value in enumerate(values)
            ]
            decision = None if positions is None else positions[number]
            choice = schedule.sample_categorical(list(range(len(values))), chances, decision)
            schedule.annotate(root, name, choice)

    def schedule_of(self, config: Config) -> Any:
        positions, full = [], self.task.in_full(config)
        for name, values in self._values.items():
            value = full[name]
            if value not in values:
                values.append(value)
            positions.append(values.index(value))
        schedule = s_tir.Schedule(self.module)
        self.sample(schedule, positions)
        return schedule

    def config_of_module(self, module: Any) -> Config | None:
        """Normalised, and so None for an invalid one."""
        notes = module["main"].body.block.annotations
        positions = tuple(int(notes[name]) for name in self._values)
        if positions not in self._configs:
            pairs = zip(self._values.items(), positions, strict=True)
            chosen = {name: values[at] for (name, values), at in pairs}
            self._configs[positions] = self.task.space.normalise(chosen)
        return self._configs[positions]

    def mutated(self, trace: Any, count: int, rng: random.Random) -> Any:
        """With other values for so many knobs, most often values near their present ones."""
        # Each knob is sampled and then noted, after the step that finds the block.
        steps = [(2 * at + 1, len(x)) for at, x in enumerate(self._knobs.values()) if len(x) > 1]
        for number, listed in rng.sample(steps, min(count, len(steps))):
            step = trace.insts[number]
            now = int(trace.get_decision(step))
            chances = [at != now and 1 / abs(at - now) for at in range(listed)]
            trace = trace.with_decision(step, rng.choices(range(listed), chances)[0], True)
        return trace
