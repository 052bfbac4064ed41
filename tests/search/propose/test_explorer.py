"""The search, on a made-up space whose times are known."""

import itertools
import math
import sys
import types
from dataclasses import replace

import pytest

from tensorize.kernels.kernel import Space
from tensorize.search.propose.explorer import Explorer
from tensorize.search.records.record import Record, spell
from tensorize.search.task import Task
from tensorize.workarounds.stock_intrinsics import MODULE


@pytest.fixture(autouse=True)
def without_stock_intrinsics(monkeypatch):
    if MODULE not in sys.modules:
        monkeypatch.setitem(sys.modules, MODULE, types.ModuleType(MODULE))


class Bowl(Space):
    """Fastest at x=7, y=1, z=5 and order "nm". A z over 6 means 6.5, which no knob lists."""

    knobs = default = None
    starts = ()

    def __init__(self, size):
        self.knobs = {**dict.fromkeys("xyz", tuple(range(size))), "order": ("mn", "nm")}
        self.default = {"x": 1, "y": 2, "z": 0, "order": "mn"}

    def normalise(self, config):
        if config["x"] == config["y"]:
            return None
        return {**config, "z": 99 if config["z"] > 6 else config["z"]}

    def features(self, config):
        return [config["x"], config["y"], config["z"], config["order"] == "nm"]

    def seconds(self, config):
        x, y, z, swapped = self.features(config)
        return 10 + abs(x - 7) + abs(y - 1) + abs(min(z, 6.5) - 5) - 2 * swapped

    def every(self):
        rows = itertools.product(*self.knobs.values())
        configs = (self.normalise(dict(zip(self.knobs, row, strict=True))) for row in rows)
        return list({spell(config): config for config in configs if config}.values())


def measure(task, config):
    times = task.space.seconds(config), task.space.seconds(task.default)
    record = Record(
        key=task.key,
        chip="",
        device="",
        config=config,
        seconds=times[0],
        default_seconds=times[1],
        features=task.features(config),
    )
    task.remember(record)
    return record


def search(task, trials, seed=0):
    explorer, tried = Explorer([task], seed), []
    while len(tried) < trials and (batch := explorer.propose(task, 4)):
        for config in batch:
            measure(task, config)
        tried += batch
    return tried


def test_a_small_space_is_tried_once_through_across_runs():
    task = Task("bowl", Bowl(3), macs=1)
    tried = search(task, 12) + search(task, math.inf)
    assert sorted(map(spell, [*tried, task.default])) == sorted(map(spell, task.space.every()))


def test_the_search_comes_close_in_a_small_part_of_the_space():
    task = Task("bowl", Bowl(12), macs=1)
    best = min(map(task.space.seconds, search(task, 48)))
    as_good = [config for config in task.space.every() if task.space.seconds(config) <= best]
    assert len(task.space.every()) > 2000
    assert len(as_good) <= 8


def test_stored_records_train_the_model_for_a_new_task():
    taught, new = Task("taught", Bowl(12), macs=1), Task("new", Bowl(12), macs=1)
    for config in taught.space.every()[::13]:
        measure(taught, config)
    proposed = Explorer([taught, new], seed=0).propose(new, 8)
    # The default takes 22, and its best neighbour 16.
    assert min(map(new.space.seconds, proposed)) <= 11


def records_of_another_shape():
    taught = Task("taught", Bowl(12), macs=1)
    return [measure(taught, config) for config in taught.space.every()[::13]]


def best_of_first_batch(space, others):
    task = Task("new", space, macs=1)
    return min(map(space.seconds, Explorer([task], 0, others).propose(task, 4)))


def test_the_features_of_other_workloads_train_the_model():
    assert best_of_first_batch(Bowl(12), records_of_another_shape()) <= 11
    assert best_of_first_batch(Bowl(12), []) >= 16


def test_features_of_another_length_teach_nothing():
    shorter = [replace(x, features=x.features[:3]) for x in records_of_another_shape()]
    assert best_of_first_batch(Bowl(12), shorter) >= 16


def test_estimates_teach_nothing_and_absurd_numbers_do_no_harm():
    records = records_of_another_shape()
    assert best_of_first_batch(Bowl(12), [replace(x, evidence="estimated") for x in records]) >= 16
    absurd = replace(records[0], key="odd", features=(1e300,) * 4, seconds=1e-320)
    assert best_of_first_batch(Bowl(12), [*records, absurd]) <= 11


def key(m, instruction="fma", b="constant"):
    return f"{instruction} batch=1 m={m} n=64 k=3x3x8 a=float32[{m},1] b={b} c=[64,1]"


def test_the_first_trial_is_what_won_on_the_nearest_shape():
    def won(name, x, seconds=0.5, **more):
        config = {"x": x, "y": 11, "z": 3, "order": "mn", **more}
        times = {"seconds": seconds, "default_seconds": 1.0}
        return Record(key=name, chip="other", device="other", config=config, **times)

    others = [
        won(key(400), 2),
        won(key(110), 3, seconds=0.7),
        won(key(110), 4, a_knob_that_is_not_here=1),
        won(key(100, b="float32[64,1]"), 5),
        won(key(100, instruction="dot"), 6),
        won(key(101), 7, seconds=1.2),
        won("a key in another form", 8),
    ]
    task = Task(key(100), Bowl(12), macs=1)
    assert Explorer([task], 0, others).propose(task, 1) == [
        {"x": 4, "y": 11, "z": 3, "order": "mn"}
    ]
    assert not task.records


def test_the_starts_of_a_space_are_tried():
    task = Task("bowl", Bowl(12), macs=1)
    task.space.starts = [{"x": 11, "y": 10, "z": z, "order": "mn"} for z in range(3)]
    assert all(start in search(Task("bowl", task.space, macs=1), 12) for start in task.space.starts)


def test_a_seed_fixes_the_order():
    first, again, other = (search(Task("bowl", Bowl(12), macs=1), 16, seed) for seed in (1, 1, 2))
    assert first == again != other
