"""Models of `transformers` and `torchvision` under torch.compile, beside eager and Inductor."""

import argparse
import copy
import functools
import json
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch
from torch._dynamo.utils import counters

from tensorize.measure.timing import interleave
from tensorize.reuse.store import SWITCH
from tensorize.workloads.benchmarks import driver

TOKENS, SIDE, OURS = 128, 224, "tensorize"
Example = tuple[torch.nn.Module, dict[str, Any]]


def _text(name: str, kind: str = "AutoModel", **settings: Any) -> Example:
    import transformers

    module = getattr(transformers, kind).from_pretrained(name, **settings)
    tokens = torch.randint(1000, 20000, (1, TOKENS))
    return module, {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def _image(name: str) -> Example:
    import transformers

    module = transformers.AutoModel.from_pretrained(name)
    return module, {"pixel_values": torch.randn(1, 3, SIDE, SIDE)}


def _vision(name: str) -> Example:
    """With random weights, and the statistics of a batch, so that no layer's results fade."""
    import torchvision

    module = torchvision.models.get_model(name)
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    module(torch.randn(4, 3, SIDE, SIDE))
    return module, {"x": torch.randn(1, 3, SIDE, SIDE)}


_decoder = functools.partial(_text, kind="AutoModelForCausalLM", use_cache=False)
MODELS: dict[str, Callable[[], Example]] = {
    "minilm": lambda: _text("sentence-transformers/all-MiniLM-L6-v2"),
    "bert-base": lambda: _text("google-bert/bert-base-uncased"),
    "distilbert": lambda: _text("distilbert/distilbert-base-uncased"),
    "vit-base": lambda: _image("google/vit-base-patch16-224"),
    "dinov2-small": lambda: _image("facebook/dinov2-small"),
    "resnet50": lambda: _vision("resnet50"),
    "mobilenet_v3_large": lambda: _vision("mobilenet_v3_large"),
    "distilgpt2": lambda: _decoder("distilbert/distilgpt2"),
    "smollm2-135m": lambda: _decoder("HuggingFaceTB/SmolLM2-135M-Instruct"),
}
_BACKENDS: dict[str, dict[str, Any]] = {
    OURS: {"backend": OURS},
    "inductor": {"options": {"freezing": True}},
}


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    """Each model has a process of its own, and caches that are empty."""
    if arguments.alone:
        return _model(arguments.model[0], arguments)
    models = []
    for name in arguments.model or MODELS:
        command = [sys.executable, "-m", __spec__.name, "--alone", "--model", name]
        command += ["--seconds", str(arguments.seconds)]
        record = json.loads(subprocess.check_output(command))
        models.append({key: record[key] for key in record.keys() - driver.recorded("", {}).keys()})
        print(name, models[-1], file=sys.stderr)
    speeds = [x["speed"] for x in models]
    return {
        "peers": {x: metadata.version(x) for x in ("torch", "transformers", "torchvision")},
        "geometric_mean": statistics.geometric_mean(speeds),
        "models": [dict(sorted(x.items())) for x in models],
    }


@torch.no_grad()
def _model(name: str, arguments: argparse.Namespace) -> dict[str, Any]:
    os.environ |= {SWITCH: "1", "TORCHINDUCTOR_CACHE_DIR": str(arguments.scratch)}
    os.environ["TENSORIZE_DB"] = str(driver.database(arguments))
    warnings.filterwarnings("error", ".* in PyTorch")
    torch.manual_seed(0)
    module, inputs = MODELS[name]()
    engines = {"eager": functools.partial(module.eval(), **inputs)}
    expected, first_seconds, errors = _first(engines["eager"]()), {}, {}
    for backend, options in _BACKENDS.items():  # ours also pays for importing Dynamo
        own = module if backend == OURS else copy.deepcopy(module)
        started = time.perf_counter()
        engines[backend] = functools.partial(
            torch.compile(own, fullgraph=True, **options), **inputs
        )
        result = _first(engines[backend]())
        first_seconds[backend] = time.perf_counter() - started
        errors[backend] = float((result - expected).abs().max() / expected.std())
    samples = interleave(engines, arguments.seconds).samples
    medians = {engine: 1e3 * statistics.median(x) for engine, x in samples.items()}
    return {
        "model": name,
        "threads": torch.get_num_threads(),
        "graphs": counters["stats"]["unique_graphs"] // len(_BACKENDS),
        "median_ms": medians,
        "speed": min(x for engine, x in medians.items() if engine != OURS) / medians[OURS],
        "first_call_seconds": first_seconds,
        "largest_error_over_deviation": errors,
    }


def _first(result: Any) -> torch.Tensor:
    return result if isinstance(result, torch.Tensor) else result[0]


if __name__ == "__main__":
    flags = driver.parser(__doc__, timing_flags=False)
    flags.add_argument("--model", choices=MODELS, action="append", help="default: all")
    flags.add_argument("--seconds", type=float, default=2, help="for each engine")
    flags.add_argument("--alone", action="store_true", help=argparse.SUPPRESS)
    driver.drive("pytorch", flags, measure)
