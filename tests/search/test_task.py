from collections import Counter

from tensorize.search.records.record import Record
from tensorize.search.task import Task, most_promising


def trials_given(seconds_by_task):
    tasks, counts = list(seconds_by_task), Counter()
    for trial in range(100):
        task = most_promising(tasks, tasks)
        times = dict.fromkeys(("seconds", "default_seconds"), seconds_by_task[task])
        task.remember(Record(key=task.key, chip="", device="", config={"n": trial}, **times))
        counts[task.key] += 1
    return counts


def test_trials_go_where_the_time_goes():
    tasks = Task("often", None, 100, uses=3), Task("once", None, 100), Task("tiny", None, 1)
    counts = trials_given(dict(zip(tasks, (1.0, 1.0, 0.01), strict=True)))
    assert 70 < counts["often"] < 80 and counts["tiny"] <= 1


def test_of_two_equal_times_the_less_efficient_gets_more():
    counts = trials_given({Task("efficient", None, 100): 1.0, Task("wasteful", None, 50): 1.0})
    assert counts["wasteful"] > 3 * counts["efficient"] > 0
