"""Seeded random graphs, element by element against float64. `--graphs N` draws more of them."""

import numpy as np
import onnx
import pytest
from support.bounded import Bounded
from support.drawn_graphs import Graph, shrunk, steps_of

import tensorize

EMULATED = (
    *("cuda:sm_80", "rocm:gfx942", "intel:pvc", "aarch64:sme", "x86:sapphirerapids"),
    *("cuda:sm_90", "rocm:gfx1100", "intel:bmg", "aarch64:neoverse-v1", "x86:znver4"),
)
USUAL_COUNT, SLOW_COUNT = 120, 600


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        option = metafunc.config.getoption
        metafunc.parametrize(
            "seed", range(option("--graphs") or (SLOW_COUNT if option("--slow") else USUAL_COUNT))
        )


def target_of(seed):
    """Every tenth is emulated, the long chains among them in their turn."""
    turn, place = divmod(seed, 10)
    return EMULATED[turn % len(EMULATED)] if place == turn // len(EMULATED) % 10 else "host"


def fault_of(graph, target):
    try:
        results = tensorize.compile(graph.model(), target).run(graph.inputs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    with np.errstate(all="ignore"):
        for name, known in graph.outputs.items():
            got = results[name]
            if (got.shape, got.dtype.name) != (known.shape, known.dtype):
                return f"{name} is {got.dtype}{got.shape}, not {known.dtype}{known.shape}"
            if len(places := np.argwhere(known.faults_in(got))):
                at = tuple(places[0].tolist())
                right = f"{known.middle[at]} +- {known.reach[at]}"
                return f"{len(places)} of {name} are wrong: at {at}, {got[at]} is not {right}"
    return None


def test_every_element_is_right(seed):
    steps, target = steps_of(seed), target_of(seed)
    if fault_of(Graph(seed, steps), target):
        small = Graph(seed, shrunk(steps, lambda fewer: fault_of(Graph(seed, fewer), target)))
        nodes = "\n".join(map(onnx.printer.to_text, small.nodes))
        given = {
            name: (x.dtype.name, small.dimensions[name], x.shape)
            for name, x in small.inputs.items()
        }
        numbers = {name: x for name, x in small.constants.items() if x.size < 5}
        pytest.fail(f"On {target}: {fault_of(small, target)}\n{given}\n{numbers}\n{nodes}", False)


def test_most_elements_are_judged_closely():
    shares = []
    for seed in range(40):
        for known in Graph(seed, steps_of(seed)).outputs.values():
            shares.append(np.mean(~(known.reach > 0.02 * abs(1.0 * known.middle))))
    assert np.mean(shares) > 0.8


def test_a_small_error_beside_a_large_value_is_a_fault():
    known = Bounded(np.array([1e9, 1, np.nan, np.inf]), np.array([100, 1e-6, 0, 0]), "float32")
    with np.errstate(all="ignore"):
        assert not known.faults_in(np.array([1e9 + 64, 1, np.nan, np.inf], "float32")).any()
        assert known.faults_in(np.array([np.nan, 1.0001, 0, 3e38], "float32")).all()


def test_a_failing_graph_is_shrunk_to_its_cause():
    assert shrunk(list(range(40)), lambda steps: {7, 31} <= set(steps)) == [7, 31]
