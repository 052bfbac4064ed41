"""ONNX's own conformance cases for single operators."""

import functools
import re
import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from support.onnx_graphs import by_onnxruntime

import tensorize
from tensorize.frontend.onnx.converters import Refusal
from tensorize.frontend.onnx.deciding import deciding_inputs
from tensorize.frontend.onnx.functions import by_definition
from tensorize.frontend.onnx.ops.table import OPERATORS

# Its answer counts positions past the padding, which neither ONNX Runtime nor PyTorch does.
DISPUTED = {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}
# Their answers are one draw of NumPy's generator. tests/frontend/onnx/ops/test_random.py has ours.
DRAWN = re.compile(r"test_bernoulli.*")
# Where the answer is 0, these hold the noise of a transform in float32, at ONNX's tolerance.
NOISY = re.compile(r"test_dft_inverse(_opset19)?")


def operators(graph):
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from operators(attribute.g)


def has_converter(name):
    operator = OPERATORS.get(("ai.onnx", name))
    convert = operator.convert if operator and name not in ("If", "Scan") else by_definition
    return convert is not by_definition and not isinstance(convert, Refusal)


def cause_of_refusal(name, model):
    """None for a case on numeric tensors, which must pass."""
    graph = model.graph
    types = [x.type for x in (*graph.input, *graph.output)]
    if not all(x.HasField("tensor_type") for x in types):
        return "a sequence or an optional as an input or output"
    if any(x.tensor_type.elem_type == onnx.TensorProto.STRING for x in types):
        return "strings"
    if "ImageDecoder" in operators(graph):
        return "image files"
    return "training" if re.search("training|adagrad|adam|momentum|gradient", name) else None


def check_refusal(name, model, message):
    """Gives its cause. The message must name what is refused."""
    graph = model.graph
    names = [*operators(graph), *(f"'{x.name}'" for x in (*graph.input, *graph.output))]
    assert any(x in message for x in names) and "conversion" not in message, message
    cause = cause_of_refusal(name, model)
    assert cause, message
    return cause


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        found = load_model_tests(kind="node")
    return {
        case.name: case
        for case in found
        if "_expanded" not in case.name and not DRAWN.match(case.name)
    }


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def prepared(case, all_constant=False):
    """The case's model, inputs and answers, with the inputs that decide shapes made constant."""
    proto = onnx.ModelProto()
    proto.CopyFrom(case.model)
    given, answers = case.data_sets[0]
    inputs = {x.name: _array(value) for x, value in zip(proto.graph.input, given, strict=True)}
    fixed = deciding_inputs(proto.graph)
    for name in list(inputs):
        if (all_constant or name in fixed) and isinstance(inputs[name], np.ndarray):
            proto.graph.initializer.append(numpy_helper.from_array(inputs.pop(name), name))
    return proto, inputs, [_array(answer) for answer in answers]


def refusal(case, all_constant=False):
    """The message with which the case is refused, or None once it has given the right answer."""
    proto, inputs, answers = prepared(case, all_constant)
    try:
        compiled = tensorize.compile(proto)
    except tensorize.TensorizeError as error:
        return str(error)
    results = compiled.run(inputs)
    answers = by_onnxruntime(proto, inputs) if case.name in DISPUTED else answers
    for output, want in zip(proto.graph.output, answers, strict=True):
        got = results[output.name]
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if "float" not in want.dtype.name:
            np.testing.assert_array_equal(got, want)
            continue
        # The answers in 16 bits were rounded at each step.
        floor = {"float16": 2e-3, "bfloat16": 2e-2}.get(want.dtype.name, 1e-5)
        got, want = got.astype("float64"), want.astype("float64")
        np.testing.assert_allclose(got, want, max(case.rtol, floor), max(case.atol, floor))
    return None
