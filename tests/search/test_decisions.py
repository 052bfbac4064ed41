import numpy as np
import pytest
from support.onnx_graphs import model, node
from support.small_models import floats

import tensorize
from tensorize.graph.choices import Choice
from tensorize.search import decisions, tuning
from tensorize.search.records.database import Database

X = floats(24, 48)


def siblings():
    nodes = [node("MatMul", f"x w{x}", x) for x in "ab"]
    nodes += [node("Softmax", "a", "p"), node("Softmax", "b", "q"), node("Add", "p q")]
    return model(nodes, {"x": X}, {f"w{x}": floats(48, 32, seed=ord(x)) for x in "ab"})


@pytest.fixture
def tuned(monkeypatch, tmp_path):
    worker = tuning.WORKER

    def run(call, trials=16):
        code = f"from support import tuning_faults; tuning_faults.{call}; {worker}"
        monkeypatch.setattr(tuning, "WORKER", code)
        result = tensorize.tune(siblings(), db=tmp_path / "tuned.db", trials=trials, threads=1)
        records = Database(tmp_path / "tuned.db").records()
        return result, [x for x in records if x.key.startswith("choice.")]

    return run


def products(db):
    built = tensorize.compile(siblings(), db=db)
    np.testing.assert_allclose(
        built.run({"x": X})["Y"], tensorize.compile(siblings()).run({"x": X})["Y"], atol=1e-2
    )
    return sum("MatMul" in x.source for x in built._artifact.plan.steps)


def test_an_option_that_wins_is_compiled_and_its_kernels_are_searched(tuned):
    result, records = tuned("scripted_models(0.5, 0.8)")
    (decision,), (whole,), (kernel,) = result.decisions, result.models, result.kernels
    assert (decision.kind, decision.default, decision.option) == ("siblings", "merged", "apart")
    assert kernel.uses == 2 and kernel.trials == 16 and products(result.db) == 2
    assert whole.tuned_ms / whole.default_ms == pytest.approx(0.8)
    assert "siblings apart in place of merged" in str(result) and "1.25x" in str(result)
    again, later = tuned("scripted_models(2, 2)", trials=0)
    assert again.decisions == result.decisions and later == records


@pytest.mark.parametrize(
    "call",
    ["scripted_models(0.99, 0.5)", "scripted_models(0.5, 1.1)", "scripted_models(0.5, 0.5, False)"],
    ids=["within the noise", "the whole is slower", "another result"],
)
def test_tuning_never_loses(tuned, call):
    result, records = tuned(call)
    assert records and not result.decisions and products(result.db) == 1
    assert "Nothing to gain" in str(result)


def test_options_share_a_variant_only_if_their_nodes_differ():
    def option(*sources):
        return decisions.Option(Choice("", "", (), "", sources), "")

    a, b, c = option("x", "y"), option("y"), option("z")
    assert decisions._apart([a, b, c]) == [[a, c], [b]]


def test_an_option_pays_for_the_kernels_that_it_adds_and_for_the_next():
    choice, fused = Choice("", "", (), "", ("qk", "pv")), ["q", "pv", "out", "norm"]
    apart = ["q", "qk", "scale", "softmax", "pv", "out", "norm"]
    assert decisions._steps(choice, apart, fused) == [1, 2, 3, 4, 5]
    assert decisions._steps(choice, fused, apart) == [1, 2]
