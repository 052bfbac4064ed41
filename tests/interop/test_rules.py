import subprocess
import sys

import numpy as np
import pytest
import tvm
from support.small_models import small_integers
from tvm import te, topi
from tvm.s_tir import meta_schedule as ms

import tensorize
from tensorize.support import host
from tensorize.targets.parse import parse_target
from tensorize.workarounds.stock_intrinsics import MODULE, hide_stock_intrinsics

CUDA = "nvidia/nvidia-a100"


@pytest.fixture(autouse=True)
def without_stock_intrinsics(monkeypatch):
    """They take a minute to load."""
    if MODULE not in sys.modules:
        monkeypatch.setitem(sys.modules, MODULE, type(sys)(MODULE))


def cpu():
    own = parse_target("host")
    return tvm.target.Target({**own.tvm_target(own.chip.features).export(), "num-cores": 2})


def einsum(text, sizes, types=("float32",) * 3, after=None):
    (left, right), out = text.split("->")[0].split(","), text.split("->")[1]
    a, b = (
        te.placeholder([sizes[x] for x in own], dtype, name)
        for own, dtype, name in zip((left, right), types, "AB", strict=False)
    )
    summed = {x: te.reduce_axis((0, sizes[x]), x) for x in left if x not in out}

    def element(*at):
        point = dict(zip(out, at, strict=True)) | {x: y.var for x, y in summed.items()}
        first, second = (
            x(*map(point.get, own)).astype(types[2]) for x, own in ((a, left), (b, right))
        )
        return te.sum(first * second, list(summed.values()))

    c = te.compute([sizes[x] for x in out], element, "C", varargs_names=list(out))
    return te.create_prim_func([a, b, after(c) if after else c])


def convolution(layout, dtype="float32"):
    shapes = (
        ((2, 8, 16, 16), (6, 8, 3, 3)) if layout == "nchw" else ((2, 16, 16, 16), (3, 3, 16, 32))
    )
    a, b = (te.placeholder(x, dtype, name) for x, name in zip(shapes, "AB", strict=True))
    out = getattr(topi.nn, f"conv2d_{layout}")(a, b, 1, 1, 1, out_dtype="float32")
    return te.create_prim_func([a, b, topi.nn.relu(out)])


def space_for(ours, kind):
    """TVM's defaults are named, since finding them would need its intrinsics."""
    defaults = {"postprocs": ms.Postproc.create(kind), "mutator_probs": ms.Mutator.create(kind)}
    return ms.space_generator.PostOrderApply(sch_rules=tensorize.schedule_rules(ours), **defaults)


def designs(function, ours, target):
    space = space_for(ours, "llvm" if target.kind.name == "llvm" else "cuda-tensorcore")
    context = ms.TuneContext(
        function, target=target, space_generator=space, num_threads=1, rand_state=1
    )
    for design in context.generate_design_space():
        replayed = tvm.s_tir.Schedule(function)
        tvm.s_tir.Trace.apply_json_to_schedule(design.trace.as_json(), replayed)
        replayed.enter_postproc()
        assert all(x.apply(replayed) for x in context.space_generator.postprocs)
        yield replayed


def arrays_of(function):
    shapes = [(tuple(map(int, x.ty.shape)), str(x.ty.dtype)) for x in function.params]
    return [np.abs(small_integers(*x, seed=at)) for at, x in enumerate(shapes)]


def by_tvm(module, arrays, target):
    tensors = [tvm.runtime.tensor(x) for x in arrays]
    tvm.compile(module, target).jit()["main"](*tensors)
    return tensors[-1].numpy()


FUNCTIONS = {
    "ragged": lambda: einsum("ik,kj->ij", {"i": 101, "j": 70, "k": 33}, after=topi.nn.relu),
    "cropped": lambda: einsum(
        "ik,jk->ij", dict.fromkeys("ijk", 48), after=lambda c: topi.strided_slice(c, [0, 0], [5, 7])
    ),
    "batched and turned": lambda: einsum("bjk,bik->bij", {"b": 3, "i": 20, "j": 32, "k": 9}),
    "several axes": lambda: einsum(
        "aebf,dfce->abcd", dict(zip("abcdef", (3, 6, 2, 16, 4, 5), strict=True))
    ),
    "a vector": lambda: einsum("k,kj->j", {"j": 64, "k": 40}),
    "channels first": lambda: convolution("nchw"),
    "channels last": lambda: convolution("nhwc"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_design_for_the_host_holds_our_intrinsic_and_is_right(name):
    arrays = arrays_of(function := FUNCTIONS[name]())
    expected = by_tvm(function, arrays, "llvm")
    for design in list(designs(function, "host", cpu()))[:4]:
        assert '"tensorize.' in str(design.trace)
        np.testing.assert_array_equal(by_tvm(design.mod, arrays, cpu()), expected)


def test_bytes_take_a_dot_product():
    function = einsum("ik,jk->ij", {"i": 24, "j": 40, "k": 50}, ("uint8", "int8", "int32"))
    target = tvm.target.Target(
        {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "cascadelake", "num-cores": 2}
    )
    design, arrays = next(designs(function, target, target)), arrays_of(function)
    assert "tensorize.avx512.vnni" in str(design.trace)
    if "avx512vnni" in host.features():
        np.testing.assert_array_equal(
            by_tvm(design.mod, arrays, target), by_tvm(function, arrays, "llvm")
        )


def test_what_fits_no_instruction_is_left_to_tvms_rules():
    function = einsum("ik,kj->ij", dict.fromkeys("ijk", 16), ("int64",) * 3)
    assert all("tensorize." not in str(x.trace) for x in designs(function, "host", cpu()))


@pytest.mark.parametrize(("chip", "target"), [("a100", CUDA), ("gfx942", CUDA)])
@pytest.mark.parametrize("name", ["product", "convolution"])
def test_designs_for_a_gpu_are_right(chip, target, name):
    types = "float16", "float16", "float32"
    product = einsum("ik,kj->ij", {"i": 70, "j": 64, "k": 80}, types, topi.nn.relu)
    function = product if name == "product" else convolution("nhwc", "float16")
    arrays = arrays_of(function)
    design = next(designs(function, chip, tvm.target.Target(target)))
    model = tensorize.compile(design.mod, chip)
    (result,) = model.run(dict(zip("AB", arrays, strict=False))).values()
    np.testing.assert_array_equal(result, by_tvm(function, arrays, "llvm"))
    assert all(x.startswith(("mma", "mfma")) for x in model.executed) and model.executed


REPLAY = """
import sys, tensorize, tvm
from tvm.s_tir import meta_schedule as ms

tensorize.schedule_rules("host")
database = ms.database.JSONDatabase(work_dir=sys.argv[1])
record = database.get_all_tuning_records()[0]
print(database.query_schedule(record.workload.mod, record.target, "main").mod.script())
"""


@pytest.mark.slow
def test_tune_tir_stores_traces_that_another_process_replays(tmp_path):
    arrays = arrays_of(function := einsum("ik,kj->ij", dict.fromkeys("ijk", 96)))
    space = space_for(cpu(), "llvm")
    builder = ms.builder.LocalBuilder(max_workers=1, initializer=hide_stock_intrinsics)
    database = ms.tune_tir(function, cpu(), str(tmp_path), 4, space=space, builder=builder)
    best = ms.tir_integration.compile_tir(database, function, cpu())
    np.testing.assert_array_equal(by_tvm(best.mod, arrays, cpu()), arrays[0] @ arrays[1])
    assert "llvm.fma" in subprocess.check_output(
        [sys.executable, "-c", REPLAY, tmp_path], text=True
    )
