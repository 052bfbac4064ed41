"""Both executors of CUDA artifacts. The driver is a mock, so nothing here shows what a GPU does."""

import ctypes
import dataclasses
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mock_cuda import MockGpu

from tensorize.errors import MissingToolError, TensorizeError
from tensorize.executors import model_of, start
from tensorize.runtime.artifact import Artifact, Guard, Place, Plan, Step
from tensorize.runtime.cuda import driver
from tensorize.runtime.cuda.context import CudaContext
from tensorize.runtime.gpu import dlpack
from tensorize.targets.cuda import tools
from tensorize.tensors import TensorSpec

SOURCE = r"""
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


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unit")
    (folder / "k.cu").write_text(SOURCE)
    for kind in ("cubin", "ptx"):
        subprocess.run(
            [tools.nvcc().path, f"-{kind}", "-arch=sm_80", "k.cu"], cwd=folder, check=True
        )
    rows, launch = Place("arena", 64, 128), {"file": "k", "block": [32, 1, 1]}
    gather = (Place("input", 0, 128), Place("weights", 64, 40), rows, Place("arena", 0, 8))
    plan = Plan(
        target="cuda:sm_80",
        executor="cuda",
        inputs=(TensorSpec("ids", (32,), "int32"), TensorSpec("x", (2, 32), "float32")),
        outputs=(TensorSpec("y", (2, 32), "float32"),),
        arena_bytes=192,
        steps=(
            Step("gather", gather, "embed"),
            Step("add_reversed", (rows, Place("input", 1, 256), Place("output", 0, 256)), "add"),
        ),
        guards=(Guard(0, "embed", 10, ("ids",)),),
        instructions=(),
        facts={
            "chip": "sm_80",
            "kernels": {
                "gather": launch | {"grid": [1, 1, 1], "shared_bytes": 0},
                "add_reversed": launch | {"grid": [2, 1, 1], "shared_bytes": 4 * 30032},
            },
        },
    )
    weights = np.concatenate([np.zeros(64, "uint8"), TABLE.view("uint8")])
    return Artifact(plan, weights, {path.name: path.read_bytes() for path in folder.iterdir()})


@pytest.fixture
def gpu(artifact, tmp_path, monkeypatch):
    mock = MockGpu(tmp_path, monkeypatch)
    mock.teach(artifact.plan.facts, artifact.files)
    return mock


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


def test_without_a_driver_it_emulates_and_says_so(artifact, monkeypatch):
    monkeypatch.setattr(driver, "LIBRARY", "libabsent.so")
    model = model_of(artifact)
    check(model)
    assert (model.evidence, model.executed) == ("emulated", {})


def test_the_plan_is_captured_once_and_replayed(artifact, gpu):
    graphs, replays, model = gpu.count("graphs"), gpu.count("replays"), model_of(artifact)
    for seed in range(3):
        check(model, seed)
    assert (gpu.count("graphs") - graphs, gpu.count("replays") - replays) == (1, 3)
    assert (model.evidence, model_of(artifact, emulate=True).evidence) == ("hardware", "emulated")


@pytest.mark.parametrize("emulate", [False, True])
def test_an_index_past_its_table_is_named_and_the_model_goes_on(artifact, gpu, emulate):
    model, (inputs, _) = model_of(artifact, emulate=emulate), example()
    inputs["ids"][7] = 12
    with pytest.raises(TensorizeError, match="embed was given the index 12"):
        model.run(inputs)
    check(model)


@pytest.mark.parametrize("emulate", [False, True])
def test_threads_may_share_a_model(artifact, gpu, emulate):
    model = model_of(artifact, emulate=emulate)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: check(model, seed), range(16)))


def test_an_emulated_fault_names_the_node(artifact):
    with pytest.raises(
        TensorizeError, match=r"add_reversed of add at line 17 of k\.cu: write of 4"
    ):
        model_of(with_last_argument_cut(artifact), emulate=True).run(example()[0])


def test_a_fault_on_the_gpu_is_an_error(artifact, gpu):
    try:
        with pytest.raises(TensorizeError, match=r"CUDA_ERROR_ILLEGAL_ADDRESS.*--emulate"):
            model_of(with_last_argument_cut(artifact)).run(example()[0])
    finally:
        gpu.library.mock_reset()


def test_each_step_is_timed_by_the_gpus_clock(artifact, gpu):
    executor = start(artifact)
    # The mock's clock advances by a millisecond for each block.
    assert executor.time_steps(list(example()[0].values()), []) == pytest.approx([1e-3, 2e-3])
    assert executor.device == "Mock GPU"


def test_all_is_given_back(artifact, gpu):
    gc.collect()
    held, model = gpu.count("handles"), model_of(artifact)
    check(model)
    assert gpu.count("handles") > held and gpu.library.mock_context_depth() == 0
    del model
    gc.collect()
    assert gpu.count("handles") == held


def test_memory_dropped_during_a_capture_is_freed_after_it(gpu):
    found = driver.Driver()
    capturing, other = CudaContext(found, found.gpus[0]), CudaContext(found, found.gpus[0])
    with capturing.current():
        gc.collect()
        held, blocks = gpu.count("handles"), [other.allocate(8)]
        capturing.capture(blocks.clear)
    assert gpu.count("handles") == held


@pytest.mark.parametrize("capability, from_ptx", [(80, 0), (87, 0), (90, 1), (120, 1)])
def test_a_newer_generation_compiles_the_ptx(artifact, gpu, capability, from_ptx):
    gpu.set(capability=capability)
    before = gpu.count("ptx_loads")
    check(model_of(artifact))
    assert gpu.count("ptx_loads") - before == from_ptx


@pytest.mark.parametrize(
    "settings, status, message",
    [
        ({"capability": 75}, 2, r"built for sm_80.*is older.*--target cuda:sm_75.*--emulate"),
        ({"capability": 86}, 2, r"shared memory.*--target cuda:sm_86"),
        ({"capability": 90, "old_driver": 1}, 3, r"Upgrade it.*--target cuda:sm_90"),
        ({"memory": 100}, 2, r"OUT_OF_MEMORY.*smaller batch"),
    ],
)
def test_a_gpu_that_cannot_run_it_gives_the_remedy(artifact, gpu, settings, status, message):
    gpu.set(**settings)
    with pytest.raises((TensorizeError, MissingToolError), match=message) as caught:
        check(model_of(artifact))
    assert caught.value.exit_status == status


class OnDevice:
    """NumPy's own DLPack capsule, redirected to a copy on the mock GPU."""

    def __init__(self, array, offset=0, device=(dlpack.CUDA, 0)):
        found = driver.Driver()
        self.array, self.offset, self.device, self.streams = array, offset, device, []
        context = CudaContext(found, found.gpus[0])
        with context.current():
            self.memory = context.allocate(array.nbytes + offset)
            context.upload(self.memory.handle + offset, np.ascontiguousarray(array))
            context.synchronize()

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        capsule = self.array.__dlpack__()
        if self.device[0] != dlpack.CUDA_HOST:
            words = ctypes.cast(
                dlpack._open_capsule(capsule, b"dltensor"), ctypes.POINTER(ctypes.c_uint64)
            )
            words[0], words[5] = self.memory.handle, self.offset
        return capsule


@pytest.mark.parametrize("offset, copies", [(0, 0), (32, 0), (4, 1)])
def test_device_tensors_are_copied_only_if_misaligned(artifact, gpu, offset, copies):
    model, before, alive = model_of(artifact), gpu.count("device_copies"), []
    for seed in range(10):
        inputs, expected = example(seed)
        alive.append(OnDevice(inputs["x"], offset))
        references = sys.getrefcount(inputs["x"])
        np.testing.assert_array_equal(model.run(inputs | {"x": alive[-1]})["y"], expected)
        remaining = sys.getrefcount(inputs["x"])
        assert remaining == references and alive[-1].streams[0] > 2
    assert gpu.count("device_copies") - before == 10 * copies


def test_pinned_host_tensors(artifact, gpu):
    inputs, expected = example()
    inputs["x"] = OnDevice(inputs["x"], device=(dlpack.CUDA_HOST, 0))
    np.testing.assert_array_equal(model_of(artifact).run(inputs)["y"], expected)


@pytest.mark.parametrize(
    "array, device, message",
    [
        (np.zeros((2, 32), "float16"), 0, r"is float16\[2, 32\], and the model takes float32"),
        (np.zeros(64, "float32"), 0, r"is float32\[64\]"),
        (np.zeros((32, 2), "float32").T, 0, "not contiguous"),
        (np.zeros((2, 32), "float32"), 1, "is on GPU 1"),
    ],
)
def test_a_wrong_device_tensor_is_named(artifact, gpu, array, device, message):
    inputs = example()[0] | {"x": OnDevice(array, device=(dlpack.CUDA, device))}
    with pytest.raises(TensorizeError, match=f"'x' .*{message}"):
        model_of(artifact).run(inputs)


def test_running_loads_no_compiler():
    code = (
        "import sys, tensorize.runtime.cuda.executor, tensorize.emulate.simt.executor;"
        "assert not {'tvm', 'tvm_ffi', 'onnx'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
