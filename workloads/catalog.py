"""The workloads that have a name. Nothing is built until it is asked for."""

from __future__ import annotations

import csv
import functools
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorize.workloads.programs import PROGRAMS
from tensorize.workloads.programs import Program as Program

if TYPE_CHECKING:
    import onnx

SUITES = ("gemm20", "deepbench/gemm", "deepbench/conv", "tccg", "programs")

# m, k, n
_GEMM20 = (
    *((64, 64, 64), (256, 256, 256), (512, 512, 512)),
    *((128, 384, 384), (128, 1536, 384), (128, 32, 128)),
    *((3136, 64, 64), (49, 4608, 512), (196, 2304, 256)),
    *((1, 2048, 1000), (2, 768, 768), (8, 1024, 1024), (16, 4096, 1024)),
    *((1024, 1024, 8), (2048, 512, 1), (1024, 8, 1024), (64, 16384, 64)),
    *((97, 101, 103), (509, 521, 523), (17, 333, 19)),
)


@dataclass(frozen=True)
class Einsum:
    equation: str
    sizes: Mapping[str, int]


@dataclass(frozen=True)
class OnnxModel:
    build: Callable[[], onnx.ModelProto | Path]
    # The sizes of symbolic dimensions that the user does not bind.
    default_sizes: Mapping[str, int] = field(default_factory=dict)


@functools.cache
def entries() -> dict[str, Einsum | OnnxModel | Program]:
    """Every single workload, the members of suites included, by name."""
    found: dict[str, Einsum | OnnxModel | Program] = dict(_models())
    for m, k, n in _GEMM20:
        found[f"gemm20/m{m}_n{n}_k{k}"] = Einsum("mk,kn->mn", {"m": m, "n": n, "k": k})
    for row in _table("deepbench_gemm.csv"):
        # DeepBench's matrices are column-major; this is the same memory in row-major terms.
        found["deepbench/gemm/m{m}_n{n}_k{k}".format(**row)] = Einsum("km,nk->nm", row)
    for row in _table("deepbench_conv.csv"):
        name = (
            "deepbench/conv/n{batch}_c{in_channels}_{height}x{width}_f{out_channels}"
            "_k{kernel_h}x{kernel_w}_p{pad_h}x{pad_w}_s{stride_h}x{stride_w}"
        )
        found[name.format(**row)] = OnnxModel(_later("layers", "convolution", **row))
    for line in _rows("tccg.csv"):
        sizes = {name: int(n) for name, n in (x.split("=") for x in line["sizes"].split(","))}
        found[f"tccg/{line['name']}"] = Einsum(line["einsum"], sizes)
    return found | {f"programs/{name}": program for name, program in PROGRAMS.items()}


def _models() -> dict[str, OnnxModel]:
    batch, tokens = {"batch_size": 1}, {"batch_size": 1, "sequence_length": 128}
    found = {
        "resnet50": OnnxModel(_later("resnet", "resnet50"), batch),
        "minilm": OnnxModel(_later("bert", "minilm"), tokens),
        "mobilenet-v2": OnnxModel(_later("mobilenet", "mobilenet_v2"), batch),
    }
    for name, file in ("minilm-published", "model"), ("minilm-int8", "model_quantized"):
        source = name, "Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"
        found[name] = OnnxModel(_later("published", "fetched", *source), tokens)
    for name, repository, kind, sizes in (
        ("bert-base", "google-bert/bert-base-uncased", "text_encoder", tokens),
        ("distilgpt2", "distilbert/distilgpt2", "decoder", tokens | {"past_sequence_length": 0}),
        ("vit-base", "google/vit-base-patch16-224", "classifier", {}),
        ("whisper-tiny-encoder", "openai/whisper-tiny", "speech_encoder", {}),
        ("resnet18", "microsoft/resnet-18", "classifier", {}),
        ("resnet50-published", "microsoft/resnet-50", "classifier", {}),
    ):
        found[name] = OnnxModel(_later("published", "exported", name, repository, kind), sizes)
    for name in ("unet", "detector", "bilstm"):
        found[name] = OnnxModel(_later("varying", name))
    for name, repository, file in (
        ("piper", "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        ("kokoro", "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
        ("kokoro-int8", "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx"),
    ):
        found[name] = OnnxModel(_later("published", "fetched", name, repository, file))
    for name, repository, kind in (
        ("whisper-tiny-decoder", "openai/whisper-tiny", "merged_decoder"),
        ("flan-t5-small-decoder", "google/flan-t5-small", "merged_decoder"),
        ("detr", "facebook/detr-resnet-50", "detector"),
    ):
        found[name] = OnnxModel(_later("published", "exported", name, repository, kind))
    quantized = _later("published", "quantized", "resnet50-int8", found["resnet50-published"].build)
    return found | {"resnet50-int8": OnnxModel(quantized)}


def names() -> list[str]:
    """The models and the suites."""
    return [*(name for name in entries() if "/" not in name), *SUITES]


def members(suite: str) -> list[str]:
    """The full names of a suite's members; none if there is no such suite."""
    suite = suite.lower().removesuffix("/")
    return [name for name in entries() if name.startswith(f"{suite}/")] if suite in SUITES else []


def _later(module: str, function: str, *given: Any, **named: int) -> Callable[[], Any]:
    def build() -> Any:
        builders = importlib.import_module(f"{__package__}.{module}")
        return getattr(builders, function)(*given, **named)

    return build


def _rows(name: str) -> csv.DictReader[str]:
    lines = resources.files(__package__).joinpath(name).read_text().splitlines()
    return csv.DictReader(line for line in lines if not line.startswith("#"))


def _table(name: str) -> list[dict[str, int]]:
    return [{column: int(value) for column, value in row.items()} for row in _rows(name)]
