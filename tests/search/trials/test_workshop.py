"""A trial on a mock GPU whose driver is slow, busy or full."""

import time

import pytest
from support.gpu_plan import cuda_artifact, example
from support.mock_cuda import MockGpu

from tensorize.search.trials import isolation
from tensorize.search.trials import workshop as trials
from tensorize.search.trials.expected import Expected
from tensorize.search.trials.isolation import isolated, off_the_clock
from tensorize.support.errors import MissingToolError

LIMIT_SECONDS = 3


@pytest.fixture
def trial(tmp_path, monkeypatch):
    gpu, artifact, (inputs, y) = MockGpu(tmp_path, monkeypatch), cuda_artifact(), example()
    gpu.teach(artifact.plan.facts, artifact.files)
    artifact.save(path := tmp_path / "m.tzm")
    monkeypatch.setattr(Expected, "load", lambda *_: Expected([*inputs.values()], y, y))
    monkeypatch.setattr(trials, "race", lambda *_: (1.0, 2.0))

    def run(**settings):
        gpu.set(**settings)
        arguments = [None, 0, 0.0, False]
        race = trials.Measurement(trials.race_files, [path] * 3, arguments, LIMIT_SECONDS)
        return trials.Workshop({}, tmp_path, None).measure([race])[0]

    return run


def test_the_drivers_start_does_not_count(trial):
    assert trial(start_seconds=LIMIT_SECONDS + 1) == (1.0, 2.0)


@pytest.mark.parametrize(
    "settings, message", [({"busy": 1}, "DEVICE_UNAVAILABLE"), ({"memory": 200}, "OUT_OF_MEMORY")]
)
def test_a_gpu_that_is_taken_is_no_fault_of_the_candidate(trial, settings, message):
    with pytest.raises(MissingToolError, match=message):
        trial(**settings)


def never_starts():
    with off_the_clock():
        time.sleep(3600)


def test_a_driver_that_never_starts_is_an_error(monkeypatch):
    monkeypatch.setattr(isolation, "LONGEST_PAUSE_SECONDS", 0.1)
    with pytest.raises(MissingToolError, match="did not start"):
        isolated([never_starts], 3600)


def test_the_budget_ends_even_a_start(tmp_path):
    workshop = trials.Workshop({}, tmp_path, None)
    workshop.deadline = time.monotonic() + 0.2
    with pytest.raises(trials.OutOfTime):
        workshop.in_children([never_starts], 3600)
