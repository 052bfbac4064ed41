"""The size of the terms behind each result, from how it moves with the last bits of the data."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper

from tensorize.frontend.workload import Arrays, Workload
from tensorize.measure.reference import reference_answer, whole_model
from tensorize.support.errors import MissingToolError

_DRAWS, _STEP = 4, 2.0**-13
# ONNX Runtime takes these from a difference of numbers near 1, so their tails have few digits.
_COARSE = {"BiasGelu", "Erf", "FastGelu", "Gelu", "Sigmoid", "Tanh"}
_COARSE_TERM = 2.0**-5


def term_sizes(workload: Workload, inputs: Arrays) -> Arrays:
    """For a sum of products, about the root of the sum of their squares."""
    model, random = whole_model(workload), np.random.default_rng(0)
    is_coarse = model is not None and any(x.op_type in _COARSE for x in model.graph.node)
    given = [x for x in (*inputs.values(), *workload.weights) if "float" in x.dtype.name]
    step = max([_STEP, *(float(ml_dtypes.finfo(x.dtype).eps) for x in given)])

    def shaken(array: np.ndarray) -> np.ndarray:
        """Whole numbers stay, since they are masks, counts and fills."""
        if "float" not in array.dtype.name:
            return array
        factors = random.choice(np.array([1 - step, 1 + step], "float32"), array.shape)
        return np.where(array == np.round(array), array, array * factors).astype(array.dtype)

    def with_shaken_weights() -> Workload:
        if workload.onnx_model is None:
            return replace(workload, weights=tuple(shaken(np.asarray(x)) for x in workload.weights))
        if model is None:
            return workload
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        # The smaller ones may be exponents, or decide a shape.
        for tensor in (x for x in copy.graph.initializer if len(x.dims) > 1):
            values = shaken(numpy_helper.to_array(tensor))
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
        return replace(workload, onnx_model=copy)

    sizes = dict.fromkeys(workload.outputs, np.array(_COARSE_TERM * is_coarse))
    with np.errstate(all="ignore"):
        try:
            still = reference_answer(workload, inputs).outputs
            for _ in range(_DRAWS):
                arrays = {name: shaken(x) for name, x in inputs.items()}
                for name, x in reference_answer(with_shaken_weights(), arrays).outputs.items():
                    if x.shape != still[name].shape:  # the data decides it
                        continue
                    move = np.abs(np.subtract(x, still[name], dtype="float64")) / step
                    sizes[name] = np.maximum(sizes[name], np.nan_to_num(move, posinf=0))
        except MissingToolError:  # `bench` needs no reference, and a shaken value may be an index
            pass
    return sizes
