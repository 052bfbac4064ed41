"""A name from a model is data: it reaches no compiler as code, and no terminal as a command."""

import numpy as np
import pytest
from onnx import helper, numpy_helper
from support.command_line import refusal, run
from support.onnx_graphs import floats, info
from tvm import relax, s_tir, te

import tensorize

NAME = 'marker*/ "\n#error marker\n\x1b[2J\x1b]0;x\x07\r\u202e%s\\'


def onnx_model(operator="MatMul"):
    x, w, y = (f"{NAME}{role}" for role in "xwy")
    nodes = [helper.make_node(operator, [x, w], [y], name=NAME)]
    weights = [numpy_helper.from_array(floats(32, 32), w)]
    graph = helper.make_graph(nodes, NAME, [info(x, [32, 32])], [info(y, [32, 32])], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def tvm_module():
    """A product, plain loops, a scheduled product and a function that is built as written."""

    def product():
        a, b = (te.placeholder((16, 16), "float16", f"{NAME}{role}") for role in "ab")
        k = te.reduce_axis((0, 16), NAME)

        def element(*at):
            return te.sum(a[at[0], k].astype("float32") * b[k, at[1]].astype("float32"), k)

        c = te.compute((16, 16), element, NAME, varargs_names=[f"{NAME}i", f"{NAME}j"])
        return s_tir.Schedule(te.create_prim_func([a, b, c]).without_attr("global_symbol"))

    plain, directed, ragged = product(), product(), product()
    i, j, k = directed.get_loops(NAME)
    tensorize.tensor_core(directed, NAME, m=i, n=j, k=k)
    ragged.split(ragged.get_loops(NAME)[0], [None, 5])
    builder, x = relax.BlockBuilder(), relax.Var(NAME, relax.TensorType((16, 16), "float16"))
    with builder.function("main", [x]):
        results = [builder.emit(relax.op.nn.softmax(x), NAME)]
        for sch in (plain, directed, ragged):
            (function,) = sch.mod.functions.values()
            call = relax.call_tir(
                builder.add_func(function, NAME), [x, x], relax.TensorType((16, 16), "float32")
            )
            results.append(builder.emit(call, NAME))
        builder.emit_func_output(relax.Tuple(results))
    return builder.get()


@pytest.mark.parametrize(
    "target", ["x86:avx2", "cuda:sm_80", "rocm:gfx942", "intel:pvc", "aarch64:sme2"]
)
def test_generated_source(target, tmp_path):
    model = tensorize.compile(tvm_module(), target, emit=tmp_path / "module")
    x = np.eye(16, dtype="float16") * 3
    _, *products = model.run({NAME: x}).values()
    np.testing.assert_array_equal(products, [x @ x] * 3)
    tensorize.compile(onnx_model(), target, emit=tmp_path / "onnx", precision="fp16")
    files = [x for x in tmp_path.rglob("*.*") if x.suffix not in (".o", ".bin", ".cubin", ".hsaco")]
    assert len(files) >= 4
    for path in files:
        text = path.read_bytes()
        assert "marker" not in path.name
        assert not any(x in text for x in (b"\n#error marker", b"\x1b[2J", "\u202e".encode())), path


def test_every_command(tmp_path):
    path, artifact, db = (tmp_path / name for name in ("model.onnx", "model.tzm", "own.db"))
    path.write_bytes(onnx_model().SerializeToString())
    (unknown := tmp_path / "unknown.onnx").write_bytes(onnx_model(NAME).SerializeToString())
    np.savez(tmp_path / "in.npz", other=floats(2))
    texts = [
        refusal("compile", unknown, "-o", artifact),
        refusal("compile", path, "-o", artifact, "--shape", "x=1"),
        refusal("verify", path, "--inputs", tmp_path / "in.npz"),
    ]
    for arguments in (
        ["compile", path, "-o", artifact],
        ["run", artifact, "--outputs", tmp_path / "out.npz"],
        ["verify", path],
        ["bench", path],
        ["tune", path, "--trials", "1", "--db", db],
        ["db", "list", "--db", db],
    ):
        outcome = run(*arguments)
        assert outcome.status == 0, outcome
        texts.append(outcome.stdout + outcome.stderr)
    texts.append(refusal("run", artifact, "--inputs", tmp_path / "in.npz"))
    assert sum("marker" in text for text in texts) >= 7
    for text in texts:
        assert text.replace("\n", "").isprintable() and "\n#error" not in text
