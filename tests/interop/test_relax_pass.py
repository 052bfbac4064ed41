import re
import subprocess
import sys

import numpy as np
import pytest
import tvm
from support.hand_schedules import matmul
from tvm import relax

import tensorize
from tensorize.frontend.tvm_ir.marks import ORIGINAL
from tensorize.interop import offload
from tensorize.interop.regions import is_scheduled

RNG = np.random.default_rng(0)
W = RNG.integers(-3, 4, (24, 40)).astype("float32")


def values(*shape, dtype="float32"):
    return RNG.integers(-3, 4, shape).astype(dtype)


def module_of(build, **inputs):
    builder = relax.BlockBuilder()
    parameters = [relax.Var(name, relax.TensorType(*ty)) for name, ty in inputs.items()]
    with builder.function("main", parameters):
        with builder.dataflow():
            result = builder.emit_output(build(builder, *parameters))
        builder.emit_func_output(result)
    return builder.get()


def run(module, *arrays):
    """For the plainest target, which has none of the kernels' instructions."""
    machine = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    return machine["main"](*map(tvm.runtime.tensor, arrays))


def regions(module):
    return [x for x in module.functions.values() if ORIGINAL in x.attrs]


def own_schedule():
    sch = matmul(10, 7, 40, "float32", "float32")
    sch.unroll(sch.split(sch.get_loops("C")[1], [None, 4])[1])
    return sch.mod["main"].without_attr("global_symbol")


def mixed():
    def build(builder, x, y):
        hidden = relax.op.nn.relu(relax.op.matmul(x, relax.const(W)))
        mine = builder.add_func(own_schedule(), "mine")
        hidden = builder.emit(
            relax.call_tir(mine, [hidden, y], relax.TensorType((10, 7), "float32"))
        )
        return relax.op.matmul(relax.op.permute_dims(hidden), x)

    return module_of(build, x=((10, 24), "float32"), y=((40, 7), "float32"))


def test_it_tensorizes_around_what_the_user_scheduled():
    module, x, y = mixed(), values(10, 24), values(40, 7)
    before, expected = module.script(), (np.maximum(x @ W, 0) @ y).T @ x
    result = tensorize.pipeline("host")(module)
    assert module.script() == before and result["mine"].same_as(module["mine"])
    assert len(regions(result)) == 2 and "R.matmul" not in result["main"].script()
    (library,) = result.attrs["external_mods"]
    used = tensorize.instruction(tensorize.check(module).blocks[0].instruction)
    assert re.search(used.disassembly, library.inspect_source("asm"))
    np.testing.assert_array_equal(run(result, x, y).numpy(), expected)
    assert len(regions(tensorize.pipeline("host")(result))) == 2
    (again,) = tensorize.compile(result).run({"x": x, "y": y}).values()
    np.testing.assert_array_equal(again, expected)
    assert "tensorized" in result.script()


def test_it_goes_anywhere_in_a_sequence_of_passes(tmp_path):
    passes, x, y = relax.transform, values(10, 24), values(40, 7)
    fusion = [
        passes.LegalizeOps(),
        passes.AnnotateTIROpPattern(),
        passes.FuseOps(),
        passes.FuseTIR(),
    ]
    module = module_of(
        lambda _, x, y: relax.op.matmul(relax.op.nn.relu(relax.op.matmul(x, relax.const(W))), y),
        x=((10, 24), "float32"),
        y=((40, 7), "float32"),
    )
    for steps in ([tensorize.pipeline("llvm"), *fusion], [*fusion, tensorize.pipeline("llvm")]):
        result = tvm.transform.Sequential(steps)(module)
        assert len(regions(result)) == 1
        np.testing.assert_array_equal(run(result, x, y).numpy(), np.maximum(x @ W, 0) @ y)
    tvm.compile(result, "llvm").export_library(str(tmp_path / "model.so"))
    script = f"""
import numpy, tvm.relax
library = tvm.runtime.load_module({str(tmp_path / "model.so")!r})
machine = tvm.relax.VirtualMachine(library, tvm.cpu())
ones = (tvm.runtime.tensor(numpy.ones(shape, "float32")) for shape in [(10, 24), (40, 7)])
print(machine["main"](*ones).numpy()[0, 0])"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert float(printed) == np.maximum(W.sum(0), 0).sum()


@pytest.mark.parametrize(("dtype", "total"), [("int8", "int32"), ("bfloat16", "float32")])
def test_narrow_types_and_masks(dtype, total):
    def build(_, x, y):
        product = relax.op.matmul(x, y, out_dtype=total)
        return relax.Tuple([product, relax.op.greater(product, relax.const(0, total))])

    x, y = values(19, 33, dtype=dtype), values(33, 21, dtype=dtype)
    result = tensorize.pipeline()(module_of(build, x=(x.shape, dtype), y=(y.shape, dtype)))
    product, mask = run(result, x, y)
    assert len(regions(result)) == 1
    np.testing.assert_array_equal(product.numpy(), x.astype(total) @ y.astype(total))
    np.testing.assert_array_equal(mask.numpy(), product.numpy() > 0)


def test_its_numbers_are_those_of_compile():
    def build(_, x):
        hidden = relax.op.nn.gelu(relax.op.matmul(x, relax.const(W / 9)))
        return relax.op.nn.softmax(relax.op.tanh(hidden) / relax.const(3, "float32"))

    module, x = module_of(build, x=((10, 24), "float32")), values(10, 24)
    (expected,) = tensorize.compile(module).run({"x": x}).values()
    np.testing.assert_array_equal(run(tensorize.pipeline()(module), x).numpy(), expected)


def test_symbolic_shapes_and_scans_are_left_to_tvm():
    def build(_, x, y):
        fixed = relax.op.matmul(relax.op.cumsum(y, axis=0), relax.const(W))
        return relax.op.matmul(x, fixed)

    rows = tvm.tirx.Var("rows", "int64")
    result = tensorize.pipeline()(
        module_of(build, x=((rows, 9), "float32"), y=((9, 24), "float32"))
    )
    assert len(regions(result)) == 1 and result["main"].script().count("R.matmul") == 1
    x, y = values(5, 9), values(9, 24)
    np.testing.assert_array_equal(run(result, x, y).numpy(), x @ (y.cumsum(0) @ W))


def test_a_module_without_products_is_left_as_it_is():
    module = module_of(lambda _, x: relax.op.exp(x), x=((4, 4), "float32"))
    assert tensorize.pipeline()(module).same_as(module)


@pytest.mark.parametrize("target", ["host", "cuda:sm_80"])
def test_the_database_chooses_the_kernels(target, monkeypatch, tmp_path):
    from tensorize.compiler import passes
    from tensorize.frontend.load import load_workload
    from tensorize.graph.policy import Policy
    from tensorize.kernels.key import contraction_key
    from tensorize.targets.parse import parse_target

    weights = relax.const(values(128, 128, dtype="float16"))
    module = module_of(lambda _, x: relax.op.matmul(x, weights), x=((128, 128), "float16"))
    chosen = parse_target(target)
    kernels = passes.prepare(load_workload(module), chosen, Policy()).kernels
    (kernel,) = (x for x in kernels if x.mapping)
    space = chosen.space(kernel)
    changes = ({**space.default, name: x} for name, xs in space.knobs.items() for x in xs)
    tuned = next(x for x in map(space.normalise, changes) if x and x != space.default)
    stored, used, generate = {contraction_key(kernel): [tuned]}, [], type(chosen).generate
    monkeypatch.setattr(
        "tensorize.api.best_configs", lambda db, _: stored if db == tmp_path else {}
    )
    monkeypatch.setattr(
        type(chosen), "generate", lambda *given: used.append(given[2]) or generate(*given)
    )
    result = tensorize.pipeline(target, db=tmp_path)(module)
    assert list(filter(None, used)) == [tuned]
    tensorize.compile(result, target)
    assert list(filter(None, used)) == [tuned] * 2


@pytest.mark.parametrize("target", ["cuda:sm_80", "rocm:gfx942", "intel:pvc"])
def test_tvm_builds_for_a_gpu_and_the_products_run_on_its_matrix_unit(target, tmp_path):
    x, y = values(10, 24), values(40, 7)
    result = tensorize.pipeline(target, precision="fp16")(mixed())
    assert len(regions(result)) == 2 and "R.matmul" not in result["main"].script()
    tvm.compile(result, "llvm").export_library(str(tmp_path / "model.so"))
    machine = relax.VirtualMachine(tvm.runtime.load_module(tmp_path / "model.so"), tvm.cpu())
    offload._loaded.clear()
    for _ in range(2):
        made = machine["main"](*map(tvm.runtime.tensor, (x, y))).numpy()
        np.testing.assert_array_equal(made, (np.maximum(x @ W, 0) @ y).T @ x)
    assert len(offload._loaded) == 2
    assert all(x._artifact.plan.instructions for x in offload._loaded.values())


def test_for_a_gpu_the_users_schedule_is_built_as_written():
    result = tensorize.pipeline("cuda:sm_80")(mixed())
    blocks = tensorize.check(result, "cuda:sm_80", precision="fp16").blocks
    assert [x.status for x in blocks] == ["matched", "unmatched", "matched"]
    assert "scheduled by hand" in blocks[1].reason.message


@pytest.mark.parametrize(
    "step",
    [
        lambda sch, i, j, k: sch.parallel(i),
        lambda sch, i, j, k: sch.reorder(k, j),
        lambda sch, i, j, k: sch.split(j, [None, 4]),
        lambda sch, i, j, k: sch.fuse(i, j),
        lambda sch, i, j, k: sch.decompose_reduction("C", k),
        lambda sch, i, j, k: sch.cache_write("C", 0, "local"),
        lambda sch, i, j, k: sch.blockize(j),
        lambda sch, i, j, k: tensorize.tensor_core(sch, "C", m=i, n=j, k=k),
    ],
)
def test_any_step_of_a_schedule_counts(step):
    sch = matmul(8, 8, 8, "float32", "float32")
    assert not is_scheduled(sch.mod["main"])
    assert is_scheduled(sch.mod["main"].with_attr("tirx.is_scheduled", True))
    step(sch, *sch.get_loops("C"))
    assert is_scheduled(sch.mod["main"])


@pytest.mark.parametrize(
    ("target", "architecture", "mnemonic"),
    [("x86:sapphirerapids", "x86_64", "tdpbf16ps"), ("aarch64:sme2", "aarch64", "bfmopa")],
)
def test_the_library_of_a_chip_with_a_matrix_unit(target, architecture, mnemonic, monkeypatch):
    def build(_, x):
        hidden = relax.op.matmul(x, relax.const(values(64, 64)))
        return relax.op.matmul(relax.op.exp(hidden), relax.const(values(64, 64)))

    step = tensorize.pipeline(target, precision="bf16")
    monkeypatch.setattr("tensorize.support.host.architecture", lambda: architecture)
    (library,) = step(module_of(build, x=((64, 64), "float32"))).attrs["external_mods"]
    assert mnemonic in library.inspect_source("asm")


@pytest.mark.parametrize("bad", [24, -25, 1 << 40])
def test_an_index_outside_its_table_is_an_error(bad):
    def build(builder, ids):
        return relax.op.matmul(relax.op.take(relax.const(W), ids, 0), relax.const(W.T.copy()))

    module = tensorize.pipeline("host")(module_of(build, ids=((3,), "int64")))
    machine = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    with pytest.raises(tensorize.TensorizeError, match=r"table of 24 entries.*'ids'"):
        machine["main"](tvm.runtime.tensor(np.array([0, bad, 2])))
    result = machine["main"](tvm.runtime.tensor(np.array([0, 23, 2])))
    np.testing.assert_array_equal(result.numpy(), W[[0, 23, 2]] @ W.T)


def test_an_integer_division_by_zero_is_an_error():
    def build(builder, x, y):
        return relax.op.divide(relax.op.matmul(x, x), y)

    module = tensorize.pipeline("host")(module_of(build, x=((8, 8), "int32"), y=((), "int32")))
    x = values(8, 8, dtype="int32")
    np.testing.assert_array_equal(run(module, x, np.array(1, "int32")).numpy(), x @ x)
    with pytest.raises(tensorize.TensorizeError, match="divides an integer by zero"):
        run(module, x, np.array(0, "int32"))
