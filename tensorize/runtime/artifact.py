"""A compiled model: binaries, weights and a launch plan."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorize.runtime import archive
from tensorize.runtime.flow import Flow
from tensorize.runtime.steps import Check, Guard, Let, Place, Step
from tensorize.runtime.weights import WeightPool
from tensorize.sizes import Extent, Symbol
from tensorize.sizes.requirement import Requirement
from tensorize.sizes.stored import decode, encode
from tensorize.sizes.tensors import TensorSpec
from tensorize.support.memory import aligned_bytes


class Variation(NamedTuple):
    """With one, a plan's extents and byte counts may be sizes, its guards and its places in the
    arena and the state hold the numbers of buffers, and the input after its last is the table of
    sizes.
    """

    # Those of the inputs.
    symbols: tuple[Symbol, ...]
    requirements: tuple[Requirement, ...]
    # For each GPU kernel whose grid varies.
    blocks: Mapping[str, Extent]


@dataclass(frozen=True)
class Plan:
    target: str
    executor: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    arena_bytes: int
    steps: tuple[Step, ...]
    guards: tuple[Guard, ...]
    # The instructions that the kernels were built on.
    instructions: tuple[str, ...]
    # What the executor must know besides; each executor defines its own.
    facts: Mapping[str, Any]
    variation: Variation | None = None
    # Without one, each step is launched once, in order.
    flow: Flow | None = None
    # Memory that starts as zeros, and that each run finds as the last one left it.
    state_bytes: int = 0

    @property
    def places(self) -> list[Place]:
        """Each step's arguments, and then what the flow reads."""
        read = self.flow.places if self.flow else []
        return [*(place for step in self.steps for place in step.arguments), *read]

    def with_places(self, change: Callable[[Place], Place]) -> Plan:
        def moved(check: Any) -> Any:
            if isinstance(check, Guard):
                return check._replace(offset=change(check.place).at)
            is_read = isinstance(check, Let) and isinstance(check.value, Place)
            return check._replace(value=change(check.value)) if is_read else check

        steps = tuple(x._replace(arguments=tuple(map(change, x.arguments))) for x in self.steps)
        return replace(self, steps=steps).with_checks(moved)

    def with_checks(self, change: Callable[[Any], Check]) -> Plan:
        guards: Any = tuple(map(change, self.guards))
        return replace(self, guards=guards, flow=self.flow and self.flow.with_checks(change))

    @property
    def platform(self) -> str:
        """The executor, or for a CPU the architecture."""
        return self.facts.get("architecture", self.executor)

    def to_json(self) -> dict[str, Any]:
        data = asdict(replace(self, variation=None, flow=None))
        data |= {"variation": self.variation, "flow": self.flow and self.flow.to_json()}
        return {key: value for key, value in data.items() if value is not None}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Plan:
        def specs(key: str) -> tuple[TensorSpec, ...]:
            return tuple(TensorSpec(**(x | {"shape": tuple(x["shape"])})) for x in data[key])

        variation = None
        if data.get("variation"):
            symbols, requirements, blocks = data["variation"]
            variation = Variation(
                tuple(symbols), tuple(Requirement(*x) for x in requirements), blocks
            )
        return Plan(
            target=data["target"],
            executor=data["executor"],
            inputs=specs("inputs"),
            outputs=specs("outputs"),
            arena_bytes=data["arena_bytes"],
            steps=_steps(data["steps"]),
            guards=tuple(
                Guard(at, source, n, tuple(names)) for at, source, n, names in data["guards"]
            ),
            instructions=tuple(data["instructions"]),
            facts=data["facts"],
            variation=variation,
            flow=Flow.from_json(data["flow"]) if "flow" in data else None,
            state_bytes=data.get("state_bytes", 0),
        )


def plan_of_bytes(
    target: str,
    executor: str,
    facts: Mapping[str, Any],
    steps: Sequence[Any],
    arena_bytes: int,
    *tensor_bytes: Sequence[int],
) -> Plan:
    """As a bundle holds one: the steps as JSON, then the sizes of the inputs and of the outputs."""
    inputs, outputs = (tuple(TensorSpec("", (n,), "uint8") for n in x) for x in tensor_bytes)
    return Plan(target, executor, inputs, outputs, arena_bytes, _steps(steps), (), (), facts)


def _steps(listed: Sequence[Any]) -> tuple[Step, ...]:
    return tuple(
        Step(kernel, tuple(Place(*place) for place in places), source)
        for kernel, places, source in listed
    )


def digest_of(content: bytes) -> str:
    """A GPU's binary is run, and the text beside it emulated, so neither may change alone."""
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True, eq=False)
class Artifact:
    plan: Plan
    weights: np.ndarray
    files: Mapping[str, bytes]
    # What the weights are mapped from.
    mapped: archive.MappedFile | None = None

    def __deepcopy__(self, _: Any) -> Artifact:
        return self  # it never changes, and its weights are large

    def __reduce__(self) -> tuple[Any, ...]:
        plan = json.dumps(self.plan.to_json(), default=encode)
        return _unpickled, (plan, self.intact_weights(), dict(self.files))

    def intact_weights(self) -> np.ndarray:
        if self.mapped:
            self.mapped.check()
        return self.weights

    def save(self, path: str | Path) -> None:
        entry = archive.Entry(self.plan.to_json(), self.files)
        archive.write(path, {archive.MAIN: entry}, self.intact_weights())

    @staticmethod
    def load(path: str | Path, entry: str | None = None) -> Artifact:
        with archive.explaining_damage(path):
            (plan, files), weights, mapped = archive.read(path, entry)
            loaded = Artifact(Plan.from_json(plan), weights, files, mapped)
            for name, digest in loaded.plan.facts.get("digests", {}).items():
                if digest_of(files[name]) != digest:
                    raise ValueError(f"{name} is not the file that it was compiled with")
            return loaded


def save_entries(artifacts: Mapping[str, Artifact], path: str | Path) -> None:
    """One file, which holds each weight once however many of them have it."""
    pool = WeightPool(sum(x.weights.size for x in artifacts.values()))

    def shared(artifact: Artifact) -> archive.Entry:
        weights = artifact.intact_weights()

        @functools.cache
        def moved(place: Place) -> Place:
            if place.region != "weights":
                return place
            own = weights[place.at : place.at + place.nbytes]
            return place._replace(at=pool.add(place.nbytes, lambda to: np.copyto(to, own)))

        return archive.Entry(artifact.plan.with_places(moved).to_json(), artifact.files)

    entries = {name: shared(artifact) for name, artifact in artifacts.items()}
    archive.write(path, entries, pool.weights)


def _unpickled(plan: str, weights: np.ndarray, files: Mapping[str, bytes]) -> Artifact:
    aligned = aligned_bytes(weights.size)
    aligned[:] = weights
    return Artifact(Plan.from_json(json.loads(plan, object_hook=decode)), aligned, files)
