import numpy as np
import pytest
from support.every_family import FAMILIES
from support.onnx_graphs import by_onnxruntime, floats, ints, model, node

import tensorize

F32 = np.float32


def residual(dtype="uint8", inner=0.21731, outer=0.17093, residue=0.09377, relu=False):
    """Its 35 columns leave a ragged vector, and many of its values are clipped at each end."""
    nodes = [
        node("DequantizeLinear", "X s z", "Xd"),
        node("DequantizeLinear", "R residue z", "Rd"),
        node("DequantizeLinear", "W ws", "Wd", axis=0),
        node("Conv", "Xd Wd B", "C"),
        node("QuantizeLinear", "C inner u", "Cq"),
        node("DequantizeLinear", "Cq inner u", "Cd"),
        node("Add", "Cd Rd", "S"),
        node("Relu" if relu else "Identity", "S", "T"),
        node("QuantizeLinear", "T outer z"),
    ]
    zero = np.array(131 if dtype == "uint8" else 3, dtype)
    constants = {"s": F32(0.0313), "z": zero, "u": zero - 30, "B": 3 * floats(35)}
    constants |= {"W": ints(35, 24, 1, 1), "ws": 0.02 + 0.01 * floats(35)}
    constants |= {"inner": F32(inner), "outer": F32(outer), "residue": F32(residue)}
    inputs = {"X": ints(1, 24, 9, 11, dtype=dtype), "R": ints(1, 35, 9, 11, dtype=dtype)}
    return model(nodes, inputs, constants), inputs


def share_that_differs(proto, inputs, target="host"):
    got = tensorize.compile(proto, target).run(inputs)["Y"].astype(int)
    steps = np.abs(got - by_onnxruntime(proto, inputs)[0])
    assert steps.max() <= 2  # an inner step is up to two outer ones
    return np.mean(steps > 0)


@pytest.mark.parametrize(("dtype", "relu"), [("uint8", False), ("int8", True)])
def test_a_residual_block_agrees_and_divides_nowhere(dtype, relu, tmp_path):
    proto, inputs = residual(dtype, relu=relu)
    assert share_that_differs(proto, inputs) < 1e-3
    tensorize.compile(proto, "x86:znver4", emit=tmp_path)
    code = "".join(path.read_text() for path in tmp_path.glob("*.s"))
    assert "vcvtps2dq" in code and "vdiv" not in code and "vrndscale" not in code


@pytest.mark.slow
@pytest.mark.parametrize("target", [*FAMILIES, "x86:avx2", "aarch64:neon"])
def test_it_agrees_on_every_family(target):
    assert share_that_differs(*residual(), target) < 1e-3


def test_steps_too_many_for_an_integer_still_saturate():
    assert share_that_differs(*residual(inner=1.3e-9, outer=1.7e-9)) < 1e-3


def test_ties_go_to_the_even_step_whatever_the_zero_point():
    assert share_that_differs(*residual(inner=0.125, outer=0.25, residue=0.125)) < 1e-3


def test_scales_that_make_ties_common_keep_their_division(tmp_path):
    tensorize.compile(residual(inner=0.2, outer=0.4, residue=0.2)[0], "x86:znver4", emit=tmp_path)
    assert any("vdivps" in path.read_text() for path in tmp_path.glob("*.s"))
