import copy

import numpy as np
import onnx
import pytest
from scipy import stats
from support.command_line import run_json
from support.variable_models import Script

import tensorize

COUNT = 20_000
# A right generator falls below this once in a million seeds, and these seeds are fixed.
UNLIKELY = 1e-6


def drawing():
    s = Script(x=["count"])
    return s.model(
        s.RandomNormalLike("x", mean=3.0, scale=2.0),
        s.RandomUniformLike("x", low=-1.0, high=4.0, seed=5.0),
        s.Bernoulli("x"),
        s.Multinomial(np.log([[1.0, 2.0, 7.0]]), sample_size=COUNT),
        s.RandomNormalLike("x", mean=3.0, scale=2.0),
    )


def run(model, count=COUNT):
    return list(model.run({"x": np.full(count, 0.2, "float32")}).values())


@pytest.fixture(scope="module")
def compiled():
    return tensorize.compile(drawing())


def test_each_has_its_distribution(compiled):
    normal, uniform, coins, classes, other = run(copy.copy(compiled))
    assert stats.kstest(normal, stats.norm(3, 2).cdf).pvalue > UNLIKELY
    assert stats.kstest(uniform, stats.uniform(-1, 5).cdf).pvalue > UNLIKELY
    assert stats.binomtest(int(coins.sum()), COUNT, 0.2).pvalue > UNLIKELY
    due = COUNT * np.array([0.1, 0.2, 0.7])
    assert stats.chisquare(np.bincount(classes[0]), due).pvalue > UNLIKELY
    for a, b in (normal, other), (normal[1:], normal[:-1]), (normal, uniform):
        assert stats.pearsonr(a, b).pvalue > UNLIKELY


def test_each_run_draws_anew_and_a_fresh_model_repeats_the_series(compiled, tmp_path):
    compiled.save(tmp_path / "m.tzm")
    models = (tensorize.load(tmp_path / "m.tzm", threads=n) for n in (1, 2))
    series, again = ([run(model, n) for n in (9, 9, COUNT)] for model in models)
    np.testing.assert_equal(series, again)
    assert not np.isin(series[0][0], series[1][0]).any()


@pytest.mark.parametrize("target", ["cuda:sm_80", "aarch64:neoverse-v1"])
def test_every_target_draws_the_same(compiled, target):
    here, there = copy.copy(compiled), tensorize.compile(drawing(), target)
    for count in 5, 300:
        for got, wanted in zip(run(there, count), run(here, count), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5)


def test_each_iteration_draws_anew():
    s = Script(x=[4])
    rows = s.repeat(50, True, lambda t, _: (True, t.RandomUniformLike("x")))
    assert len(np.unique(run(tensorize.compile(s.model(rows)), 4))) == 200


def test_it_is_compared_with_other_engines_at_fixed_draws(tmp_path):
    onnx.save(drawing(), tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", x=np.linspace(0, 1, 10, dtype="float32"))
    given = tmp_path / "m.onnx", "--inputs", tmp_path / "in.npz"
    verified = run_json("verify", *given)
    assert verified["ok"] and "fixed value for each draw" in str(verified)
    assert not run_json("bench", *given, "--against", "onnxruntime")["disagreements"]
