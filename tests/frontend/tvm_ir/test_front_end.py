import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

from tensorize.frontend.load import load_workload
from tensorize.support.errors import TensorizeError

BIAS = np.arange(3, dtype="float32")


@I.ir_module
class Net:
    @T.prim_func(s_tir=True)
    def product(a: T.handle, B: T.Buffer((4, 3), "float32"), c: T.handle):
        n = T.int64()
        A = T.match_buffer(a, (n, 4))
        C = T.match_buffer(c, (n, 3))
        for i, j, k in T.grid(n, 3, 4):
            with T.sblock("C"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    C[vi, vj] = T.float32(0)
                C[vi, vj] += A[vi, vk] * B[vk, vj]

    @R.function
    def rectify(x: R.Tensor(("m", 3), "float32")):
        y = R.nn.relu(x)
        return y

    @R.function
    def activate(x: R.Tensor(("m", 3), "float32")):
        y = Net.rectify(R.add(x, R.const(BIAS)))
        return y

    @R.function
    def main(x: R.Tensor(("n", 4), "float32"), w: R.Tensor((4, 3), "float32")):
        n = T.int64()
        hidden = R.call_tir(Net.product, (x, w), R.Tensor((n, 3), "float32"))
        result = Net.activate(hidden)
        return result, R.concat([hidden, hidden])


def run(workload, *inputs):
    machine = relax.VirtualMachine(tvm.compile(workload.module, "llvm"), tvm.cpu())
    result = machine["main"](*map(tvm.runtime.tensor, (*inputs, *workload.weights)))
    results = [result] if len(workload.outputs) == 1 else result
    return dict(zip(workload.outputs, (x.numpy() for x in results), strict=True))


def numbers(*shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype("float32")


def written(folder, name, text):
    (folder / name).write_text(text)
    return folder / name


@pytest.mark.parametrize("form", ["object", "printed", "imports", "json"])
def test_a_module_in_every_form(form, tmp_path):
    script = Net.script(show_meta=True)
    with_imports = "import tvm\n" + script.replace("# from", "from") + "\nother_name = Module\n"
    source = {
        "object": Net,
        "printed": written(tmp_path, "printed.py", script),
        "imports": written(tmp_path, "imports.py", with_imports),
        "json": written(tmp_path, "net.json", tvm.ir.save_json(Net)),
    }[form]
    workload = load_workload(source, shapes="n=5")
    assert [(spec.name, spec.shape) for spec in workload.inputs] == [("x", (5, 4)), ("w", (4, 3))]
    (kernel,) = (f for var, f in workload.module.functions_items() if var.name_hint != "main")
    assert [int(extent) for extent in kernel.params[0].shape] == [5, 4]
    x, w = numbers(5, 4), numbers(4, 3)
    outputs = run(workload, x, w)
    assert np.array_equal(outputs["result"], np.maximum(x @ w + BIAS, 0))
    assert np.array_equal(outputs["out1"], np.concatenate([x @ w] * 2))


def test_ways_to_bind_a_size():
    def shape(**options):
        return load_workload(Net, **options).inputs[0].shape

    assert shape(shapes={"x": (7, 4)}) == shape(shapes=["x=7x4"]) == (7, 4)
    assert shape(input_shapes={"x": (7, 4), "w": (4, 3)}) == (7, 4)
    assert load_workload(Net, assume=True).assumed == {"n": 128}
    bounded = load_workload(Net, shapes="n=1..9", assume=True)
    assert (bounded.inputs[0].shape, bounded.assumed) == ((9, 4), {"n": 9})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": "m=1..9"}, "no unbound dimension"),
        ({"shapes": "N=2"}, "Did you mean n"),
        ({"shapes": "x=2x5"}, "fixes axis 1 of 'x' at 4"),
        ({"shapes": "x=2"}, "has rank 1, but the input 'x' has rank 2"),
        ({"shapes": "x=2x4,n=3"}, "makes 'n' 3, but --shape x=2x4 makes it 2"),
        ({"shapes": "n=2x2"}, "is a dimension"),
        ({"sizes": "n=2"}, "--size does not apply"),
        ({"dtype": "float16"}, "--dtype does not apply"),
        ({"input_shapes": {"X": (2, 4)}}, "no input named X"),
    ],
)
def test_bad_bindings(options, message):
    with pytest.raises(TensorizeError, match=message):
        load_workload(Net, **options)


def test_undeclared_shapes_and_shape_parameters():
    @R.function
    def flat(x: R.Tensor(ndim=2, dtype="float32"), to: R.Shape(["k"])):
        return R.reshape(R.add(x, x), to)

    workload = load_workload(flat, shapes="x=2x3,k=6")
    assert np.array_equal(run(workload, numbers(2, 3))["out"], 2 * numbers(2, 3).ravel())
    with pytest.raises(TensorizeError, match="--shape x=128x128"):
        load_workload(flat, shapes="k=6")
    with pytest.raises(TensorizeError, match="TVM refuses"):
        load_workload(flat, shapes="x=2x3,k=7")


def test_a_lowered_module_has_its_scalar_arguments_bound():
    @R.function
    def double(x: R.Tensor((1, "n * 2"), "float32"), y: R.Tensor((1, "n"), "float32")):
        return R.add(x, x), R.add(y, y)

    lowered = relax.transform.LegalizeOps()(tvm.IRModule({"main": double}))
    workload = load_workload(lowered, shapes="y=1x3")
    assert "TypeVar" not in workload.module.script()
    x, y = numbers(1, 6), numbers(1, 3)
    outputs = run(workload, x, y)
    assert np.array_equal(outputs["out0"], 2 * x) and np.array_equal(outputs["out1"], 2 * y)


def test_attached_params_are_weights_and_indices_have_a_limit():
    @R.function
    def embed(ids: R.Tensor((2, 2), "int64"), table: R.Tensor((9, 3), "float32")):
        rows = R.take(table, R.reshape(ids, (4,)), axis=0)
        return rows

    table = numbers(9, 3)
    workload = load_workload(embed.with_attr("params", [tvm.runtime.tensor(table)]))
    assert [(spec.name, spec.index_limit) for spec in workload.inputs] == [("ids", 9)]
    assert np.array_equal(run(workload, np.array([[8, 0], [1, 1]]))["rows"], table[[8, 0, 1, 1]])


def test_a_tensor_function_has_its_buffers_names(tmp_path):
    for source in Net["product"], written(tmp_path, "kernel.py", Net["product"].script()):
        workload = load_workload(source, shapes={"n": 2})
        assert [spec.name for spec in workload.inputs] == ["A", "B"]
        a, b = numbers(2, 4), numbers(4, 3)
        assert np.array_equal(run(workload, a, b)["C"], a @ b)


def test_outputs_may_come_first_and_be_inputs_too():
    @T.prim_func(s_tir=True)
    def update(
        D: T.Buffer((4,), "float32"),
        C: T.Buffer((4,), "float32"),
        alpha: T.float32,
        A: T.Buffer((4, 5), "float32"),
        shift: T.int32,
    ):
        for i in range(4):
            D[i] = T.Cast("float32", shift)
            for k in range(5):
                C[i] += alpha * A[i, k]
                D[i] += A[i, k]

    workload = load_workload(update, shapes="shift=3")
    assert [spec.name for spec in workload.inputs] == ["C", "alpha", "A"]
    c, a = numbers(4), numbers(4, 5)
    outputs = run(workload, c, np.array(2, "float32"), a)
    assert np.array_equal(outputs["C"], c + 2 * a.sum(1))
    assert np.array_equal(outputs["D"], 3 + a.sum(1))


def test_writes_through_a_matched_buffer_are_seen():
    @T.prim_func(s_tir=True)
    def copy(A: T.Buffer((2, 4), "float32"), B: T.Buffer((2, 4), "float32")):
        for i in range(2):
            with T.sblock("row"):
                vi = T.axis.spatial(2, i)
                row = T.match_buffer(B[vi, 0:4], (4,), offset_factor=1)
                for j in range(4):
                    row[j] = A[vi, j]

    workload = load_workload(copy)
    assert ([spec.name for spec in workload.inputs], workload.outputs) == (["A"], ("B",))


KERNEL = "@T.prim_func\ndef {}(A: T.Buffer((1,), 'int8')):\n    A[0] = {}\n"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.py", "", "is empty"),
        ("a.py", "x = 1", "defines no IRModule"),
        ("a.py", "x = 1\ndef f(:", "line 2"),
        ("a.py", "raise SystemExit", "it exits"),
        ("a.py", "\n\nimport no_such_module", "line 3: No module named"),
        ("a.py", "from tvm.script import tir as T", "tvm.script.tirx"),
        ("a.py", KERNEL.format("f", "missing"), "line 3: .*missing"),
        ("a.py", KERNEL.format("f", "A[0]") + KERNEL.format("g", "A[0]"), "main = g"),
        ("a.py", Net.script(), "show_meta=True"),
        ("a.json", "{}", "not a TVM module"),
        ("a.json", tvm.ir.save_json(Net)[:500], "cut short"),
        ("a.json", tvm.ir.save_json(Net).replace("relax.expr.Function", "x"), "cannot read"),
        ("a.json", tvm.ir.save_json(tvm.tirx.const(1)), "not a module"),
        ("a.json", tvm.ir.save_json(tvm.IRModule()), "no function"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files(name, text, message, tmp_path):
    with pytest.raises(TensorizeError, match=message):
        load_workload(written(tmp_path, name, text))
