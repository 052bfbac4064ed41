import pytest
from support.small_models import floats, prepare, relax_model
from tvm.relax import op

from tensorize.graph.ir import Opaque
from tensorize.targets.cuda import source as cuda
from tensorize.targets.rocm import source as rocm


def is_restricted(body, chip):
    program = prepare(relax_model(body, {"x": floats(4, 64)}), chip)
    target, kernel = program.target, max(program.kernels, key=lambda x: isinstance(x, Opaque))
    is_opaque = isinstance(kernel, Opaque)
    code = target.generate_opaque(kernel) if is_opaque else target.generate(kernel, None)
    if chip == "sm_80":
        return "__restrict__" in cuda.cuda_source([cuda.lower("k", code.function, chip)], chip)
    facts = target.architecture
    return "noalias" in rocm.llvm_source([rocm.lower("k", code.function, facts)], facts)


@pytest.mark.parametrize("chip", ["sm_80", "gfx942"])
def test_pointers_are_restricted_only_where_no_thread_can_read_anothers_results(chip):
    assert is_restricted(lambda _, x: op.nn.relu(x), chip)
    assert not is_restricted(lambda _, x: op.nn.softmax(x), chip)
    assert not is_restricted(lambda _, x: op.cumsum(x, 1), chip)
