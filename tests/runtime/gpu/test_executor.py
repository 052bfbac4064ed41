"""The CUDA and HIP executors. The drivers are mocks, so nothing here shows what a GPU does."""

import ctypes
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.gpu_plan import artifact_for, check, cuda_artifact, example, with_last_argument_cut
from support.mock_cuda import OWN, PINNED, MockGpu, OnDevice
from support.mock_hip import MockAmdGpu

from tensorize.executors import model_of, start
from tensorize.runtime import hip
from tensorize.runtime.cuda import driver
from tensorize.runtime.cuda.context import CudaContext
from tensorize.runtime.on_gpu import on_hardware
from tensorize.support.errors import MissingToolError, TensorizeError

only_cuda, only_rocm = (pytest.mark.parametrize("vendor", [x]) for x in ("cuda", "rocm"))


@pytest.fixture(params=["cuda", "rocm"])
def vendor(request):
    return request.param


@pytest.fixture
def artifact(vendor):
    """The mocks run no machine code, so to the mock HIP a cubin is as good as a code object."""
    if vendor == "cuda":
        return cuda_artifact()
    return artifact_for("rocm:gfx942", {"k.hsaco": cuda_artifact().files["k.cubin"]})


@pytest.fixture
def gpu(vendor, tmp_path, monkeypatch):
    mock = (MockGpu if vendor == "cuda" else MockAmdGpu)(tmp_path, monkeypatch)
    MockGpu.teach(mock, cuda_artifact().plan.facts, cuda_artifact().files)
    return mock


@only_cuda
def test_without_a_driver_it_emulates_and_says_so(artifact, monkeypatch):
    monkeypatch.setattr(driver, "LIBRARY", "libabsent.so")
    model = model_of(artifact)
    check(model)
    assert (model.evidence, model.executed) == ("emulated", {})


@pytest.mark.parametrize(
    "vendor, status, message",
    [
        ("cuda", 802, "cuInit failed with CUDA_ERROR_SYSTEM_NOT_READY.*fabricmanager"),
        ("cuda", 803, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH.*restart"),
        ("cuda", 999, "error 999.*nvidia-smi"),
        ("rocm", 35, "hipErrorInsufficientDriver.*rocminfo"),
    ],
)
def test_a_driver_that_fails_to_start_is_an_error(artifact, gpu, status, message):
    gpu.set(init_error=status)
    with pytest.raises(MissingToolError, match=f"{message}.*--emulate"):
        check(model_of(artifact))


@only_cuda
@pytest.mark.parametrize("status", [100, 34], ids=["no device", "the toolkit's stub"])
def test_a_driver_without_a_gpu_leaves_it_to_the_emulator(artifact, gpu, status):
    gpu.set(init_error=status)
    assert model_of(artifact).evidence == "emulated"


@only_rocm
def test_a_gpu_that_the_user_may_not_open_is_an_error(artifact, gpu, tmp_path, monkeypatch):
    gpu.set(chips="")
    monkeypatch.setattr(hip.driver, "DEVICE_FILE", tmp_path)
    assert on_hardware(artifact) is None
    monkeypatch.setattr("os.access", lambda *_: False)  # no mode keeps root out
    with pytest.raises(MissingToolError, match=r"may not open.*`render`"):
        on_hardware(artifact)


def test_the_plan_is_captured_once_and_replayed(artifact, gpu):
    graphs, replays, model = gpu.count("graphs"), gpu.count("replays"), model_of(artifact)
    for seed in range(3):
        check(model, seed)
    assert (gpu.count("graphs") - graphs, gpu.count("replays") - replays) == (1, 3)
    assert model.evidence == "hardware"


@only_cuda
def test_emulation_can_be_asked_for(artifact, gpu):
    assert model_of(artifact, emulate=True).evidence == "emulated"


@only_rocm
def test_the_gpu_of_its_chip_is_used_and_the_callers_stays_current(artifact, gpu):
    gpu.set(chips="gfx90a gfx1100")
    assert on_hardware(artifact) is None
    gpu.set(chips="gfx90a gfx942")
    check(model_of(artifact))
    assert ctypes.c_int.in_dll(gpu.hip, "mock_last_stream_device").value == 1
    assert hip.Driver().get(ctypes.c_int, "hipGetDevice") == 0


@only_rocm
def test_what_hip_refuses_gives_the_remedy(artifact, gpu):
    with pytest.raises(MissingToolError, match=r"HIP 6\.3 cannot load.*Upgrade ROCm"):
        start(artifact_for("rocm:gfx942", {"k.hsaco": b"\x7fELF" + bytes(8192)}))
    gpu.set(memory=100)
    with pytest.raises(TensorizeError, match=r"hipErrorOutOfMemory.*smaller batch"):
        start(artifact)


@pytest.mark.parametrize("vendor, emulate", [("cuda", False), ("rocm", False), ("cuda", True)])
def test_an_index_past_its_table_is_named_and_the_model_goes_on(artifact, gpu, emulate):
    model, (inputs, _) = model_of(artifact, emulate=emulate), example()
    inputs["ids"][7] = 12
    with pytest.raises(TensorizeError, match="embed was given the index 12"):
        model.run(inputs)
    check(model)


@pytest.mark.parametrize("vendor, emulate", [("cuda", False), ("rocm", False), ("cuda", True)])
def test_threads_may_share_a_model(artifact, gpu, emulate):
    model = model_of(artifact, emulate=emulate)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: check(model, seed), range(16)))


@only_cuda
def test_an_emulated_fault_names_the_node(artifact):
    with pytest.raises(
        TensorizeError, match=r"add_reversed of add at line \d+ of k\.ptx: write of 4"
    ):
        model_of(with_last_argument_cut(artifact), emulate=True).run(example()[0])


def test_a_fault_on_the_gpu_is_an_error(artifact, gpu):
    try:
        with pytest.raises(
            TensorizeError, match=r"(ILLEGAL_ADDRESS|hipErrorIllegalAddress).*--emulate"
        ):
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


@only_cuda
def test_memory_dropped_during_a_capture_is_freed_after_it(gpu):
    found = driver.Driver()
    capturing, other = CudaContext(found, found.gpus[0]), CudaContext(found, found.gpus[0])
    with capturing.current():
        gc.collect()
        held, blocks = gpu.count("handles"), [other.allocate(8)]
        capturing.capture(blocks.clear)
    assert gpu.count("handles") == held


@only_cuda
@pytest.mark.parametrize(
    "capability, no_cubins, from_ptx",
    [(80, 0, 0), (89, 0, 0), (87, 0, 1), (90, 0, 1), (120, 0, 1), (80, 1, 1)],
)
def test_the_ptx_serves_where_the_cubin_does_not(artifact, gpu, capability, no_cubins, from_ptx):
    gpu.set(capability=capability, no_cubins=no_cubins)
    before = gpu.count("ptx_loads")
    check(model_of(artifact))
    assert gpu.count("ptx_loads") - before == from_ptx


@only_cuda
@pytest.mark.parametrize(
    "settings, status, message",
    [
        ({"capability": 75}, 2, r"built for sm_80.*is older.*--target cuda:sm_75.*--emulate"),
        ({"capability": 86}, 2, r"shared memory.*--target cuda:sm_86"),
        ({"capability": 90, "old_driver": 1}, 3, r"Upgrade it.*--target cuda:sm_90"),
        (
            {"driver_version": 11040, "no_cubins": 1, "old_driver": 1},
            3,
            r"11\.4.*need driver 5\d\d",
        ),
        ({"memory": 100}, 2, r"OUT_OF_MEMORY.*smaller batch"),
    ],
)
def test_a_gpu_that_cannot_run_it_gives_the_remedy(artifact, gpu, settings, status, message):
    gpu.set(**settings)
    with pytest.raises((TensorizeError, MissingToolError), match=message) as caught:
        check(model_of(artifact))
    assert caught.value.exit_status == status


@pytest.mark.parametrize("offset, copies", [(0, 0), (32, 0), (4, 1)])
def test_device_tensors_are_copied_only_if_misaligned(vendor, artifact, gpu, offset, copies):
    model, before, alive = model_of(artifact), gpu.count("device_copies"), []
    for seed in range(10):
        inputs, expected = example(seed)
        alive.append(OnDevice(inputs["x"], (OWN[vendor], 0), offset))
        references = sys.getrefcount(inputs["x"])
        np.testing.assert_array_equal(model.run(inputs | {"x": alive[-1]})["y"], expected)
        remaining = sys.getrefcount(inputs["x"])
        assert remaining == references and alive[-1].streams[0] > 2
    assert gpu.count("device_copies") - before == 10 * copies


@pytest.mark.parametrize("offset, copies", [(0, 0), (4, 1)])
def test_an_output_stays_on_the_device(vendor, artifact, gpu, offset, copies):
    model, (inputs, expected) = model_of(artifact), example()
    x, y = (OnDevice(a, (OWN[vendor], 0), n) for a, n in [(inputs["x"], 0), (0 * expected, offset)])
    before = gpu.count("device_copies")
    assert model.run(inputs | {"x": x}, out={"y": y})["y"] is y
    assert gpu.count("device_copies") - before == copies
    np.testing.assert_array_equal(y.fetched(), expected)


def test_an_output_may_be_an_input_on_the_device(vendor, artifact, gpu):
    inputs, expected = example()
    x = OnDevice(inputs["x"], (OWN[vendor], 0))
    model_of(artifact).run(inputs | {"x": x}, out=x)
    np.testing.assert_array_equal(x.fetched(), expected)


def test_pinned_host_tensors(vendor, artifact, gpu):
    inputs, expected = example()
    inputs["x"] = OnDevice(inputs["x"], (PINNED[vendor], 0))
    np.testing.assert_array_equal(model_of(artifact).run(inputs)["y"], expected)


@pytest.mark.parametrize(
    "array, device, message",
    [
        (np.zeros((2, 32), "float16"), 0, r"is float16\[2, 32\], and the model takes float32"),
        (np.zeros(64, "float32"), 0, r"has the shape \[64\]"),
        (np.zeros((32, 2), "float32").T, 0, "not contiguous"),
        (np.zeros((2, 32), "float32"), 1, "is on GPU 1"),
    ],
)
def test_a_wrong_device_tensor_is_named(vendor, artifact, gpu, array, device, message):
    inputs = example()[0] | {"x": OnDevice(array, (OWN[vendor], device))}
    with pytest.raises(TensorizeError, match=f"'x' .*{message}"):
        model_of(artifact).run(inputs)


def test_running_loads_no_compiler():
    code = (
        "import sys, tensorize.executors, tensorize.emulate.simt.cuda;"
        "import tensorize.runtime.hip, tensorize.runtime.opencl;"
        "assert not {'tvm', 'tvm_ffi', 'onnx'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
