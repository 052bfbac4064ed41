"""The time that the command `tensorize check` takes, on a deep transformer and other models."""

import argparse
import itertools
import os
import time
from typing import Any

import onnx

from tensorize.workloads.benchmarks import driver
from tensorize.workloads.builder import GraphBuilder

_TOKENS, _WIDTH, _HEAD = 64, 64, 8
_NODES_PER_LAYER = 31


def transformer(nodes: int, alike: bool) -> onnx.ModelProto:
    """At least so many nodes, of which none folds away. Unless `alike`, no two layers are."""
    graph = GraphBuilder("deep", {"x": ("float32", (1, _TOKENS, _WIDTH))})
    x = "x"
    for number in range(-(-nodes // _NODES_PER_LAYER)):
        x = _layer(graph, f"layer.{number}", x, 4 if alike else 2 + number)
    return graph.finish("y", ("float32", (1, _TOKENS, _WIDTH)))


def _layer(graph: GraphBuilder, scope: str, x: str, heads: int) -> str:
    numbers, inner = itertools.count(), heads * _HEAD

    def node(operator: str, *inputs: str, **attributes: Any) -> str:
        return graph.node(f"{scope}/{next(numbers)}", operator, *inputs, **attributes)

    def constant(value: Any, dtype: str = "float32") -> str:
        return graph.constant(f"{scope}.{next(numbers)}", value, dtype)

    def weight(*shape: int) -> str:
        return graph.weight(f"{scope}.{next(numbers)}", shape, shape[0] ** -0.5)

    def dense(value: str, inputs: int, outputs: int) -> str:
        return node("Add", node("MatMul", value, weight(inputs, outputs)), weight(outputs))

    def split(order: list[int]) -> str:
        shape = constant([1, _TOKENS, heads, _HEAD], "int64")
        return node("Transpose", node("Reshape", dense(x, _WIDTH, inner), shape), perm=order)

    def normalized(value: str, residual: str) -> str:
        total = node("Add", value, residual)
        return node("LayerNormalization", total, weight(_WIDTH), weight(_WIDTH))

    scores = node("MatMul", split([0, 2, 1, 3]), split([0, 2, 3, 1]))
    shares = node("Softmax", node("Mul", scores, constant(_HEAD**-0.5)), axis=-1)
    context = node("Transpose", node("MatMul", shares, split([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    merged = node("Reshape", context, constant([1, _TOKENS, inner], "int64"))
    y = normalized(dense(merged, inner, _WIDTH), x)
    wide = dense(y, _WIDTH, 2 * inner)
    return normalized(
        dense(node("Relu", node("Mul", wide, node("Sigmoid", wide))), 2 * inner, _WIDTH), y
    )


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        "runs": [_deep(arguments, alike) for alike in (True, False)],
        "workloads": {os.path.basename(x): _timed(x, ["host"]) for x in arguments.workloads},
    }


def _deep(arguments: argparse.Namespace, alike: bool) -> dict[str, Any]:
    onnx.save(model := transformer(arguments.nodes, alike), path := arguments.scratch / "deep.onnx")
    # In float32 no block matches on the default chip, so `check` also tries each precision.
    times = _timed(str(path), arguments.target or ["cuda:sm_80"])
    return {"nodes": len(model.graph.node), "layers": "alike" if alike else "all different"} | times


def _timed(workload: str, targets: list[str]) -> dict[str, Any]:
    wall, processor = time.perf_counter(), sum(os.times()[2:4])  # those of child processes
    report = driver.answer("check", workload, *(f"--target={target}" for target in targets))
    wall, processor = time.perf_counter() - wall, sum(os.times()[2:4]) - processor
    blocks = len(report["targets"][0]["blocks"])
    return {"blocks": blocks, "seconds": wall, "cpu_seconds": processor}


if __name__ == "__main__":
    flags = driver.parser(__doc__, timing_flags=False)
    flags.add_argument("workloads", nargs="*", help="further ones, which are checked for the host")
    flags.add_argument("--nodes", type=int, default=5000, help="default: 5000")
    flags.add_argument("--target", action="append", help="repeatable; default: cuda:sm_80")
    driver.drive("check", flags, measure)
