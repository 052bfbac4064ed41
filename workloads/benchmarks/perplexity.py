"""Perplexity on a text: of a 4-bit file beside ONNX Runtime, and of `--weights` beside Q4_0.

As in llama-perplexity, the text is cut into pieces of 512 tokens, whose second halves count.
"""

import argparse
import hashlib
import re
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_softmax

import tensorize
from tensorize.decoding.decoder import Decoder
from tensorize.frontend.folder import read_folder
from tensorize.measure.decoders import Reference
from tensorize.workloads.benchmarks import driver

PIECE, FIRST = 512, 257


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    content, quantised = arguments.text.read_bytes(), tensorize.decoder(arguments.quantised)
    tokens = quantised.encode(content.decode())
    pieces = np.reshape(tokens[: min(len(tokens) // PIECE, arguments.pieces) * PIECE], (-1, PIECE))

    def perplexity(logits: Callable[[list[int]], Any]) -> float:
        rows = (log_softmax(np.array(list(logits(x[:-1].tolist())), "float64"), 1) for x in pieces)
        chosen = [x[np.arange(len(x)), y[FIRST:]] for x, y in zip(rows, pieces, strict=True)]
        return float(np.exp(-np.mean(chosen)))

    def ours(decoder: Decoder) -> float:
        return perplexity(lambda piece: _by_steps(decoder, piece))

    peer = Reference(read_folder(arguments.quantised))
    same_file = {
        "tensorize": ours(quantised),
        "onnxruntime": perplexity(lambda piece: peer.after(piece)[0][0, FIRST - 1 :]),
    }
    asked: dict[str, dict[str, Any]] = {
        "float32": {},
        "--weights int8": {"weights": "int8"},
        "--weights int4": {"weights": "int4"},
        "--weights int4 --precision int8": {"weights": "int4", "precision": "int8"},
    }
    own = {name: ours(tensorize.decoder(arguments.floats, **x)) for name, x in asked.items()}
    theirs = {
        name: _llama(arguments, gguf, len(pieces))
        for name, gguf in zip(("float32", "Q4_0"), arguments.gguf, strict=True)
    }
    return {
        "text": {"name": arguments.text.name, "sha256": hashlib.sha256(content).hexdigest()},
        "tokens_counted": len(pieces) * (PIECE - FIRST),
        "the_same_file": same_file,
        "tensorize": own,
        "llama.cpp": theirs,
    }


def _by_steps(decoder: Decoder, piece: list[int]) -> Iterator[np.ndarray]:
    sequence = decoder.start()
    yield sequence.feed(piece[:FIRST])
    yield from (sequence.feed([token]) for token in piece[FIRST:])


def _llama(arguments: argparse.Namespace, gguf: str, pieces: int) -> float:
    flags = ["-m", gguf, "-f", arguments.text, "-c", PIECE, "-b", PIECE, "--chunks", pieces]
    command = list(map(str, [arguments.llama_perplexity, *flags]))
    said = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True)
    return float(re.findall(rb"PPL = ([\d.]+)", said.stdout)[-1])


if __name__ == "__main__":
    flags = driver.parser(__doc__, timing_flags=False)
    flags.add_argument("text", type=Path)
    flags.add_argument("floats", type=Path, help="a model's folder, in float32")
    flags.add_argument("quantised", type=Path, help="the same, as its exporter quantises it")
    flags.add_argument("--gguf", nargs=2, required=True, help="the same, in float32 and as Q4_0")
    flags.add_argument("--llama-perplexity", default="llama-perplexity")
    flags.add_argument("--pieces", type=int, default=12, help="the most that count")
    driver.drive("perplexity", flags, measure)
