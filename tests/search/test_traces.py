from small_models import prepare, relax_model, small_integers
from tvm import relax
from tvm.relax import op

from tensorize.search.extract import extract
from tensorize.search.traces import Traces


def test_a_knob_that_is_left_out_stays_off_though_the_default_has_it_on():
    weights = relax.const(small_integers((64, 64, 3, 3)))
    model = relax_model(
        lambda _, x: op.nn.conv2d(x, weights, padding=1), {"x": small_integers((1, 64, 7, 7))}
    )
    (task,) = extract([prepare(model, "x86:avx512")])
    plain = task.space.default_as_mapped
    assert task.default["direct"] == 1 and "direct" not in plain
    traces = Traces(task)
    for config in (plain, task.default, *task.space.starts):
        assert traces.config_of_module(traces.schedule_of(config).mod) == config
