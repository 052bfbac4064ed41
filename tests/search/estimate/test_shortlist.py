import itertools

from support.products import task_of

from tensorize.search.estimate.shortlist import shortlist
from tensorize.search.records.record import spell


def test_a_small_space_runs_out_and_has_no_repeats():
    task = task_of("cuda:sm_80", "float16", m=16, n=16, k=64)
    every = itertools.product(*task.space.knobs.values())
    valid = (task.space.normalise(dict(zip(task.space.knobs, x, strict=True))) for x in every)
    expected = {spell(config) for config in valid if config} - {spell(task.default)}
    assert sorted(map(spell, shortlist(task, 0))) == sorted(expected) != []
