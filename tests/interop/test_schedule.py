import random
import re

import numpy as np
import pytest
import tvm
from support.hand_schedules import matmul, native_target, product, run_in_tvm, run_together
from tvm import s_tir, te, tirx

import tensorize
from tensorize import TensorizeError

GPUS = ["cuda:sm_80", "rocm:gfx942", "intel:pvc"]
MORE_GPUS = ["cuda:sm_75", "rocm:gfx1100", "rocm:gfx1201", "intel:dg2"]


def whole(sch, **options):
    i, j, k = sch.get_loops("C")
    tensorize.tensor_core(sch, sch.get_sblock("C"), m=i, n=j, k=k, **options)
    return sch.mod["main"]


def tiled(sch, sizes, **options):
    """Returns the outer loops. No extent need be a multiple of its tile."""
    pairs = [sch.split(x, [None, n]) for x, n in zip(sch.get_loops("C"), sizes, strict=True)]
    outer, (i, j, k) = zip(*pairs, strict=True)
    sch.reorder(*outer, i, j, k)
    tensorize.tensor_core(sch, sch.get_sblock("C"), m=i, n=j, k=k, **options)
    return outer


def convolution(dtype, total):
    image, weights = te.placeholder((5, 7, 8), dtype, "I"), te.placeholder((9, 5, 3), dtype, "W")
    c, s = te.reduce_axis((0, 5), "c"), te.reduce_axis((0, 3), "s")

    def element(f, y, x):
        return te.sum(image[c, y, x + s].astype(total) * weights[f, c, s].astype(total), [c, s])

    sch = s_tir.Schedule(te.create_prim_func([image, weights, te.compute((9, 7, 6), element, "C")]))
    f, y, x, c, s = sch.get_loops("C")
    tensorize.tensor_core(sch, "C", m=[y, x], n=f, k=c)  # s stays around the tile
    return sch.mod["main"]


def convolved(image, weights):
    windows = np.lib.stride_tricks.sliding_window_view(image.astype("float64"), 3, axis=2)
    return np.einsum("cyxs,fcs->fyx", windows, weights.astype("float64"))


def in_order(order):
    return lambda a, b: product(a, b, order)


def relu(x):
    return tirx.max(x, tirx.const(0, str(x.dtype)))


def run_cases(cases, target, **options):
    options["emulate"] = target != "host"
    model, arrays, results = run_together([f for f, _ in cases], target, **options)
    for at, ((_, expected), given, got) in enumerate(zip(cases, arrays, results, strict=True)):
        np.testing.assert_array_equal(got, expected(*given), f"case {at}")
    return model


@pytest.mark.parametrize("order", ["mk,kn", "km,nk"])
@pytest.mark.parametrize("dtypes", [("float32", "float32"), ("int8", "uint8")])
def test_tvm_builds_a_ragged_schedule_for_the_host(order, dtypes):
    total = "float32" if "float32" in dtypes else "int32"
    sch = matmul(37, 53, 29, dtypes, total, order, index="int32")
    outer = tiled(sch, (12, 40, 10))
    sch.unroll(outer[2])
    assert [int(sch.get(x).extent) for x in sch.get_loops("C")] == [4, 2, 3]
    built, arrays, got = run_in_tvm(sch.mod, native_target())
    np.testing.assert_array_equal(got, product(*arrays, order))
    record = tensorize.instruction(
        sch.get(sch.get_sblock("C")).annotations["tensorize.instruction"]
    )
    assert re.search(record.disassembly, built.inspect_source("asm"))


def test_the_schedule_goes_on_after_the_directive():
    sch = matmul(37, 53, 29, "float32", "float32", epilogue=relu)
    rows, columns, steps = tiled(sch, (8, 32, 16))
    sch.compute_at(sch.cache_read("C", 0, "local"), steps)
    sch.reverse_compute_at("D", columns)
    _, arrays, got = run_in_tvm(sch.mod, native_target())
    np.testing.assert_array_equal(got, np.maximum(product(*arrays), 0))
    with pytest.raises(s_tir.ScheduleError):
        sch.parallel(steps)
    sch.parallel(rows)
    run_cases([(sch.mod["main"], lambda a, b: np.maximum(product(a, b), 0))], "host")


@pytest.mark.parametrize(
    ("target", "dtype", "total", "family"),
    [
        ("x86:avx2", "float32", "float32", "avx2"),
        ("x86:sapphirerapids", "bfloat16", "float32", "amx"),
        ("aarch64:neoverse-v1", "int8", "int32", "neon"),
        ("aarch64:sme2", "float16", "float32", "sme"),
        pytest.param("x86:sapphirerapids", "int8", "int32", "amx", marks=pytest.mark.slow),
        pytest.param("x86:znver4", "bfloat16", "float32", "avx512", marks=pytest.mark.slow),
        pytest.param("aarch64:neon", "float32", "float32", "neon", marks=pytest.mark.slow),
    ],
)
def test_cpus(target, dtype, total, family, tmp_path):
    ragged, decomposed = (matmul(37, 53, 29, dtype, total, x) for x in ("mk,nk", "km,kn"))
    ragged.parallel(tiled(ragged, (20, 24, 10), target=target)[0])
    i, j, k = decomposed.get_loops("C")
    decomposed.decompose_reduction("C", i)
    tensorize.tensor_core(decomposed, "C_update", m=i, n=j, k=k)
    cases = [
        (ragged.mod["main"], in_order("mk,nk")),
        (decomposed.mod["main"], in_order("km,kn")),
        (whole(matmul(1, 19, 1, dtype, total)), product),
        (convolution(dtype, total), convolved),
    ]
    run_cases(cases, target, emit=tmp_path)
    (block,) = tensorize.check(ragged.mod, target).blocks
    record = tensorize.instruction(block.instruction)
    assert (block.status, block.macs, record.family) == ("matched", 37 * 53 * 29, family)
    listings = [x.read_text() for x in tmp_path.glob("function*.s")]
    assert len(listings) == len(cases) and all(re.search(record.disassembly, x) for x in listings)


def bound_to_warps(dtype):
    """Blocks of two warps, with A in shared memory and an epilogue that updates in place."""
    sch = matmul(45, 37, 41, dtype, "float32", "km,nk", epilogue=relu)
    i, j, k = sch.get_loops("C")
    (block_i, warp, i), (block_j, j), (step, k) = (
        sch.split(x, parts) for x, parts in ((i, [None, 2, 16]), (j, [None, 24]), (k, [None, 32]))
    )
    sch.reorder(block_i, block_j, warp, step, i, j, k)
    sch.bind(block_i, "blockIdx.y")
    sch.bind(block_j, "blockIdx.x")
    sch.bind(warp, "threadIdx.y")
    sch.compute_at(sch.cache_read("C", 0, "shared"), block_j)
    sch.set_scope("C", 0, "shared")
    sch.reverse_compute_at("D", block_j)
    tensorize.tensor_core(sch, "C", m=i, n=j, k=k)
    return sch.mod["main"]


@pytest.mark.parametrize(
    "target", GPUS + [pytest.param(x, marks=pytest.mark.slow) for x in MORE_GPUS]
)
def test_gpus(target, tmp_path):
    bound_after = matmul(37, 53, 29, "int8", "int32", index="int32")
    rows, columns, _ = tiled(bound_after, (16, 16, 16), target=target)
    bound_after.bind(bound_after.fuse(rows, columns), "blockIdx.x")
    cases = [
        (whole(matmul(37, 53, 29, "float16", "float32", "mk,nk")), in_order("mk,nk")),
        (bound_after.mod["main"], product),
        (bound_to_warps("float16"), lambda a, b: np.maximum(product(a, b, "km,nk"), 0)),
        (
            whole(matmul(17, 9, 33, "float16", "float16", epilogue=relu)),
            lambda a, b: np.maximum(product(a, b), 0),
        ),
        (convolution("float16" if "sm_75" in target else "bfloat16", "float32"), convolved),
    ]
    model = run_cases(cases, target, emit=tmp_path)
    blocks = [x for f, _ in cases for x in tensorize.check(f, target).blocks]
    assert [(x.status, x.unit) for x in blocks] == [("matched", "matrix")] * len(cases)
    listing = "".join(x.read_text() for x in tmp_path.glob("*.s"))
    for name in {x.instruction for x in blocks}:
        assert re.search(tensorize.instruction(name).disassembly, listing)
        assert model.executed[name]


def drawn_schedule(rng, is_gpu):
    dtypes, total = rng.choice(
        [("float16", "float32"), ("bfloat16", "float32"), ("int8", "int32"), ("float16", "float16")]
    )
    order = f"{rng.choice(['mk', 'km'])},{rng.choice(['kn', 'nk'])}"
    extents = [rng.choice((1, 2, 7, 16, 33, 50)) for _ in range(3)]
    epilogue = rng.choice([None, relu])
    sch = matmul(*extents, dtypes, total, order, epilogue, rng.choice(["int32", "int64"]))
    parts = [sch.split(x, [None, rng.choice((1, 3, 16, 24, 64))]) for x in sch.get_loops("C")]
    # Either part of a split may be the tile's, so that some tiles are strided.
    outer, inner = zip(*(rng.choice([x, x, x[::-1]]) for x in parts), strict=True)
    first, *rest = rng.sample(outer[:2], 2)
    sch.reorder(first, *rng.sample([*rest, outer[2]], 2), *rng.sample(inner, 3))
    tag = rng.choice(["blockIdx.x", "blockIdx.y", "vthread.x"])
    if is_gpu:
        sch.bind(first, tag)
    if rng.random() < 0.5:
        scope = "shared" if is_gpu else "local"
        sch.compute_at(sch.cache_read("C", rng.randrange(2), scope), outer[2])
    block = "C"
    if rng.random() < 0.3 and tag != "vthread.x":
        sch.decompose_reduction("C", sch.get_loops("C")[0])
        block = "C_update"
    m, n = rng.sample(inner[:2], 2)
    tensorize.tensor_core(sch, block, m=m, n=n, k=inner[2])
    floor = 0 if epilogue else -np.inf
    return sch.mod["main"], lambda a, b: np.maximum(product(a, b, order), floor)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["host", "x86:sapphirerapids", *GPUS])
def test_drawn_schedules(target):
    rng = random.Random(target)
    cases = [drawn_schedule(rng, target in GPUS) for _ in range(10)]
    run_cases(cases, target)


def test_precision_is_lowered_only_when_allowed():
    function = whole(matmul(20, 20, 20, "float32", "float32"))
    report = tensorize.check(function, "cuda:sm_80")
    (block,), (refusal,) = report.blocks, report.not_imported
    assert "--precision fp16" in refusal.message
    assert (block.status, block.reason.fix) == ("unmatched", "--precision fp16")
    with pytest.raises(TensorizeError, match="--precision fp16"):
        tensorize.compile(function, "cuda:sm_80")
    own = whole(matmul(20, 20, 20, "float32", "float32"), target="sm_80", precision="bf16")
    model = run_cases([(function, product)], "cuda:sm_80", precision="tf32")
    assert list(model.executed) == ["mma.m16n8k8.tf32.f32"]
    assert list(run_cases([(own, product)], "cuda:sm_80").executed) == ["mma.m16n8k16.bf16.f32"]


def test_a_saved_schedule_verifies_on_another_target(tmp_path):
    sch = matmul(20, 21, 22, "float32", "float32")
    tiled(sch, (8, 16, 8), target="x86:avx512")
    (tmp_path / "own.py").write_text(sch.mod.script(show_meta=True))
    (tmp_path / "own.json").write_text(tvm.ir.save_json(sch.mod))
    for path in sorted(tmp_path.iterdir()):
        assert tensorize.check(path, "x86:avx2").blocks[0].instruction == "avx2.fma.m1n8k1.f32.f32"
    assert tensorize.verify(tmp_path / "own.py", "x86:avx2").ok
    assert tensorize.verify(sch.mod, instruction="none").ok


def test_outer_loops_may_be_symbolic():
    rows = te.var("rows", "int64")
    a, b = te.placeholder((rows, 9), name="A"), te.placeholder((9, 20), name="B")
    r = te.reduce_axis((0, 9))
    c = te.compute((rows, 20), lambda i, j: te.sum(2 * a[i, r] * b[r, j], r), "C")
    sch = s_tir.Schedule(te.create_prim_func([a, b, c]))
    i, j, k = sch.get_loops("C")
    with pytest.raises(TensorizeError, match=r"extent rows\. Split it"):
        tensorize.tensor_core(sch, "C", m=i, n=j, k=k)
    tensorize.tensor_core(sch, "C", m=sch.split(i, [None, 4])[1], n=j, k=k)
    x, y = np.arange(63, dtype="float32").reshape(7, 9), np.ones((9, 20), "float32")
    model = tensorize.compile(sch.mod, shapes={"rows": 7})
    np.testing.assert_array_equal(model.run({"A": x, "B": y})["C"], 2 * x @ y)


@pytest.mark.parametrize(
    ("roles", "options", "message"),
    [
        ("ikj", {}, "given as n, and is summed in C"),
        ("iik", {}, "given twice"),
        ("k.j", {}, "given as m, and is summed in C"),
        ("...", {}, "all empty"),
        ("ijk", {"target": "cuda:sm_80"}, "float32 and float32.*--precision fp16"),
        ("ijk", {"target": "x86:avx2", "instruction": "amx"}, "cannot use amx"),
        ("ijk", {"instruction": "amxx"}, "Did you mean"),
    ],
)
def test_a_refusal_leaves_the_schedule_as_it_was(roles, options, message):
    sch = matmul(8, 8, 8, "float32", "float32")
    before, loops = sch.mod.script(), dict(zip("ijk", sch.get_loops("C"), strict=True))
    with pytest.raises(TensorizeError, match=message):
        tensorize.tensor_core(sch, "C", **dict(zip("mnk", map(loops.get, roles))), **options)  # noqa: B905
    assert sch.mod.script() == before


def test_other_refusals():
    sch = matmul(8, 8, 8, "float16", "float32", epilogue=relu)
    i, j, k = sch.get_loops("C")
    x, y = sch.get_loops("D")
    for block, loops, message in [
        ("D", {"m": x, "n": y}, "no sum"),
        ("C", {"m": x, "n": j, "k": k}, "not one of the loops"),
        ("E", {"m": i}, "cannot find"),
        ("C", {"m": "i"}, "tensor_core cannot"),
    ]:
        with pytest.raises(TensorizeError, match=message):
            tensorize.tensor_core(sch, block, **loops)
    with pytest.raises(TensorizeError, match="sums no product of two operands"):
        tensorize.tensor_core(sch, "C", m=[i, j], k=k)
    sch.set_scope("C", 0, "local")
    with pytest.raises(TensorizeError, match="scope local"):
        tensorize.tensor_core(sch, "C", m=i, n=j, k=k, target="cuda:sm_80")
    across = matmul(8, 8, 8, "float16", "float32")
    rows, columns, steps = across.get_loops("C")
    across.bind(steps, "threadIdx.y")
    with pytest.raises(TensorizeError, match="shares a sum among threads"):
        tensorize.tensor_core(across, "C", m=rows, n=columns)
    sch.reverse_compute_at("D", j)
    with pytest.raises(TensorizeError, match="shares the loop"):
        tensorize.tensor_core(sch, "C", m=i, n=j, k=k)
