"""Products to schedule by hand, and ways to run the results."""

import numpy as np
import tvm
from tvm import relax, s_tir, te

import tensorize


def matmul(m, n, k, dtypes, total, order="mk,kn", epilogue=None, index="int64"):
    """A schedule whose block C is a product. `order` gives each operand's axes."""
    extents = {x: tvm.tirx.const(size, index) for x, size in zip("mnk", (m, n, k), strict=True)}
    dtypes = (dtypes, dtypes) if isinstance(dtypes, str) else dtypes
    orders = order.split(",")
    a, b = (
        te.placeholder([extents[x] for x in axes], dtype, name)
        for axes, dtype, name in zip(orders, dtypes, "AB", strict=True)
    )
    r = te.reduce_axis((0, extents["k"]), "k")

    def element(i, j):
        at = {"m": i, "n": j, "k": r}
        x, y = (t(*map(at.get, axes)) for t, axes in zip((a, b), orders, strict=True))
        return te.sum(x.astype(total) * y.astype(total), r)

    c = result = te.compute((extents["m"], extents["n"]), element, "C")
    if epilogue:
        result = te.compute(c.shape, lambda i, j: epilogue(c[i, j]), "D")
    return s_tir.Schedule(te.create_prim_func([a, b, result]))


def operands(function, seed=0):
    """Small integers, whose sums every type holds exactly."""
    rng = np.random.default_rng(seed)
    return [
        rng.integers(-3 * ("uint" not in str(x.dtype)), 4, list(map(int, x.shape))).astype(
            str(x.dtype)
        )
        for x in list(function.params)[:-1]
    ]


def product(a, b, order="mk,kn"):
    return np.einsum(f"{order}->mn", a.astype("float64"), b.astype("float64"))


def run_together(functions, target, **options):
    """Compile the functions as one model, since a vendor's compiler is slow to start."""
    builder, arrays = relax.BlockBuilder(), [operands(f) for f in functions]
    parameters = [
        [relax.Var(f"x{i}_{j}", relax.TensorType(x.shape, x.dtype.name)) for j, x in enumerate(xs)]
        for i, xs in enumerate(arrays)
    ]
    with builder.function("main", [x for own in parameters for x in own]):
        results = []
        for at, (function, own) in enumerate(zip(functions, parameters, strict=True)):
            kernel = builder.add_func(function.without_attr("global_symbol"), f"f{at}")
            last = function.params[-1]
            ty = relax.TensorType(list(map(int, last.shape)), str(last.dtype))
            results.append(builder.emit(relax.call_tir(kernel, own, ty)))
        builder.emit_func_output(relax.Tuple(results))
    model = tensorize.compile(builder.get(), target, **options)
    inputs = {f"x{i}_{j}": x for i, xs in enumerate(arrays) for j, x in enumerate(xs)}
    return model, arrays, list(model.run(inputs).values())


def native_target():
    features = tvm.target.codegen.llvm_get_system_cpu()
    return tvm.target.Target({"kind": "llvm", "mcpu": features})


def run_in_tvm(module, target):
    """TVM's own build of a schedule, with the output filled with garbage first."""
    function = module["main"]
    arrays, last = operands(function), function.params[-1]
    output = tvm.runtime.tensor(np.full(list(map(int, last.shape)), 77, str(last.dtype)))
    built = tvm.compile(module, target)
    built["main"](*map(tvm.runtime.tensor, arrays), output)
    return built.mod, arrays, output.numpy()


def through_shared_memory(record, lanes, index=None, vector=None):
    """A @ B.T of two tiles in m and in k, on the record's intrinsic."""
    (m, n, k), narrow, wide = record.shape, record.a.dtype, record.c.dtype
    rows, columns, depth = (tvm.tirx.const(x, index) if index else x for x in (2 * m, n, 2 * k))
    held = "uint8" if narrow.startswith("float8") else narrow
    a, b = te.placeholder((rows, depth), held, "A"), te.placeholder((columns, depth), held, "B")
    r = te.reduce_axis((0, depth))

    def widened(x):
        return (x if held == narrow else tvm.tirx.reinterpret(narrow, x)).astype(wide)

    c = te.compute(
        (rows, columns), lambda i, j: te.sum(widened(a[i, r]) * widened(b[j, r]), r), "C"
    )
    schedule = s_tir.Schedule(te.create_prim_func([a, b, c]))
    block = schedule.get_sblock("C")
    i, j, r = schedule.get_loops(block)
    (outer, i), (step, r) = schedule.split(i, [None, m]), schedule.split(r, [None, k])
    schedule.reorder(outer, step, i, j, r)
    schedule.bind(outer, "blockIdx.x")
    copies = [schedule.cache_read(block, operand, "shared") for operand in range(2)]
    for copy in copies:
        schedule.compute_at(copy, step)
    copies.append(schedule.cache_write(block, 0, "shared"))
    schedule.reverse_compute_at(copies[-1], outer)
    copies.append(schedule.decompose_reduction(block, step))
    for copy in copies:
        fused = schedule.fuse(*schedule.get_loops(copy)[-2:])
        loops = schedule.split(fused, [None, lanes, vector] if vector else [None, lanes])
        schedule.bind(loops[1], "threadIdx.x")
        if vector:
            schedule.vectorize(loops[2])
    schedule.tensorize(i, record.tensor_intrin())
    return schedule
