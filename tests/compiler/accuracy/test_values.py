"""What holds for an index does not hold for a tensor's values, on any family."""

import numpy as np
import pytest
from support.every_family import FAMILIES, Case, assert_exact
from support.onnx_graphs import Fixed, floats, model, node, ours, single
from support.small_models import relax_model, run
from tvm import te, tirx
from tvm.relax import const, op
from tvm.script import tirx as T

import tensorize
from tensorize.workarounds import values

X = np.array([1, -2, 0, np.nan, np.inf, -np.inf, 3, 4], "float32")
ZERO = np.float32(0)


def whole(dtype):
    limits = np.iinfo(dtype)
    return np.array([1, 7, 100, limits.max, limits.max - 2, limits.min, limits.max // 3, 0], dtype)


def float_cases():
    def case(name, body, wanted):
        return Case(name, body, [X], wanted.astype("float64"))

    zero = const(ZERO)
    yield case("x * 0", lambda _, x: x * zero, X * ZERO)
    yield case("0 / x", lambda _, x: zero / x, ZERO / X)
    yield case("x / 0", lambda _, x: x / zero, X / ZERO)
    yield case("x / -0", lambda _, x: x / const(-ZERO), X / -ZERO)
    yield case("1 / (-x + 0)", lambda _, x: const(1.0) / (op.negative(x) + zero), 1 / (-X + ZERO))
    yield case("x - x", lambda _, x: x - x, X - X)
    yield case("x == x", lambda _, x: op.equal(x, x), X == X)
    yield case("not x < 1", lambda _, x: op.logical_not(op.less(x, const(1.0))), ~(X < 1))
    yield case(
        "a test on x / (x - x)",
        lambda _, x: op.where(op.less(x / (x - x), zero), x, zero),
        np.where(X / (X - X) < 0, X, 0),
    )
    # Kernels that differ only in such a number must not be taken for one another.
    for factor in np.float32([1e-12, 2e-12]):
        yield case(f"x * {factor}", lambda _, x, factor=factor: x * const(factor), X * factor)


def integer_cases(dtype):
    x = whole(dtype)
    factor, twelve = x[3] // 3 * 2 // 12 * 12, x.dtype.type(12)

    def case(name, body, wanted):
        return Case(f"{name} in {dtype}", body, [x], wanted.astype("float64"))

    def number(value):
        return const(np.array(value, dtype), dtype)

    yield case(
        "x * c % 12", lambda _, y: op.floor_mod(y * number(factor), number(12)), x * factor % twelve
    )
    yield case("x + 3 > x", lambda _, y: op.greater(y + number(3), y), x + 3 > x)
    yield case("x - 3 < x", lambda _, y: op.less(y - number(3), y), x - 3 < x)
    yield case("x * 6 // 3", lambda _, y: op.floor_divide(y * number(6), number(3)), x * 6 // 3)
    yield case("x * x // 7", lambda _, y: op.floor_divide(y * y, number(7)), x * x // 7)
    yield case(
        "as int8, % 5",
        lambda _, y: op.floor_mod(op.astype(y, "int8"), const(5, "int8")),
        x.astype("int8") % 5,
    )
    yield case("widened sum", lambda _, y: op.astype(y + y, "int64"), (x + x).astype("int64"))


@pytest.mark.parametrize("target", ["host", *FAMILIES])
def test_nan_and_wrapping(target):
    with np.errstate(all="ignore"):
        cases = [*float_cases()]
        cases += [
            x
            for dtype in ("uint8", "int32", "uint32", "int64", "uint64")
            for x in integer_cases(dtype)
        ]
    assert_exact(cases, target)


def test_tvm_still_takes_values_for_indices(monkeypatch):
    monkeypatch.setattr(values._Integers, "wrapping", lambda self, node: node)
    with pytest.raises(AssertionError):
        assert_exact(list(integer_cases("int32")), "host")


@pytest.mark.parametrize("target", ["host", "cuda:sm_80", "rocm:gfx942"])
def test_in_a_function_that_is_compiled_as_it_stands(target):
    def running(x):
        def body(inputs, outputs):
            y, out = (z[0] for z in (inputs, outputs))
            stores = []
            for at in range(X.size):
                value = tirx.BufferLoad(y, [at])
                is_not_less = tirx.Not(tirx.LT(value, tirx.FloatImm("float32", 1)))
                chosen = tirx.Select(
                    is_not_less, tirx.FloatImm("float32", 5), tirx.Sub(value, value)
                )
                stores.append(tirx.BufferStore(out, chosen, [at]))
            return tirx.SeqStmt(stores)

        return te.extern(x.shape, [x], body, dtype="float32")

    with np.errstate(all="ignore"):
        wanted = np.where(~(X < 1), 5, X - X)
    np.testing.assert_array_equal(run(lambda b, x: b.call_te(running, x), {"x": X}, target), wanted)


def test_positions_wrap_too():
    nodes = [node("Shape", "X", "S"), node("Squeeze", "S", "N"), node("Range", "zero N one", "R")]
    nodes += [node("Mul", "R c", "P"), node("Less", "P zero", "L"), node("Where", "L X zeros")]
    factor = np.int64(3 << 60)
    constants = {"zero": np.int64(0), "one": np.int64(1), "c": factor, "zeros": ZERO}
    compiled, x = tensorize.compile(model(nodes, {"X": ["n"]}, constants)), floats(20)
    np.testing.assert_array_equal(
        compiled.run({"X": x})["Y"], np.where(np.arange(20) * factor < 0, x, 0)
    )


def test_an_integer_over_a_constant_zero_is_an_error():
    inputs = {"x": whole("int32")}
    compiled = tensorize.compile(relax_model(lambda _, x: x / const(0, "int32"), inputs))
    with pytest.raises(tensorize.TensorizeError, match="zero"):
        compiled.run(inputs)


@pytest.mark.parametrize("target", ["host", "cuda:sm_80"])
@pytest.mark.parametrize("kind", [np.array, Fixed, lambda n: n.astype("float32")])
def test_powers_of_integers_are_exact(kind, target):
    x, n = np.array([3, 7, -3, 2**31 + 1, -1, 1, 5, 0]), np.array([39, 21, 39, 2, -3, -4, -1, 0])
    proto, inputs = single("Pow", x, kind(n))
    wanted = [3**39, 7**21, -(3**39), (2**31 + 1) ** 2, -1, 1, 0, 1]
    assert tensorize.compile(proto, target).run(inputs)["y0"].tolist() == wanted


def test_a_large_exponent_stays_odd():
    n = np.array([2**40 + 1, 2**40, 3])
    assert ours(*single("Pow", np.float32([-1, -1, -2]), n))[0].tolist() == [-1, 1, -8]


@pytest.mark.parametrize("target", ["host", "x86:avx2", "cuda:sm_80"])
def test_an_infinite_weight_makes_nan_of_the_padding(target):
    x, w = np.ones((1, 32, 7, 7), "float32"), np.ones((48, 32, 3, 3), "float32")
    w[5, 0, 0, 0] = np.inf
    proto, inputs = single("Conv", x, Fixed(w), pads=[1] * 4)
    wanted = np.full((7, 7), np.inf)
    wanted[0], wanted[:, 0] = np.nan, np.nan
    np.testing.assert_array_equal(tensorize.compile(proto, target).run(inputs)["y0"][0, 5], wanted)


@pytest.mark.parametrize("target", ["host", "cuda:sm_80", "rocm:gfx942", "intel:pvc"])
def test_an_index_may_test_for_nan(target):
    x, table = te.placeholder((48,), "float32", "x"), te.placeholder((4,), "int64", "table")

    def looked_up(i):
        return table[tirx.Select(tirx.isnan(x[i]), 2, 0) + tirx.Select(x[i] < 1, 0, 1)]

    function = te.create_prim_func([x, table, te.compute((48,), looked_up, "y")])
    inputs = {"x": np.tile(np.float32([0, 1, np.nan]), 16), "table": np.arange(4)}
    assert tensorize.compile(function, target).run(inputs)["y"].tolist() == [0, 1, 3] * 16


@T.prim_func(s_tir=True)
def counted(x: T.Buffer((48,), "float32"), y: T.Buffer((4,), "int32")):
    for i in range(4):
        y[i] = 0
    for i in range(48):
        y[T.Select(T.isnan(x[i]), 2, 0) + T.Select(x[i] < 1, 0, 1)] = i


@pytest.mark.parametrize("target", ["host", "cuda:sm_80"])
def test_a_stores_index_may_test_for_nan(target):
    x = np.tile(np.float32([0, 1, np.nan]), 16)
    assert tensorize.compile(counted, target).run({"x": x})["y"].tolist() == [45, 46, 0, 47]
