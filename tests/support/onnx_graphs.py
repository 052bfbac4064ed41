"""Build small ONNX models, and compare tensorize's answers with those of others."""

import warnings

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import tensorize

TOLERANCE = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-5, "float64": 1e-7}


def node(operator, inputs, outputs="Y", **attributes):
    """Names are separated by spaces, and "-" leaves one out."""
    inputs, outputs = ([x.strip("-") for x in names.split()] for names in (inputs, outputs))
    name = attributes.pop("name", f"{operator}_{outputs[0]}")
    return helper.make_node(operator, inputs, outputs, name=name, **attributes)


def info(name, value):
    """`value` is an array, or the shape of a float32 tensor."""
    if isinstance(value, np.ndarray):
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        return helper.make_tensor_value_info(name, kind, value.shape)
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, value)


def graph(nodes, inputs=None, constants=None, outputs="Y"):
    return helper.make_graph(
        nodes,
        "test",
        [info(name, value) for name, value in (inputs or {}).items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs.split()],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in (constants or {}).items()],
    )


def model(nodes, inputs=None, constants=None, outputs="Y", opset=21, functions=()):
    domains = {n.domain for n in nodes} - {""}
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(d, 1) for d in domains)]
    body = graph(nodes, inputs, constants, outputs)
    return helper.make_model(body, opset_imports=opsets, ir_version=10, functions=functions)


class Fixed:
    """Marks an operand of `single` as a constant."""

    def __init__(self, value, dtype=None):
        self.array = np.asarray(value, dtype)


def single(operator, *operands, outputs=1, opset=21, **attributes):
    """A model of one node, and its inputs. Lists are constants, and None leaves an input out."""
    named = {f"x{i}": Fixed(x) if isinstance(x, list) else x for i, x in enumerate(operands)}
    constants = {name: x.array for name, x in named.items() if isinstance(x, Fixed)}
    inputs = {name: x for name, x in named.items() if isinstance(x, np.ndarray)}
    names = " ".join("-" if x is None else name for name, x in named.items())
    results = " ".join(f"y{i}" for i in range(outputs))
    nodes = [node(operator, names, results, **attributes)]
    return model(nodes, inputs, constants, results, opset), inputs


def floats(*shape, dtype="float32"):
    return np.asarray(np.random.default_rng(shape).uniform(-1, 1, shape)).astype(dtype)


def ints(*shape, dtype="int8"):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)


def ours(proto, inputs):
    results = tensorize.compile(proto).run(inputs)
    return [results[output.name] for output in proto.graph.output]


def by_onnxruntime(proto, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, inputs)


def by_reference(proto, inputs):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return [np.asarray(x) for x in ReferenceEvaluator(proto).run(None, inputs)]


def assert_same(results, expected, tolerance=None):
    """Floats agree to a share of the largest finite value, and all else exactly."""
    for got, want in zip(results, map(np.asarray, expected), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        share = tolerance or TOLERANCE.get(want.dtype.name)
        if share is None:
            np.testing.assert_array_equal(got, want)
            continue
        got, want = got.astype("float64"), want.astype("float64")
        largest = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=share * largest)


def assert_agrees(proto, inputs, peer=by_onnxruntime):
    assert_same(ours(proto, inputs), peer(proto, inputs))
