"""Small Relax models, and ways to run them that leave nothing to chance."""

import numpy as np
from tvm import relax
from tvm.script import tirx as T

import tensorize
from tensorize.compiler import passes
from tensorize.compiler.build import build
from tensorize.executors import model_of
from tensorize.frontend.load import load_workload
from tensorize.graph.policy import Policy
from tensorize.kernels.key import contraction_key
from tensorize.targets.parse import parse_target

POISON = 0x7F


def relax_model(body, inputs):
    """`body(builder, *variables)` over inputs with the shapes and types of the given arrays."""
    builder = relax.BlockBuilder()
    variables = [
        relax.Var(name, relax.TensorType(x.shape, x.dtype.name)) for name, x in inputs.items()
    ]
    with builder.function("main", variables):
        builder.emit_func_output(builder.emit(body(builder, *variables), "out"))
    return builder.get()


def small_integers(shape, dtype="float32", seed=0):
    """Exact in every type, and so are their sums of products."""
    low = 0 if dtype.startswith("u") else -4
    return np.random.default_rng(seed).integers(low, 5, shape).astype(dtype)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32")


def prepare(workload, target="host", policy=None, **options):
    return passes.prepare(
        load_workload(workload, **options), parse_target(target), policy or Policy()
    )


def leave_out(monkeypatch, name):
    """Compile without one of the passes."""
    assert name in [x.name for x in passes.PASSES]
    monkeypatch.setattr(passes, "PASSES", [x for x in passes.PASSES if x.name != name])


def run_program(program, inputs, config=None):
    """The first output. Outputs start as garbage, so that an element left unwritten shows."""
    keys = [contraction_key(x) for x in program.kernels if getattr(x, "mapping", None)]
    model = model_of(build(program, dict.fromkeys(keys, [config] if config else []))[0])
    outputs = [np.empty(spec.shape, spec.dtype) for spec in model.outputs]
    for output in outputs:
        output.reshape(-1).view(np.uint8)[:] = POISON
    model._executor.run([np.ascontiguousarray(inputs[x.name]) for x in model.inputs], outputs)
    return outputs[0]


def run(body, inputs, target="host"):
    return run_program(prepare(relax_model(body, inputs), target), inputs)


def only_block(workload, target, **options):
    (block,) = tensorize.check(workload, target, **options).blocks
    return block


def roles(block):
    extents = dict.fromkeys(("batch", "m", "n", "k"), 1)
    for loop in block.loops:
        extents[loop.role] *= loop.extent
    return extents


def only_kernel(chip, body, x):
    (kernel,) = prepare(relax_model(body, {"x": x}), chip).kernels
    return kernel


@T.prim_func(s_tir=True)
def twice_scanned(x: T.Buffer((3, 20), "float32"), out: T.Buffer((3, 20), "float32")):
    once = T.sblock_alloc_buffer((3, 20), "float32")
    for i in T.parallel(3):
        once[i, 0] = x[i, 0]
        out[i, 0] = x[i, 0]
        for j in range(1, 20):
            once[i, j] = once[i, j - 1] + x[i, j]
            out[i, j] = out[i, j - 1] + once[i, j]
