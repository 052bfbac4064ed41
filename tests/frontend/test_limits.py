"""Each workload beyond a limit would take hours or terabytes, so a test that ends shows speed."""

import string
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from support.command_line import refusal, run_json
from support.hand_schedules import matmul
from support.onnx_graphs import floats, model, node
from tvm import relax

import tensorize
from tensorize.frontend import limits

LETTERS = string.ascii_letters


def ones(names):
    return ["--size", ",".join(f"{name}=1" for name in names)]


def nested(depth):
    return "C[i] += A[" + "(" * depth + "i" + "+0)" * depth + "]"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([f"{LETTERS[:33]}->a", *ones(LETTERS[:33])], "rank 33, and the limit is 32"),
        ([nested(70), *ones("i")], "levels of nesting, and the limit is 64"),
        ([nested(1000), *ones("i")], "limit is 64 levels"),
        (["C[i] += " + "-" * 9000 + "A[i]", *ones("i")], "limit is 64"),
        (["C[i] += A[i]" + "*A[i]" * 1500, *ones("i")], "limit is 64"),
        (["C[i] += A[i]" + "*A[i]" * 26, *ones("i")], "27 operands, and the limit is 26"),
        (["i," * 26 + "i", *ones("i")], "27 operands"),
        (["i," * 100_000 + "i", *ones("i")], "characters, and the limit is 10,000"),
        (["mk,kn->mn", "--size", "m=1000000,k=1,n=1000000"], "limit for a tensor is 1 TiB"),
        (["C[i] += A[1000000000000*i]", "--size", "i=2"], "limit for a tensor is 1 TiB"),
        (["resnet50", "--shape", "batch_size=1000000"], "limit for a tensor is 1 TiB"),
    ],
    ids=range(11),
)
def test_expressions_and_shapes(arguments, message):
    text = refusal("check", *arguments)
    assert message in text and len(text) < 400


def test_what_is_at_a_limit_is_taken():
    assert run_json("verify", f"{LETTERS[:32]},F->a", *ones(LETTERS[:32]))["ok"]
    assert run_json("verify", nested(60), "--size", "i=3")["ok"]
    chain = ",".join(LETTERS[at : at + 2] for at in range(26))
    assert tensorize.check(chain, sizes=dict.fromkeys(LETTERS[:27], 2)).macs == 25 * 8
    assert tensorize.check("mk,kn->mn", sizes={"m": 1 << 19, "k": 64, "n": 1 << 19}).macs == 1 << 44


def test_a_model_that_the_memory_cannot_hold_is_not_run():
    for sizes in ("m=500000,k=500000,n=1", "m=500000,k=1,n=500000"):
        assert "of memory" in refusal("verify", "mk,kn->mn", "--size", sizes)


def calling(levels, calls):
    """Each function calls the next so many times."""
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("own", 1)]

    def function(level):
        operator = {"domain": "own"} if level < levels else {}
        body = [
            node(f"F{level + 1}" if operator else "Relu", f"v{i}", f"v{i + 1}", **operator)
            for i in range(calls)
        ]
        return helper.make_function("own", f"F{level}", ["v0"], [f"v{calls}"], body, opsets)

    functions = [function(level) for level in range(levels + 1)]
    return model([node("F0", "X", domain="own")], {"X": [2]}, functions=functions)


def declaring(dims, sparse):
    proto = model([node("Add", "X W")], {"X": [1]})
    if sparse:
        parts = (onnx.numpy_helper.from_array(x, "W") for x in (floats(1), np.zeros(1, "int64")))
        proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, dims))
    else:
        proto.graph.initializer.append(onnx.TensorProto(name="W", dims=dims, data_type=1))
    return proto


def long_chain():
    nodes = [
        onnx.NodeProto(op_type="Relu", input=[f"v{i}"], output=[f"v{i + 1}"])
        for i in range(limits.MOST_NODES + 1)
    ]
    return model(nodes, {"v0": [2]}, outputs=f"v{len(nodes)}")


MODELS = {
    "input 'X' has rank 33": lambda: model([node("Relu", "X")], {"X": [1] * 33}),
    "Reshape.* rank 100": lambda: model([node("Reshape", "X S")], {"X": [1]}, {"S": [1] * 100}),
    "input 'X' is too large": lambda: model([node("Relu", "X")], {"X": [1 << 40, 1 << 40]}),
    "Expand.* 1 TiB": lambda: model([node("Expand", "X S")], {"X": [1]}, {"S": [1 << 30] * 2}),
    "ConstantOfShape.* 4 GiB": lambda: model([node("ConstantOfShape", "S")], {}, {"S": [1 << 34]}),
    "'W' is too large.* 1 TiB": lambda: declaring([1 << 50], sparse=False),
    "'W' is too large.* 4 GiB": lambda: declaring([1 << 34], sparse=True),
    "100,001 nodes": long_chain,
    "inlined and unrolled, and the limit is 100,000": lambda: calling(40, 2),
    "too deeply: the limit is 64": lambda: calling(2000, 1),
    "SplitToSequence has": lambda: model(
        [node("SplitToSequence", "X", "S"), node("SequenceLength", "S")], {"X": [10**8]}
    ),
}


@pytest.mark.parametrize("message", MODELS)
def test_onnx(message):
    with pytest.raises(tensorize.TensorizeError, match=message):
        tensorize.check(MODELS[message]())


def test_constants_that_grow_step_by_step_are_not_computed():
    nodes = [node("ConstantOfShape", s, name) for s, name in ("RA", "CB")]
    nodes += [node("Add", "A B", "D"), node("Exp", "D", "E"), node("Add", "E X")]
    shapes = {"R": [1 << 17, 1], "C": [1, 1 << 17]}
    assert tensorize.check(model(nodes, {"X": [1]}, shapes)).macs == 0


def test_modules_of_tvm():
    with pytest.raises(tensorize.TensorizeError, match="1 TiB"):
        tensorize.check(matmul(1 << 20, 1 << 20, 1, "float32", "float32").mod)
    builder, callee = relax.BlockBuilder(), relax.op.exp
    for level in range(40):
        x = relax.Var("x", relax.TensorType((2,), "float32"))
        with builder.function("main" if level == 39 else f"f{level}", [x]):
            callee = builder.emit_func_output(builder.emit(callee(builder.emit(callee(x)))))
    with pytest.raises(tensorize.TensorizeError, match="limit is 100,000"):
        tensorize.check(builder.get())


def test_the_manual_states_each_limit():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    for name, value in vars(limits).items():
        if name.startswith("MOST_"):
            spellings = (f"{value:,}", f"{value >> 30} GiB", f"{value >> 40} TiB")
            assert any(f"| {x} |" in page for x in spellings), name


@pytest.mark.parametrize("member", ["files/../../x.c", "files/{}/x.c", "../x.c", "files/..\\x.c"])
def test_an_artifact_cannot_unpack_outside_its_folder(member, tmp_path, monkeypatch):
    (inner := tmp_path / "a" / "b").mkdir(parents=True)
    monkeypatch.setattr("tempfile.tempdir", str(inner))
    path = tmp_path / "model.tzm"
    path.write_bytes((Path(__file__).parents[1] / "runtime/stored/v1-avx2.tzm").read_bytes())
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(member.format(tmp_path), "int x;")
    assert "leads outside" in refusal("run", path, "--emulate")
    assert not list(tmp_path.rglob("*x.c"))
