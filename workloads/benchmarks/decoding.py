"""Greedy decoding with a key-value cache, beside ONNX Runtime: the tokens, and their rate."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import tensorize
from tensorize.frontend.load import load_workload
from tensorize.measure.peers import onnxruntime_session
from tensorize.measure.timing import wait_until_quiet
from tensorize.runtime.model import Model
from tensorize.workloads.benchmarks import driver

Run = Callable[[dict[str, np.ndarray]], Mapping[str, np.ndarray]]
_PROMPT = {"batch_size": 1, "sequence_length": "1..", "past_sequence_length": 0}
_STEP = {"batch_size": 1, "sequence_length": 1, "past_sequence_length": "1.."}
_TOKENS_IN_A_TURN = 8


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    runs = []
    loaded = [load_workload(arguments.model, shapes=shapes) for shapes in (_PROMPT, _STEP)]
    for threads in driver.thread_counts(arguments):
        first, step = (tensorize.compile(x, db=arguments.db, threads=threads) for x in loaded)
        session = onnxruntime_session(loaded[0].onnx_model, threads=threads)
        for length in arguments.prompt or (16, 512):
            figures = _race(first, step, session, length, arguments.tokens)
            runs.append({"threads": threads, "prompt": length, **figures})
    return {"model": arguments.model, "tokens": arguments.tokens, "runs": runs}


def _race(first: Model, step: Model, session: Any, length: int, count: int) -> dict[str, Any]:
    names = [x.name for x in first.outputs]
    cache = {x.name: np.empty(x.shape, x.dtype) for x in first.inputs if x.name.startswith("past")}
    prompt = np.random.default_rng(0).integers(0, first.outputs[0].shape[-1], length).tolist()

    def peer(inputs: dict[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        return dict(zip(names, session.run(names, inputs), strict=True))

    # One thread's own clock stops while other processes have the core.
    clock = time.thread_time if step.threads == 1 else time.perf_counter
    streams = {
        "tensorize": _greedy(first.run, step.run, prompt, cache),
        "onnxruntime": _greedy(peer, peer, prompt, cache),
    }
    tokens = {name: [next(stream)] for name, stream in streams.items()}
    seconds: dict[str, list[float]] = {name: [] for name in streams}
    for done in range(0, count, _TOKENS_IN_A_TURN):
        for name, stream in streams.items():
            wait_until_quiet(1)
            for _ in range(min(_TOKENS_IN_A_TURN, count - done)):
                start = clock()
                tokens[name].append(next(stream))
                seconds[name].append(clock() - start)
    rates = {name: 1 / statistics.median(x) for name, x in seconds.items()}
    return {
        "same_tokens": tokens["tensorize"] == tokens["onnxruntime"],
        "distinct_tokens": len(set(tokens["onnxruntime"])),
        "tokens_per_second": rates,
        "speed": rates["tensorize"] / rates["onnxruntime"],
    }


def _greedy(run: Run, step: Run, tokens: list[int], cache: dict[str, np.ndarray]) -> Iterator[int]:
    past = 0
    while True:
        total = past + len(tokens)
        inputs = {
            "input_ids": np.array([tokens], np.int64),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(past, total, dtype=np.int64)[None],
        }
        outputs = run(inputs | cache)
        cache = {name: outputs[name.replace("past_key_values", "present")] for name in cache}
        run, tokens, past = step, [int(outputs["logits"][0, -1].argmax())], total
        yield tokens[0]


if __name__ == "__main__":
    flags = driver.parser(__doc__)
    flags.add_argument(
        "model", nargs="?", default="distilgpt2", help="with inputs named as its are"
    )
    flags.add_argument("--prompt", type=int, action="append", help="tokens; default: 16 and 512")
    flags.add_argument("--tokens", type=int, default=64, help="how many steps to time")
    driver.drive("decoding", flags, measure)
