"""Compile time and memory at ten times the layers, over 2 GB of weights, and a second compile."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import tensorize
from tensorize.measure.compare import error_of
from tensorize.measure.inputs import made_up_inputs
from tensorize.measure.peers import onnxruntime_session
from tensorize.reuse.store import SWITCH
from tensorize.workloads import catalog
from tensorize.workloads.benchmarks import driver
from tensorize.workloads.builder import GraphBuilder

PARTS = ("layers", "large", "again")
TOKENS, HEADS = 64, 4
# It compiles a small model first, so that loading the compiler is no part of any figure.
IN_PYTHON = """
import json, sys, time, tensorize
from pathlib import Path
def peak(): return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
tensorize.compile(sys.argv[1])
Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
before, times = peak(), []
for output in sys.argv[4:]:
    start = time.process_time(), time.perf_counter()
    model = tensorize.compile(sys.argv[2], shapes=json.loads(sys.argv[3]))
    times.append({"cpu_s": time.process_time() - start[0], "s": time.perf_counter() - start[1]})
    model.save(output)
print(json.dumps({"times": times, "added_mib": peak() - before}))
"""


def transformer(layers: int, width: int = 128, widening: int = 0) -> onnx.ModelProto:
    """Each layer returns its keys, as a decoder does. With `widening`, no two layers are alike."""
    declared = ("float32", (1, "tokens", width))
    graph, x, keys = GraphBuilder("transformer", {"x": declared}), "x", []

    def heads(scope: str, x: str, order: list[int]) -> str:
        parts = graph.node(scope, "Reshape", graph.dense(scope, x, width, width), split)
        return graph.node(scope, "Transpose", parts, perm=order)

    def residual(scope: str, x: str, y: str) -> str:
        scale = graph.weight(f"{scope}.scale", (width,), 0.05, mean=1)
        return graph.node(scope, "LayerNormalization", graph.node(scope, "Add", x, y), scale)

    split = graph.constant("split", [0, 0, HEADS, width // HEADS], "int64")
    joined = graph.constant("joined", [0, 0, width], "int64")
    for at in range(layers):
        keys.append(heads(f"{at}/key", x, [0, 2, 3, 1]))
        scores = graph.node(f"{at}/scores", "MatMul", heads(f"{at}/q", x, [0, 2, 1, 3]), keys[-1])
        shares = graph.node(f"{at}", "Softmax", scores)
        mixed = graph.node(f"{at}", "MatMul", shares, heads(f"{at}/value", x, [0, 2, 1, 3]))
        mixed = graph.node(f"{at}", "Transpose", mixed, perm=[0, 2, 1, 3])
        mixed = graph.dense(
            f"{at}/out", graph.node(f"{at}", "Reshape", mixed, joined), width, width
        )
        x, inner = residual(f"{at}/first", x, mixed), 4 * width + widening * at
        y = graph.node(f"{at}", "Relu", graph.dense(f"{at}/up", x, width, inner))
        x = residual(f"{at}/second", x, graph.dense(f"{at}/down", y, inner, width))
    model = graph.finish("y", declared)
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, keys))
    return model


def save_large(path: Path, layers: int, width: int) -> None:
    """Layer by layer, so that no message holds the weights."""
    graph, x = GraphBuilder("large", {"x": ("float32", (TOKENS, width))}), "x"
    tensors, random = [], np.random.default_rng(0)
    with path.with_suffix(".data").open("wb") as file:
        for at in range(layers):
            place = {"location": Path(file.name).name, "offset": file.tell()}
            ((random.random((width, width), np.float32) - 0.5) * (12 / width) ** 0.5).tofile(file)
            tensor = onnx.TensorProto(name=f"w{at}", dims=(width, width), data_type=1)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (place | {"length": 4 * width**2}).items():
                tensor.external_data.add(key=key, value=str(value))
            tensors.append(tensor)
            x = graph.node(f"{at}", "Tanh", graph.node(f"{at}", "MatMul", x, tensor.name))
    model = graph.finish("y", ("float32", (TOKENS, width)))
    model.graph.initializer.extend(tensors)
    path.write_bytes(model.SerializeToString())


def _child(arguments: Sequence[Any], cache: Path | None) -> tuple[str, dict[str, float]]:
    settings = {SWITCH: "0", "XDG_CACHE_HOME": str(cache)} if cache else {SWITCH: "1"}
    before, start = sum(os.times()[2:4]), time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    text = subprocess.check_output(command, text=True, env=os.environ | settings)
    return text, {"cpu_s": sum(os.times()[2:4]) - before, "s": time.perf_counter() - start}


def _in_python(folder: Path, path: Path, shapes: Any, cache: Path | None = None) -> dict[str, Any]:
    onnx.save(transformer(1, 16), small := folder / "small.onnx")
    outputs = [folder / "out.tzm"] * (2 if cache else 1)
    text, _ = _child(["-c", IN_PYTHON, small, path, json.dumps(shapes), *outputs], cache)
    return dict(json.loads(text))


def _layers(folder: Path) -> list[dict[str, Any]]:
    rows = []
    for kind, counts, widening, shapes in (
        ("alike", (10, 100), 0, {"tokens": TOKENS}),
        ("alike, varying length", (10, 100), 0, {}),
        ("all different", (2, 20), 16, {"tokens": TOKENS}),
    ):
        for layers in counts:
            onnx.save(transformer(layers, widening=widening), path := folder / "layers.onnx")
            found = _in_python(folder, path, shapes)
            size = {"model_mib": path.stat().st_size / 2**20, "added_mib": found["added_mib"]}
            rows.append({"kind": kind, "layers": layers, **size, **found["times"][0]})
    return rows


def _large(folder: Path) -> dict[str, Any]:
    save_large(path := folder / "large.onnx", 36, 4096)
    found = _in_python(folder, path, {})
    model = tensorize.load(folder / "out.tzm")
    inputs = made_up_inputs(model.inputs)
    got = model.run(inputs)["y"]
    (want,) = onnxruntime_session(path).run(None, inputs)
    return {
        "model_mib": path.with_suffix(".data").stat().st_size / 2**20,
        "added_mib": found["added_mib"],
        **found["times"][0],
        "error_against_onnxruntime": error_of(got, want),
    }


def model_file(name: str, folder: Path) -> Path:
    """A model of the catalog that has no file of its own is saved in the folder."""
    entry: Any = catalog.entries()[name]
    if isinstance(model := entry.build(), Path):
        return model
    onnx.save(model, path := folder / f"{name}.onnx")
    return path


def _again(folder: Path, name: str) -> dict[str, Any]:
    entry: Any = catalog.entries()[name]
    path, shapes = model_file(name, folder), dict(entry.default_sizes)
    command = ["-m", "tensorize", "compile", path, "-o", folder / "again.tzm"]
    command += [f"--shape={key}={size}" for key, size in shapes.items()]
    return {
        "model": name,
        "command": [_child(command, folder / "one")[1] for _ in range(2)],
        "python": _in_python(folder, path, shapes, folder / "another")["times"],
    }


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    parts: dict[str, Callable[[Path], Any]] = {
        "layers": _layers,
        "large": _large,
        "again": lambda folder: [_again(folder, x) for x in arguments.model or ["minilm"]],
    }
    return {part: parts[part](arguments.scratch) for part in arguments.part or PARTS}


if __name__ == "__main__":
    flags = driver.parser(__doc__, timing_flags=False)
    flags.add_argument("--part", choices=PARTS, action="append", help="default: all")
    flags.add_argument("--model", action="append", help="for `again`; default: minilm")
    driver.drive("scale", flags, measure)
