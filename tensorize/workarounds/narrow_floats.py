"""TVM sums 16-bit floats in 16 bits, and its passes fail on a bfloat16 variable.

A function that does either is replaced by a copy of itself in float32.
"""

import json
from typing import Any

import tvm
from tvm import tirx

from tensorize.workarounds.walk import collect


def types_to_widen(function: Any) -> set[str]:
    summed = {
        str(store.buffer.dtype)
        for store in collect(function.body, tirx.BufferStore)
        if any(x.source.same_as(store.buffer) for x in collect(store.value, tvm.ir.TensorLoad))
    }
    bound = {str(getattr(x.var.ty, "dtype", "")) for x in collect(function.body, tirx.Bind)}
    return summed & {"float16", "bfloat16"} | bound & {"bfloat16"}


def widened(function: Any, narrow: set[str]) -> Any:
    document = json.loads(tvm.ir.save_json(function.without_attr("global_symbol")))
    for node in document["nodes"]:
        if node["type"] == "ir.PrimType" and node["data"]["dtype"] in narrow:
            node["data"]["dtype"] = "float32"
    return tvm.ir.load_json(json.dumps(document))
