"""Attention as exporters write it, against ONNX Runtime, OpenVINO and the processor's peak."""

import argparse
import functools
import itertools
import sys
from contextlib import ExitStack
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tensorize
from tensorize.errors import TensorizeError
from tensorize.frontend.load import load_workload
from tensorize.measure.peaks import PeakMeter, type_name
from tensorize.measure.peers import peer_names, start_peer
from tensorize.workloads.benchmarks import driver

TOKENS, HEAD_SIZES, HEADS = (128, 512, 2048), (32, 64), 12
# By --precision: the type of the operands, and how far two engines' results may differ.
TYPES = {"keep": ("float32", 1e-4), "bf16": ("bfloat16", 1e-1)}


def exported(tokens: int, size: int, is_causal: bool) -> onnx.ModelProto:
    constants = {"scale": np.float32(size**-0.5)}
    nodes = [
        helper.make_node("Transpose", ["K"], ["turned"], perm=[0, 1, 3, 2]),
        helper.make_node("MatMul", ["Q", "turned"], ["product"]),
        helper.make_node("Mul", ["product", "scale"], ["scores"]),
    ]
    if is_causal:
        constants["mask"] = np.triu(np.full((tokens, tokens), np.finfo("float32").min), 1)
        nodes.append(helper.make_node("Add", ["scores", "mask"], ["masked"]))
    nodes.append(helper.make_node("Softmax", nodes[-1].output, ["shares"], axis=-1))
    nodes.append(helper.make_node("MatMul", ["shares", "V"], ["Y"]))
    *inputs, output = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, HEADS, tokens, size])
        for name in "QKVY"
    )
    stored = [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()]
    graph = helper.make_graph(nodes, "attention", inputs, [output], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def _run(
    tokens: int, size: int, is_causal: bool, threads: int, arguments: argparse.Namespace
) -> dict[str, Any]:
    precision, random = arguments.precision, np.random.default_rng(0)
    (dtype, tolerance), workload = (
        TYPES[precision],
        load_workload(exported(tokens, size, is_causal)),
    )
    inputs = {x: random.standard_normal((1, HEADS, tokens, size), "float32") for x in "QKV"}
    model = tensorize.compile(workload, threads=threads, precision=precision)
    meter, ours = PeakMeter([type_name(dtype)], threads), model.run(inputs)["Y"]
    engines = {"tensorize": functools.partial(model.run, inputs)}
    with ExitStack() as stack:
        for name in peer_names(arguments.against):
            peer = stack.enter_context(start_peer(name, workload, inputs, threads, precision))
            if not np.allclose(peer.outputs["Y"], ours, rtol=0, atol=tolerance):
                raise TensorizeError(f"{name} gives another result at {tokens} tokens.")
            if peer.precision == precision:
                engines[name] = peer.run
        times = driver.median_ms(engines | {"peak": meter.sample}, threads, arguments.seconds)
    pairs = tokens * (tokens + 1) // 2 if is_causal else tokens * tokens
    rate = 4 * HEADS * pairs * size / times["tensorize"] * 1e3
    peak = meter.peaks().arithmetic.get(type_name(dtype))
    return {
        "threads": threads,
        "tokens": tokens,
        "head_size": size,
        "causal": is_causal,
        "median_ms": {name: times[name] for name in engines},
        "speed_up": {x: times[x] / times["tensorize"] for x in engines if x != "tensorize"},
        "gflops": rate / 1e9,
        "share_of_peak": peak and rate / peak[1],
    }


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    runs = []
    for threads, is_causal, size, tokens in itertools.product(
        driver.thread_counts(arguments),
        (False, True),
        arguments.head_size or HEAD_SIZES,
        arguments.tokens or TOKENS,
    ):
        runs.append(_run(tokens, size, is_causal, threads, arguments))
        print(runs[-1], file=sys.stderr)
    return {"heads": HEADS, "precision": arguments.precision, "runs": runs}


if __name__ == "__main__":
    flags = driver.parser(__doc__, timing_flags=False)
    flags.add_argument("--threads", type=int, action="append", help="default: 1, and all cores")
    flags.add_argument("--tokens", type=int, action="append", help=f"default: {TOKENS}")
    flags.add_argument("--head-size", type=int, action="append", help=f"default: {HEAD_SIZES}")
    flags.add_argument("--precision", choices=TYPES, default="keep")
    flags.add_argument("--against", default="onnxruntime,openvino")
    flags.add_argument("--seconds", type=float, default=0.5, help="for each engine and case")
    driver.drive("attention", flags, measure)
