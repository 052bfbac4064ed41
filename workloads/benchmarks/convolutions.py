"""What Winograd's form gains and what it costs in accuracy, layer by layer."""

import argparse
import functools
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

import tensorize
from tensorize.measure.compare import error_of
from tensorize.workloads.benchmarks import driver
from tensorize.workloads.builder import GraphBuilder


class Layer(NamedTuple):
    image: tuple[int, ...]
    channels: int
    filters: int
    window: int = 3
    stride: int = 1
    batch: int = 1


LAYERS = [
    # ResNet's, on which the estimates were fitted.
    *(Layer((56 >> n,) * 2, 64 << n, 64 << n) for n in range(4)),
    Layer((56, 56), 128, 128, stride=2),
    Layer((224, 224), 3, 64, 7, 2),
    # Others.
    Layer((14, 14), 256, 256, batch=8),
    Layer((160, 160), 32, 32),
    Layer((64, 64), 16, 16),
    Layer((80, 80), 32, 64, stride=2),
    Layer((112, 112), 3, 64),
    Layer((96, 96), 64, 3),
    Layer((35, 35), 48, 64, 5),
    Layer((13, 13), 192, 384),
    Layer((1500,), 80, 384),
]


def model_of(layer: Layer) -> onnx.ModelProto:
    """Channels-last at both ends, as a layer is inside a model."""
    rank, size = len(layer.image), layer.window
    graph = GraphBuilder("layer", {"x": ("float32", (layer.batch, *layer.image, layer.channels))})
    shape = (layer.filters, layer.channels, *[size] * rank)
    weight = graph.weight("weight", shape, math.prod(shape[1:]) ** -0.5)
    x = graph.node("in", "Transpose", "x", perm=[0, rank + 1, *range(1, rank + 1)])
    window = {"strides": [layer.stride] * rank, "pads": [size // 2] * 2 * rank}
    y = graph.node("layer", "Conv", x, weight, **window)
    graph.node("out", "Transpose", y, perm=[0, *range(2, rank + 2), 1])
    image = [-(-n // layer.stride) for n in layer.image]
    return graph.finish("y", ("float32", (layer.batch, *image, layer.filters)))


def in_float64(layer: Layer, model: onnx.ModelProto, x: np.ndarray) -> np.ndarray:
    rank, weights = len(layer.image), onnx.numpy_helper.to_array(model.graph.initializer[0])
    padded = np.pad(x.astype("float64"), [(0, 0), *[(layer.window // 2,) * 2] * rank, (0, 0)])
    axes = tuple(range(1, rank + 1))
    windows = np.lib.stride_tricks.sliding_window_view(padded, weights.shape[2:], axes)
    windows = windows[:, *[slice(None, None, layer.stride)] * rank]
    return np.tensordot(windows, np.moveaxis(weights, 0, -1), rank + 1)


def compare(layer: Layer, db: Path, threads: int, seconds: float) -> dict[str, Any]:
    model = model_of(layer)
    shape = (layer.batch, *layer.image, layer.channels)
    inputs = {"x": np.random.default_rng(0).standard_normal(shape, "float32").clip(0)}
    forms = {
        name: tensorize.compile(model, db=db, threads=threads, keep_precision=kept)
        for name, kept in (("default", None), ("as_written", "*"))
    }
    runs = {name: functools.partial(form.run, inputs) for name, form in forms.items()}
    exact, (block,) = in_float64(layer, model, inputs["x"]), tensorize.check(model).blocks
    return layer._asdict() | {
        "threads": threads,
        "rewrite": block.rewrite,
        "macs": block.macs,
        "issued_macs": block.issued_macs,
        "median_ms": driver.median_ms(runs, threads, seconds),
        "error": {name: error_of(run()["y"], exact) for name, run in runs.items()},
    }


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    layers = [
        compare(layer, driver.database(arguments), threads, arguments.seconds)
        for layer in LAYERS[: arguments.first]
        for threads in driver.thread_counts(arguments)
    ]
    return {"layers": layers}


if __name__ == "__main__":
    flags = driver.parser(__doc__)
    flags.add_argument("--first", type=int, help="only so many of the layers")
    flags.add_argument("--seconds", type=float, default=0.2, help="for each form of each layer")
    driver.drive("convolutions", flags, measure)
