"""Time a compiled model, alone or against other engines, once their outputs are seen to agree."""

import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING, Any

from tensorize.frontend.workload import Arrays, Workload
from tensorize.measure.inputs import from_carriers, made_up_inputs
from tensorize.measure.peers import Engine, start_peer
from tensorize.measure.timing import interleave
from tensorize.runtime.model import Model
from tensorize.support.errors import MissingToolError

if TYPE_CHECKING:
    from tensorize.measure.compare import Difference

OURS = "tensorize"
SECONDS_EACH = 2.0


@dataclass(frozen=True)
class Race:
    threads: int
    # One for each engine, ours first; none if any peer's outputs differ.
    results: list[dict[str, Any]]
    disagreements: list[str]
    # Whether every turn began with no other thread of the process running.
    quiet: bool = True
    # As JSON, where it was asked for.
    profile: dict[str, Any] | None = None

    def median_ms(self, engine: str) -> float:
        return next(float(x["median_ms"]) for x in self.results if x["engine"] == engine)


def race(
    model: Model,
    workload: Workload | None = None,
    peers: Sequence[str] = (),
    *,
    precision: str = "keep",
    inputs: Arrays | None = None,
    seconds: float | None = None,
) -> Race:
    """Peers need the workload, and get as many threads as the model has."""
    require_hardware(model)
    is_given, inputs = inputs is not None, inputs_for(model, inputs)
    if peers and not is_given:
        inputs = _comparable(model, inputs)
    run = partial(model.run, inputs)
    engines = {OURS: Engine(metadata.version("tensorize"), run(), run, precision)}
    with ExitStack() as stack:
        disagreements = []
        for name in peers:
            assert workload
            peer = start_peer(name, workload, inputs, model.threads, precision)
            engines[name] = stack.enter_context(peer)
            disagreements += [
                f"{x.detail} as in {name}" if x.differs else x.detail
                for x in differences_from(
                    engines[name], engines[OURS].outputs, workload, precision, inputs
                )
                if not x.ok
            ]
        if disagreements:
            return Race(model.threads, [], disagreements)
        timings = interleave({name: x.run for name, x in engines.items()}, seconds or SECONDS_EACH)
    results = [
        result_of(name, engines[name].version, engines[name].precision if workload else None, x)
        for name, x in timings.samples.items()
    ]
    return Race(model.threads, results, [], timings.quiet)


def result_of(
    engine: str, version: str, precision: str | None, seconds: Sequence[float]
) -> dict[str, Any]:
    return {
        "engine": engine,
        "version": version,
        "precision": precision,
        "median_ms": 1e3 * statistics.median(seconds),
        "min_ms": 1e3 * min(seconds),
        "samples": len(seconds),
    }


def require_hardware(model: Model) -> None:
    if model.evidence != "hardware":
        raise MissingToolError(
            f"This machine is no {model.target}, and the time of emulated code means nothing. "
            "Run `bench` on that chip, or for --target host; `verify` checks the answers here, "
            "and `bundle pack` takes kernels to a GPU machine."
        )


def inputs_for(model: Model, given: Arrays | None) -> Arrays:
    return made_up_inputs(model.inputs) if given is None else from_carriers(given, model.inputs)


def tolerance_between_engines(workload: Workload, precision: str, drifts: bool = False) -> float:
    from tensorize.measure.compare import default_tolerance
    from tensorize.measure.nodes import MOST_DRIFT, quantises

    return max(default_tolerance(workload, precision), MOST_DRIFT * (drifts or quantises(workload)))


def differences_from(
    peer: Engine, ours: Arrays, workload: Workload, precision: str, inputs: Arrays
) -> "list[Difference]":
    from tensorize.measure.compare import compare  # an artifact needs no TVM
    from tensorize.measure.nodes import terms_of

    # A peer in 16 bits rounds every tensor, and not only the operands of products.
    tolerance = tolerance_between_engines(workload, precision, drifts=peer.precision != "keep")
    return compare(ours, peer.outputs, tolerance, terms_of(workload, inputs))


def _comparable(model: Model, made_up: Arrays) -> Arrays:
    """Positive inputs, if they give finite results and the usual ones do not."""
    from tensorize.measure.compare import is_finite

    if is_finite(model.run(made_up)):
        return made_up
    positive = made_up_inputs(model.inputs, positive=True)
    return positive if is_finite(model.run(positive)) else made_up
