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
