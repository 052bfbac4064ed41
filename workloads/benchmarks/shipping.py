"""An export from C beside the same artifact from Python, and the time from Python's start."""

import argparse
import functools
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import tensorize
from tensorize.measure.timing import wait_until_quiet
from tensorize.support import host
from tensorize.workloads import catalog
from tensorize.workloads.benchmarks import driver

LENGTHS, RUNS, STEPS, PROMPT = (16, 128), 21, 64, "The capital of France is"
_INPUTS = (
    "{x: np.ones((1, 16), 'int64') for x in ('input_ids', 'attention_mask', 'token_type_ids')}"
)
_STARTS = {
    "tensorize": f"import tensorize; tensorize.load(sys.argv[1]).run({_INPUTS})",
    "onnxruntime": f"import onnxruntime as x; x.InferenceSession(sys.argv[2]).run(None, {_INPUTS})",
}


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    scratch, db = arguments.scratch, driver.database(arguments)
    tiny = tensorize.export(tensorize.compile("mk,kn->mn", sizes="m=8,n=8,k=8"), scratch / "tiny")
    source = catalog.entries()["minilm-published"].build()  # type: ignore[union-attr]
    if not isinstance(source, Path):
        onnx.save(source, source := scratch / "minilm.onnx")
    tensorize.compile(source, db=db).save(artifact := scratch / "minilm.tzm")
    encoder, decoder = tensorize.load(artifact), tensorize.decoder(arguments.decoder, db=db)
    encode, generate = _built(encoder, "encode", arguments), _built(decoder, "generate", arguments)
    prompt = decoder.encode(PROMPT)
    rounds = {
        **{
            f"minilm_{n}_tokens_ms": {
                "c": functools.partial(_figure, r"in ([\d.]+) ms", *encode, n),
                "python": functools.partial(_encode, encoder, n),
            }
            for n in LENGTHS
        },
        "decoder_tokens_per_s": {
            "c": functools.partial(_figure, r"([\d.]+) tokens a second", *generate, STEPS, *prompt),
            "python": functools.partial(_generate, decoder),
        },
        "start_to_first_result_seconds": {
            name: functools.partial(_start, code, artifact, source)
            for name, code in _STARTS.items()
        },
    }
    figures = {name: _in_turns(x, arguments.rounds) for name, x in rounds.items()}
    return {"tiny_export_bytes": sum(x.stat().st_size for x in tiny)} | figures


def _built(model: Any, name: str, arguments: argparse.Namespace) -> tuple[Path, Path]:
    """The example program, and its folder."""
    tensorize.export(model, folder := arguments.scratch / name)
    flags = "-O2", "-I", folder, "-L", folder, "-ltensorize", f"-Wl,-rpath,{folder}"
    host.compile_c("build it", arguments.examples / f"{name}.c", *flags, "-o", folder / name)
    return folder / name, folder


def _in_turns(engines: dict[str, Any], rounds: int) -> dict[str, float]:
    figures: dict[str, list[float]] = {name: [] for name in engines}
    for name in [*engines] * rounds:
        wait_until_quiet(2)
        figures[name].append(engines[name]())
    return {name: statistics.median(x) for name, x in figures.items()}


def _figure(pattern: str, *command: Any) -> float:
    with tempfile.TemporaryFile("w+") as said:  # reading a pipe would take one of its cores
        subprocess.run(list(map(str, command)), stdout=said, stderr=said, check=True)
        said.seek(0)
        return float(re.findall(pattern, said.read())[-1])


def _encode(model: Any, length: int) -> float:
    """As the example does."""
    tokens, seconds = np.arange(length)[None], []
    inputs = {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0}
    for _ in range(RUNS):
        started = time.perf_counter()
        model.run(inputs)
        seconds.append(time.perf_counter() - started)
    return 1e3 * statistics.median(seconds)


def _generate(decoder: Any) -> float:
    "".join(generation := decoder.generate(PROMPT, max_tokens=STEPS))
    return float(generation.tokens_per_s)


def _start(code: str, *paths: Path) -> float:
    command = [sys.executable, "-c", f"import sys, numpy as np; {code}; print(flush=True)", *paths]
    started = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
        assert process.stdout and process.stdout.read(1)
        return time.perf_counter() - started


if __name__ == "__main__":
    flags = driver.parser(__doc__, timing_flags=False)
    flags.add_argument("examples", type=Path, help="the clone's examples/c")
    flags.add_argument("decoder", type=Path, help="a language model's folder")
    flags.add_argument("--rounds", type=int, default=9)
    driver.drive("shipping", flags, measure)
