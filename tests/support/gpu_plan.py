"""A launch plan of two hand-written kernels, with weights, an arena and a guard, for any GPU."""

import dataclasses
import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tensorize.runtime.artifact import Artifact, Plan
from tensorize.runtime.steps import Guard, Place, Step
from tensorize.sizes.tensors import TensorSpec
from tensorize.targets.cuda import tools

CUDA_SOURCE = r"""
extern "C" __global__ void gather(int* ids, float* table, float* rows, long long* guard) {
  int t = threadIdx.x;
  rows[t] = table[min(max(ids[t], 0), 9)];
  if (t == 0) {
    long long found = -0x7fffffffffffffffll - 1;
    for (int i = 0; i < 32; ++i) if (ids[i] > 9) found = ids[i];
    *guard = found;
  }
}
extern "C" __global__ void add_reversed(float* rows, float* x, float* y) {
  extern __shared__ float far[];
  int t = threadIdx.x;
  far[30000 + t] = rows[t];
  __syncthreads();
  float4 four = ((float4*)x)[blockIdx.x * 8 + t / 4];
  y[blockIdx.x * 32 + t] = far[30031 - t] + ((float*)&four)[t % 4];
}
"""
TABLE = np.arange(10, dtype="float32") * 100


def artifact_for(target, files, shared_bytes=4 * 30032, **facts):
    executor, chip = target.split(":")
    rows, launch = Place("arena", 64, 128), {"file": "k", "block": [32, 1, 1]}
    gather = (Place("input", 0, 128), Place("weights", 64, 40), rows, Place("arena", 0, 8))
    kernels = {
        "gather": launch | {"grid": [1, 1, 1], "shared_bytes": 0},
        "add_reversed": launch | {"grid": [2, 1, 1], "shared_bytes": shared_bytes},
    }
    plan = Plan(
        target=target,
        executor=executor,
        inputs=(TensorSpec("ids", (32,), "int32"), TensorSpec("x", (2, 32), "float32")),
        outputs=(TensorSpec("y", (2, 32), "float32"),),
        arena_bytes=192,
        steps=(
            Step("gather", gather, "embed"),
            Step("add_reversed", (rows, Place("input", 1, 256), Place("output", 0, 256)), "add"),
        ),
        guards=(Guard(0, "embed", 10, ("ids",)),),
        instructions=(),
        facts={"chip": chip, "kernels": kernels, **facts},
    )
    return Artifact(plan, np.concatenate([np.zeros(64, "uint8"), TABLE.view("uint8")]), files)


@functools.cache
def cuda_artifact():
    with tempfile.TemporaryDirectory() as name:
        Path(name, "k.cu").write_text(CUDA_SOURCE)
        for kind in ("cubin", "ptx"):
            command = [tools.nvcc().path, f"-{kind}", "-arch=sm_80", "k.cu"]
            subprocess.run(command, cwd=name, check=True)
        return artifact_for("cuda:sm_80", {x.name: x.read_bytes() for x in Path(name).iterdir()})


def example(seed=0):
    rng = np.random.default_rng(seed)
    inputs = {"ids": rng.integers(0, 10, 32, "int32"), "x": rng.random((2, 32), "float32")}
    return inputs, TABLE[inputs["ids"]][::-1] + inputs["x"]


def check(model, seed=0):
    inputs, expected = example(seed)
    np.testing.assert_array_equal(model.run(inputs)["y"], expected)


def with_last_argument_cut(artifact):
    first, last = artifact.plan.steps
    last = last._replace(arguments=(*last.arguments[:2], Place("output", 0, 252)))
    outputs = (TensorSpec("y", (63,), "float32"),)
    plan = dataclasses.replace(artifact.plan, steps=(first, last), outputs=outputs)
    return dataclasses.replace(artifact, plan=plan)
