import numpy as np
import pytest

from tensorize.runtime.artifact import Artifact, Plan
from tensorize.runtime.steps import Place, Step
from tensorize.search.trials.model_check import times_by_key
from tensorize.search.trials.timing import cautious_times, in_turns, rotated


@pytest.mark.parametrize(("most_bytes", "starts"), [(0, [0, 0, 0]), (256, [0, 128, 0])])
def test_launches_take_copies_of_the_weights_in_turn(most_bytes, starts):
    step = Step("kernel", (Place("input", 0, 8), Place("weights", 64, 36)), "")
    plan = Plan("host", "cpu", (), (), 0, (step,), (), (), {})
    result = rotated(Artifact(plan, np.arange(100, dtype=np.uint8), {}), 3, most_bytes)
    for step, start in zip(result.plan.steps, starts, strict=True):
        given, weight = step.arguments
        assert (given.at, weight.at) == (0, start + 64)
        assert list(result.weights[weight.at :][: weight.nbytes]) == list(range(64, 100))


def test_sides_take_turns_to_go_first():
    order = []
    results = in_turns("ab", lambda side: order.append(side) or side, first=1)
    assert (order, results) == (["b", "a"], ["a", "b"])


def test_neither_a_few_lucky_rounds_nor_a_disturbed_default_make_a_gain():
    steady = np.ones(10)
    assert cautious_times(np.array([0.5] * 4 + [1] * 6), steady, False) == (1, 1)
    assert cautious_times(steady, np.array([1] * 4 + [3] * 6), False) == (1, 1)
    assert cautious_times(steady * 0.8, steady, True) == (0.8, 1)


def test_a_proof_needs_nearly_every_round():
    steady, mostly = np.ones(10), np.array([0.8] * 7 + [1.2] * 3)
    assert cautious_times(mostly, steady, False) == (0.8, 1)
    assert cautious_times(mostly, steady, True) == (1, 1)
    assert cautious_times(np.tile(mostly, 10), np.ones(100), True) == (0.8, 1)


def test_a_kernel_is_charged_for_slowing_the_next():
    default = np.ones((5, 5))
    tuned = default * [0.8, 1.3, 0.8, 0.5, 0.9]
    times = times_by_key(tuned, default, ["a", None, "a", "b", None])
    assert times == {"a": pytest.approx((0.95, 1)), "b": (0.5, 1)}
