"""A language model's prompts and steps, beside ONNX Runtime's generation library and llama.cpp."""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import tensorize
from tensorize.decoding.decoder import Decoder
from tensorize.frontend.folder import POSITION, read_folder
from tensorize.measure.decoders import PROMPT_TOKENS, Reference, both_logits, sample_tokens
from tensorize.measure.peaks import PeakMeter
from tensorize.measure.timing import wait_until_quiet
from tensorize.reuse.store import SWITCH
from tensorize.runtime.model import artifact_of
from tensorize.sizes import symbols_in, value_of
from tensorize.workloads.benchmarks import driver

STEPS, OURS = 32, "tensorize"
# From the prompt's tokens and then the steps', to the seconds of the prompt and of a step.
Engine = Callable[[list[int]], tuple[float, float]]


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    peers = {"onnxruntime-genai": metadata.version("onnxruntime-genai")}
    models = [_model(Path(folder), Path(gguf), arguments) for folder, gguf in arguments.model]
    return {"peers": peers, "steps": STEPS, "rounds": arguments.rounds, "models": models}


def _model(folder: Path, gguf: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    os.environ[SWITCH] = "1"
    artifact, started = arguments.scratch / "model.tzm", time.perf_counter()
    driver.answer(
        "compile", str(folder), "-o", str(artifact), "--db", str(driver.database(arguments))
    )
    figures: dict[str, Any] = {
        "model": folder.name,
        "compile_seconds": time.perf_counter() - started,
        "artifact_bytes": artifact.stat().st_size,
        "onnx_bytes": sum(x.stat().st_size for x in folder.glob("*.onnx*")),
        "gguf_bytes": gguf.stat().st_size,
        "first_token_seconds": statistics.median(_first_token(artifact) for _ in range(5)),
        "runs": [],
    }
    for threads in driver.thread_counts(arguments):
        decoder = tensorize.decoder(artifact, threads=threads)
        engines: dict[str, Engine] = {
            OURS: functools.partial(_ours, decoder),
            "onnxruntime-genai": _genai(folder, threads),
            **{
                f"llama.cpp -fa {x}": functools.partial(
                    _llama, arguments.llama_bench, gguf, threads, x
                )
                for x in (0, 1)
            },
        }
        for length in PROMPT_TOKENS:
            figures["runs"].append(_race(decoder, engines, length, arguments.rounds))
    ours, theirs = (
        np.array([*x.values()]) for x in both_logits(decoder, Reference(read_folder(folder)))
    )
    figures["logits_error_over_deviation"] = float(np.std(ours - theirs) / np.std(theirs))
    return figures | _memory(artifact, decoder)


def _first_token(artifact: Path) -> float:
    command = [sys.executable, "-m", "tensorize", "generate", str(artifact), "--max-tokens", "1"]
    started = time.perf_counter()
    with subprocess.Popen([*command, "--prompt", "Once upon a"], stdout=subprocess.PIPE) as process:
        assert process.stdout and process.stdout.read(1)
        return time.perf_counter() - started


def _memory(artifact: Path, decoder: Decoder) -> dict[str, int]:
    """Of the command, after the longest prompt."""
    peak, text = [0], decoder.decode(sample_tokens(decoder, PROMPT_TOKENS[-1]))

    def watch(process: subprocess.Popen[bytes]) -> None:
        while process.poll() is None:
            peak.append(psutil.Process(process.pid).memory_info().rss)
            time.sleep(0.005)

    made = driver.answer(
        "generate", str(artifact), "--prompt", text, "--max-tokens", "32", wait=watch
    )
    used = artifact_of(decoder.model).weights.size + _cache_bytes(
        decoder, made["prompt_tokens"] + 32
    )
    return {"resident_bytes": max(peak), "resident_beyond_weights_and_cache": max(peak) - used}


def _cache_bytes(decoder: Decoder, tokens: int) -> int:
    sizes = {x.at: x.nbytes for x in artifact_of(decoder.model).plan.places if x.region == "state"}
    values = {x: tokens * (x.name == POSITION) for x in symbols_in(sizes.values())}
    return sum(value_of(n, values) for n in sizes.values())


def _race(decoder: Decoder, engines: dict[str, Engine], length: int, rounds: int) -> dict[str, Any]:
    tokens, threads = sample_tokens(decoder, length + STEPS), decoder.model.threads
    nbytes = artifact_of(decoder.model).weights.size + _cache_bytes(decoder, length + STEPS // 2)
    meter, names = PeakMeter([], threads, nbytes), list(engines)
    seconds: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            wait_until_quiet(2)
            seconds[name].append(engines[name](tokens))
            for _ in range(3 * (name == OURS)):
                wait_until_quiet(2)
                meter.sample()
    medians = {name: np.median(x, axis=0) for name, x in seconds.items()}
    speeds = np.min([x for name, x in medians.items() if name != OURS], axis=0) / medians[OURS]
    bandwidth = meter.peaks().bandwidth_for(nbytes)
    return {
        "threads": threads,
        "prompt": length,
        "prompt_tokens_per_s": {name: length / x[0] for name, x in medians.items()},
        "tokens_per_s": {name: 1 / x[1] for name, x in medians.items()},
        "speed": dict(zip(("prompt", "steps"), speeds.tolist(), strict=True)),
        "step_bytes": nbytes,
        "bandwidth_gb_per_s": bandwidth / 1e9,
        "share_of_bandwidth": nbytes / medians[OURS][1] / bandwidth,
    }


def _timed(feed: Callable[[Sequence[int]], object], tokens: list[int]) -> tuple[float, float]:
    marks = [time.perf_counter()]
    for new in tokens[:-STEPS], *([x] for x in tokens[-STEPS:]):
        feed(new)
        marks.append(time.perf_counter())
    return marks[1] - marks[0], (marks[-1] - marks[1]) / STEPS


def _ours(decoder: Decoder, tokens: list[int]) -> tuple[float, float]:
    decoder.start().feed(tokens[:16])  # as llama-bench warms up
    return _timed(decoder.start().feed, tokens)


def _genai(folder: Path, threads: int) -> Engine:
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    config.overlay(
        json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}})
    )
    model = genai.Model(config)

    def run(tokens: list[int]) -> tuple[float, float]:
        options = genai.GeneratorParams(model)
        options.set_search_options(max_length=len(tokens) + 1)
        genai.Generator(model, options).append_tokens(tokens[:16])
        return _timed(genai.Generator(model, options).append_tokens, tokens)

    return run


def _llama(
    program: str, gguf: Path, threads: int, flash: int, tokens: list[int]
) -> tuple[float, float]:
    """It makes up its own tokens."""
    length = len(tokens) - STEPS

    def seconds(*counts: int) -> float:
        flags = [x for pair in zip(("-p", "-n", "-d"), counts, strict=True) for x in pair]
        command = [program, "-m", gguf, "-t", threads, "-fa", flash, "-r", 1, "-o", "json", *flags]
        done = subprocess.run(list(map(str, command)), capture_output=True, check=True)
        return float(json.loads(done.stdout)[0]["avg_ns"]) / 1e9

    return seconds(length, 0, 0), seconds(0, STEPS, length) / STEPS


if __name__ == "__main__":
    flags = driver.parser(__doc__)
    flags.add_argument(
        "--model",
        nargs=2,
        action="append",
        required=True,
        metavar=("FOLDER", "GGUF"),
        help="as onnxruntime-genai's builder writes it with -p int4, and the same as Q4_0",
    )
    flags.add_argument("--llama-bench", default="llama-bench", help="built for this processor")
    flags.add_argument("--rounds", type=int, default=5)
    driver.drive("decoding", flags, measure)
