from support.small_models import prepare, relax_model, small_integers
from tvm import relax
from tvm.relax import op

from tensorize.search.extract import extract
from tensorize.search.propose.traces import Traces


def test_a_knob_that_is_left_out_stays_off_though_the_default_has_it_on():
    weights = relax.const(small_integers((128, 128, 3, 3)))

    def body(_, x):
        for _ in range(3):
            x = op.nn.conv2d(x, weights, padding=1)
        return x

    program = prepare(relax_model(body, {"x": small_integers((1, 128, 28, 28))}), "x86:avx512")
    task = next(x for x in extract([program]) if x.default.get("direct"))
    plain = task.space.default_as_mapped
    assert "direct" not in plain
    traces = Traces(task)
    for config in (plain, task.default, *task.space.starts):
        assert traces.config_of_module(traces.schedule_of(config).mod) == config
