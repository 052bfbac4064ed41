"""Quantised models of any form against other engines, in short turns."""

import argparse
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tensorize
from tensorize.frontend.load import load_workload
from tensorize.measure.compare import compare
from tensorize.measure.inputs import made_up_inputs
from tensorize.measure.peers import peer_names, start_peer
from tensorize.workloads.benchmarks import driver

# A stack of 4-bit layers whose weights, as floats, would fit no cache.
LAYERS, WIDTH, BLOCK = 4, 2048, 32


def four_bit_layers(rows: int) -> onnx.ModelProto:
    random, nodes, weights = np.random.default_rng(0), [], {}
    for at in range(LAYERS):
        weights[f"codes{at}"] = random.integers(0, 256, (WIDTH, WIDTH // BLOCK, BLOCK // 2), "u1")
        weights[f"scales{at}"] = random.uniform(-0.01, 0.01, WIDTH * WIDTH // BLOCK).astype("f4")
        inputs = [f"x{at}", f"codes{at}", f"scales{at}"]
        sizes: dict[str, Any] = {"K": WIDTH, "N": WIDTH, "block_size": BLOCK}
        nodes.append(helper.make_node("MatMulNBits", inputs, [f"x{at + 1}"], bits=4, **sizes))
        nodes[-1].domain = "com.microsoft"
    first, last = (
        helper.make_tensor_value_info(f"x{at}", onnx.TensorProto.FLOAT, [rows, WIDTH])
        for at in (0, LAYERS)
    )
    tensors = [numpy_helper.from_array(x, name) for name, x in weights.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "four_bit_layers", [first], [last], tensors)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _timed(name: str, peers: list[str], db: Path, threads: int, seconds: float) -> dict[str, Any]:
    start, (kind, _, rows) = time.process_time(), name.partition(":")
    workload = load_workload(four_bit_layers(int(rows)) if kind == "4-bit" else name)
    model = tensorize.compile(workload, db=db, threads=threads)
    compiling = time.process_time() - start
    inputs = made_up_inputs(model.inputs)
    engines: dict[str, Callable[[], Any]] = {"tensorize": partial(model.run, inputs)}
    got, differences = model.run(inputs), {}
    with ExitStack() as stack:
        for peer in peers:
            engine = stack.enter_context(start_peer(peer, workload, inputs, threads))
            engines[peer] = engine.run
            differences[peer] = max(x.error for x in compare(got, engine.outputs, 0))
        times = driver.median_ms(engines, threads, seconds)
    return {
        "model": Path(name).name,
        "threads": threads,
        "compile_cpu_seconds": compiling,
        "difference": differences,
        "median_ms": times,
        "speed": {peer: times[peer] / times["tensorize"] for peer in peers},
    }


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    tuned, db = bool(arguments.db), driver.database(arguments)
    runs = [
        _timed(name, peer_names(arguments.against), db, threads, arguments.seconds)
        for name in arguments.models
        for threads in driver.thread_counts(arguments)
    ]
    return {"tuned": tuned, "models": runs}


if __name__ == "__main__":
    flags = driver.parser(__doc__)
    flags.add_argument("models", nargs="+", help="a catalog model, an ONNX file, or 4-bit:ROWS")
    flags.add_argument("--against", default="onnxruntime", help="engines, as `bench` names them")
    flags.add_argument("--seconds", type=float, default=1.5, help="for each engine on each model")
    driver.drive("quantised", flags, measure)
