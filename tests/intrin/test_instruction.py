"""Records with more operands than a, b and c."""

import numpy as np
import pytest
import tvm
from support.command_line import refusal, run, run_json
from tvm import s_tir, tirx

import tensorize
from tensorize import TensorizeError
from tensorize.intrin import registry
from tensorize.intrin.instruction import Shape, register_with_tvm

A_SCALES = ("float32", "0 0 m1 m2 m4", "m8 k1", "m1 k8")
B_SCALES = ("float32", "0 0 n1 n2 n4", "k1", "n1 k8")
PRODUCT = ["mk,kn->mn", "--size", "m=32,k=32,n=32", "--dtype", "int16", "--target", "cuda:sm_80"]


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def scaled(**changes):
    """No other instruction of the chip takes its types."""
    fields = {
        "name": "scaled.m16n8k16",
        "family": "scaled",
        "unit": "matrix",
        "shape": (16, 8, 16),
        "a": ("int16", "k2 k4 m1 m2 m4", "k1 m8 k8"),
        "b": ("int16", "k2 k4 n1 n2 n4", "k1 k8"),
        "c": ("int32", "n2 n4 m1 m2 m4", "n1 m8"),
        "further": {"a_scales": A_SCALES, "b_scales": B_SCALES},
        "needs": "sm_80",
        "emit": lambda *held, **named: tirx.call_extern("void", "mma", *held, *named.values()),
        "disassembly": "IMMA",
        "source": "",
    }
    return tensorize.Instruction(**fields | changes)


def sparse():
    """Two of each four k are kept, and `places` says which."""

    def term(read, m, n, k):
        kept = (k // 4 * 4 + 2 * i for i in range(2))
        a = sum(tirx.Select(read("places", k=i) == k % 4, read("a", k=i), 0) for i in kept)
        return a * read("b")

    half = ("k1 k2 m1 m2 m4", "k4 m8", "m1 k2")
    return scaled(a=("int16", *half), further={"places": ("uint8", *half)}, term=term)


def described(record, *operands):
    """What the record's TensorIR description makes of its operands."""
    function = s_tir.TensorIntrin.get(record.tensor_intrin()).desc
    on_host = tvm.script.from_source(function.script().replace(', scope="shared"', ""))
    tensors = [tvm.runtime.tensor(x) for x in operands]
    tvm.compile(on_host.with_attr("global_symbol", "main"), "llvm")(*tensors)
    return tensors[2].numpy()


def drawn(dtype, *shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def test_scales_are_factors_of_the_description():
    a, b, c = drawn("int16", 16, 16), drawn("int16", 8, 16), drawn("int32", 16, 8)
    of_a, of_b = drawn("float32", 16, 2), drawn("float32", 8, 2)
    wanted = c + (a * of_a.repeat(8, 1)) @ (b * of_b.repeat(8, 1)).T
    assert (described(scaled(), a, b, c, of_a, of_b) == wanted).all()


def test_a_term_describes_sparsity():
    a, b, c = drawn("int16", 16, 8), drawn("int16", 8, 16), drawn("int32", 16, 8)
    places = np.sort(drawn("int8", 16, 4, 4).argsort()[..., :2]).astype("uint8")
    dense = np.zeros((16, 4, 4), "int32")
    np.put_along_axis(dense, places, a.reshape(16, 4, 2), 2)
    wanted = c + dense.reshape(16, 16) @ b.T
    assert (described(sparse(), a, b, c, places.reshape(16, 8)) == wanted).all()


def test_the_emitter_gets_a_fragment_of_each_operand():
    intrinsic = s_tir.TensorIntrin.get(register_with_tvm(scaled(), Shape(2, 3, 5)))
    shapes = [list(map(int, x.ty.shape)) for x in intrinsic.impl.params]
    assert shapes == [[2, 5, 8], [3, 5, 4], [2, 3, 4], [2, 5, 4], [3, 5, 2]]
    assert intrinsic.impl.script().count("address_of") == 5


@pytest.mark.parametrize(
    ("further", "message"),
    [
        ({"s": A_SCALES[:3]}, "s has axes=''"),
        *(({"s": (*A_SCALES[:3], x)}, "steps that divide") for x in ("m1 k5", "m1 j8", "m k8")),
        *(({"s": (*A_SCALES[:3], x)}, "once each") for x in ("m1 m8", "m0 k8")),
        ({"s": (*A_SCALES[:3], "m1 k4")}, "does not reach every element once"),
        ({"c": A_SCALES}, "cannot name a further operand"),
        ({"s": "scale"}, "each operand by its name"),
        ([A_SCALES], "each operand by its name"),
    ],
)
def test_a_faulty_further_operand_is_refused(further, message):
    with pytest.raises(TensorizeError, match=message):
        scaled(further=further)


def test_the_commands_show_every_operand():
    tensorize.register(scaled())
    (shown,) = run_json("intrin", "show", "scaled")["instructions"]
    assert list(shown["operands"]) == ["a", "b", "c", "a_scales", "b_scales"]
    assert shown["further"] == {"a_scales": "float32", "b_scales": "float32"}
    assert "B[16,8] * A_SCALES[16,2] * B_SCALES[8,2]" in run("intrin", "show", "scaled").stdout
    assert "b_scales" in run("intrin", "list", "scaled").stdout


@pytest.mark.parametrize("record", [scaled(), sparse()], ids=["scaled", "sparse"])
def test_the_matcher_leaves_what_it_cannot_feed(record):
    def chosen():
        return run_json("check", *PRODUCT)["targets"][0]["blocks"][0]["instruction"]

    tensorize.register(scaled(further={}))
    assert chosen() == record.name
    tensorize.register(record)
    assert chosen() is None
    assert "No kernel can feed" in refusal("check", *PRODUCT, "--instruction", "scaled")
    verified = run("intrin", "verify", "scaled")
    assert verified.status == 1 and "No kernel can feed" in verified.stdout
