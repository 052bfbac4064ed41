"""Attention as exporters write it, against ONNX Runtime, OpenVINO and the processor's peak."""

import argparse
import functools
import itertools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import onnx

import tensorize
from tensorize.frontend.load import load_workload
from tensorize.measure.compare import error_of
from tensorize.measure.peaks import PeakMeter, type_name
from tensorize.measure.peers import peer_names, start_peer
from tensorize.support.errors import TensorizeError
from tensorize.workloads.benchmarks import driver
from tensorize.workloads.builder import Declaration, GraphBuilder

TOKENS, HEAD_SIZES, HEADS = (128, 512, 2048), (32, 64), 12
FORMS, LOWEST = ("plain", "padded", "causal"), np.finfo("float32").min
# By --precision: the type of the operands, and how far two engines' results may differ.
TYPES = {"keep": ("float32", 1e-4), "bf16": ("bfloat16", 0.25)}


def exported(tokens: int, size: int, form: str) -> onnx.ModelProto:
    """The plain form is that of ViT and Whisper. PyTorch writes the others for BERT and GPT-2."""
    whole: Declaration = ("float32", (1, HEADS, tokens, size))
    padding = {"mask": ("float32", (tokens,))} if form == "padded" else {}
    graph = GraphBuilder("attention", {**dict.fromkeys("QKV", whole), **padding})
    scale = graph.constant("scale", size ** (-0.5 if form == "plain" else -0.25), "float32")
    numbers = itertools.count()

    def add(operator: str, *inputs: str, **attributes: Any) -> str:
        return graph.node(str(next(numbers)), operator, *inputs, **attributes)

    turned = add("Transpose", "K", perm=[0, 1, 3, 2])
    if form == "plain":
        shares = add("Softmax", add("Mul", add("MatMul", "Q", turned), scale), axis=-1)
    else:
        product = add("MatMul", add("Mul", "Q", scale), add("Mul", turned, scale))
        shares = add("Softmax", add("Add", product, "mask"), axis=-1)
        shares = add("Where", add("IsNaN", shares), graph.constant("zero", 0, "float32"), shares)
    if form == "causal":
        graph.constant("mask", np.triu(np.full((tokens, tokens), LOWEST), 1), "float32")
    add("MatMul", shares, "V")
    return graph.finish("Y", whole)


def _run(
    tokens: int, size: int, form: str, threads: int, arguments: argparse.Namespace
) -> dict[str, Any]:
    precision, random = arguments.precision, np.random.default_rng(0)
    (dtype, tolerance), workload = TYPES[precision], load_workload(exported(tokens, size, form))
    inputs = {x: random.standard_normal((1, HEADS, tokens, size), "float32") for x in "QKV"}
    if form == "padded":
        inputs["mask"] = np.where(np.arange(tokens) < tokens - 5, 0, LOWEST)
    model = tensorize.compile(workload, threads=threads, precision=precision)
    meter, ours = PeakMeter([type_name(dtype)], threads), model.run(inputs)["Y"]
    engines: dict[str, Callable[[], object]] = {"tensorize": functools.partial(model.run, inputs)}
    with ExitStack() as stack:
        for name in peer_names(arguments.against):
            peer = stack.enter_context(start_peer(name, workload, inputs, threads, precision))
            if error_of(peer.outputs["Y"], ours) > tolerance:
                raise TensorizeError(f"{name} gives another result at {tokens} tokens.")
            if peer.precision == precision:
                engines[name] = peer.run
        times = driver.median_ms(engines | {"peak": meter.sample}, threads, arguments.seconds)
    pairs = tokens * (tokens + 1) // 2 if form == "causal" else tokens * tokens
    rate = 4 * HEADS * pairs * size / times["tensorize"] * 1e3
    peak = meter.peaks().arithmetic.get(type_name(dtype))
    return {
        "threads": threads,
        "tokens": tokens,
        "head_size": size,
        "form": form,
        "median_ms": {name: times[name] for name in engines},
        "speed_up": {x: times[x] / times["tensorize"] for x in engines if x != "tensorize"},
        "gflops": rate / 1e9,
        "share_of_peak": peak and rate / peak[1],
    }


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    runs = []
    for threads, form, size, tokens in itertools.product(
        driver.thread_counts(arguments),
        arguments.form or FORMS,
        arguments.head_size or HEAD_SIZES,
        arguments.tokens or TOKENS,
    ):
        runs.append(_run(tokens, size, form, threads, arguments))
        print(runs[-1], file=sys.stderr)
    return {"heads": HEADS, "precision": arguments.precision, "runs": runs}


if __name__ == "__main__":
    flags = driver.parser(__doc__, timing_flags=False)
    flags.add_argument("--threads", type=int, action="append", help="default: 1, and all cores")
    flags.add_argument("--tokens", type=int, action="append", help=f"default: {TOKENS}")
    flags.add_argument("--head-size", type=int, action="append", help=f"default: {HEAD_SIZES}")
    flags.add_argument("--form", choices=FORMS, action="append", help="default: all")
    flags.add_argument("--precision", choices=TYPES, default="keep")
    flags.add_argument("--against", default="onnxruntime,openvino")
    flags.add_argument("--seconds", type=float, default=0.5, help="for each engine and case")
    driver.drive("attention", flags, measure)
