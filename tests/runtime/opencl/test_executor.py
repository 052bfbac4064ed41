"""The OpenCL executor on PoCL. That is a real driver, and shows nothing about an Intel GPU."""

import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx.parser
import pytest
from support import pocl
from support.c_headers import disagreements
from support.gpu_plan import artifact_for, example

import tensorize
from tensorize.frontend.load import load_workload
from tensorize.measure.compare import compare
from tensorize.measure.inputs import made_up_inputs
from tensorize.measure.reference import reference_answer
from tensorize.runtime.on_gpu import on_hardware
from tensorize.runtime.opencl import describe_devices, devices, driver
from tensorize.support.errors import MissingToolError

SOURCE = b"""
kernel void gather(global int* ids, global float* table, global float* rows, global long* guard) {
  int t = get_local_id(0);
  rows[t] = table[clamp(ids[t], 0, 9)];
  if (t == 0) {
    long found = LONG_MIN;
    for (int i = 0; i < 32; ++i) if (ids[i] > 9) found = ids[i];
    *guard = found;
  }
}
kernel void add_reversed(global float* rows, global float* x, global float* y) {
  local float near[32];
  int t = get_local_id(0);
  near[t] = rows[t];
  barrier(CLK_LOCAL_MEM_FENCE);
  y[get_group_id(0) * 32 + t] = near[LAST - t] + x[get_global_id(0)];
}
"""
OPTIONS = "-cl-intel-256-GRF-per-thread -DLAST=31"
MAX_1550, ARC_A770, ARC_B580 = 0x0BD5, 0x56A0, 0xE20B
PREAMBLE = """
import sys
from concurrent.futures import ThreadPoolExecutor
import numpy as np, tensorize
from tensorize.runtime.artifact import Artifact
from tensorize.runtime.opencl import describe_devices
from tensorize.runtime.on_gpu import on_hardware
artifact, inputs = Artifact.load("m.tzm"), dict(np.load("in.npz"))
"""


def small(files=None):
    return artifact_for("intel:pvc", {"k.cl": SOURCE} | (files or {}), 0, options=OPTIONS)


@pytest.fixture
def python(tmp_path):
    def run(*arguments, files=None, status=0, **settings):
        small(files).save(tmp_path / "m.tzm")
        np.savez(tmp_path / "in.npz", **example()[0])
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=pocl.environment(**settings),
            capture_output=True,
            text=True,
        )
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done

    return run


RUN = ("-m", "tensorize", "run", "m.tzm", "--inputs", "in.npz", "--outputs", "out.npz", "--json")


def assert_right(folder: Path):
    np.testing.assert_array_equal(np.load(folder / "out.npz")["y"], example()[1])


def test_prototypes_and_constants_are_the_headers():
    header = "#define CL_TARGET_OPENCL_VERSION 300\n#include <CL/cl_ext.h>"
    constants = driver.CONSTANTS | driver.STATUSES
    assert disagreements(header, pocl.folder() / "include", driver.PROTOTYPES, constants) == []


def test_a_processor_runs_it_only_if_named_and_is_never_timed(python, tmp_path):
    python("-c", PREAMBLE + "assert on_hardware(artifact) is None")
    assert json.loads(python(*RUN, device="cpu").stdout)["evidence"] == "emulated"
    assert_right(tmp_path)
    python("-m", "tensorize", "bench", "m.tzm", device="0", status=3)


def test_guards_threads_and_no_compiler(python):
    code = """
assert on_hardware(artifact).device.startswith("cpu")
model = tensorize.load("m.tzm")
right = model.run(inputs)["y"]
try:
    model.run(inputs | {"ids": inputs["ids"] + 12})
except tensorize.TensorizeError as error:
    print(error)
def shifted(by):
    return np.allclose(model.run(inputs | {"x": inputs["x"] + by})["y"], right + by)
with ThreadPoolExecutor(4) as pool:
    assert all(pool.map(shifted, range(64)))
assert not {"tvm", "onnx"} & set(sys.modules)
"""
    assert "embed was given the index" in python("-c", PREAMBLE + code, device="0").stdout


@pytest.mark.parametrize(
    "files, made",
    [
        ({}, ["[from source]"]),
        ({"k.bin": b"//\n" + SOURCE, "k.cl": b"unused"}, ["[from binary]"]),
        ({"k.bin": b"\x7fELF\0"}, ["[binary refused]", "[from source]"]),
    ],
)
def test_its_chip_gets_the_binary_or_else_the_source(python, tmp_path, files, made):
    done = python(*RUN, files=files, posing_as=MAX_1550)
    told = [line for line in done.stderr.splitlines() if line.startswith("[")]
    assert told == [*made, f"[options {OPTIONS}]"]
    assert json.loads(done.stdout)["evidence"] == "hardware"
    assert_right(tmp_path)


def test_its_chip_is_described_and_timed_and_another_is_passed_over(python):
    code = """
executor = on_hardware(artifact)
print(describe_devices(), executor and executor.device)
if executor:
    first, second = executor.time_steps(list(inputs.values()), [])
    assert first > 0 and second > 0
"""
    said = [python("-c", PREAMBLE + code, posing_as=x).stdout for x in (MAX_1550, ARC_A770)]
    assert said == ["OpenCL: [0] Mock GPU (pvc) Mock GPU\n", "OpenCL: [0] Mock GPU (dg2) None\n"]


@pytest.mark.parametrize(
    "source, settings, message",
    [
        (SOURCE, {"device": "7"}, "The devices are: [0] cpu"),
        (b"kernel void k() { absent(); }", {"device": "0"}, "undeclared identifier 'absent'"),
        (b"kernel void k() { absent(); }", {"posing_as": MAX_1550}, "Upgrade the driver"),
        (
            b"// intel_sub_group_f16_f16_matrix_mad_k16\n" + SOURCE,
            {"device": "mock", "posing_as": ARC_A770},
            "the matrix instructions of pvc",
        ),
    ],
)
def test_a_device_that_cannot_run_it_gives_the_remedy(python, source, settings, message):
    done = python(*RUN, files={"k.cl": source}, status=3, **settings)
    assert message in " ".join((done.stdout + done.stderr).split())


def test_a_failing_driver_is_an_error_only_if_it_is_intels(python):
    done = python(*RUN, posing_as=MAX_1550, broken_vendor="Intel(R) Corporation", status=3)
    assert "CL_OUT_OF_RESOURCES" in done.stdout + done.stderr
    code = PREAMBLE + "assert on_hardware(artifact) is None"
    python("-c", code, posing_as=MAX_1550, broken_vendor="Another")


@pytest.mark.parametrize("model, is_a_target", [(ARC_A770, True), (0x9A49, False)])
def test_a_gpu_that_the_user_may_not_open(tmp_path, monkeypatch, model, is_a_target):
    (described := tmp_path / "renderD128" / "device").mkdir(parents=True)
    (described / "vendor").write_text("0x8086\n")
    (described / "device").write_text(f"{model:#06x}\n")
    monkeypatch.setattr(devices, "DESCRIPTIONS", tmp_path)
    monkeypatch.setattr(devices, "DEVICE_FILES", tmp_path)
    monkeypatch.delenv(devices.CHOICE, raising=False)
    blind = SimpleNamespace(platforms=list)
    assert devices.list_devices(blind) == []
    monkeypatch.setattr("os.access", lambda *_: False)  # no mode keeps root out
    refusal = pytest.raises(MissingToolError, match=r"may not open .*renderD128.*`render`")
    with refusal if is_a_target else nullcontext():
        devices.list_devices(blind)


def test_one_tensor_over_the_limit_gets_kernels_with_wide_addresses(python, tmp_path):
    files = {"k.bin": b"// built for 32 bits"}
    done = python(*RUN, files=files, posing_as=MAX_1550, allocation_bytes=255)
    assert "[from source]" in done.stderr and "greater-than-4GB" in done.stderr
    assert_right(tmp_path)


def test_weights_and_arena_may_exceed_one_allocation(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        net (float[32, 32] x) => (float[32, 32] y) {
            a = MatMul(x, u)
            b = MatMul(a, v)
            c = MatMul(b, w)
            d = MatMul(c, a)
            y = MatMul(d, b)
        }""")
    x, u, v, w = np.random.default_rng(0).integers(-1, 2, (4, 32, 32)).astype("float32")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (u, v, w), "uvw"))
    compiled = tensorize.compile(model, "intel:bmg")
    compiled.save(tmp_path / "m.tzm")
    np.savez(tmp_path / "in.npz", x=x)
    most = 9000
    assert min(compiled._artifact.weights.size, compiled._artifact.plan.arena_bytes) > most
    environment = pocl.environment(posing_as=ARC_B580, allocation_bytes=most)
    done = subprocess.run(
        [sys.executable, *RUN], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert '"hardware"' in done.stdout and "greater-than-4GB" not in done.stderr, done
    expected = x @ u @ v @ w @ (x @ u) @ (x @ u @ v)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["y"], expected)


def error_on_pocl(workload, folder, **options):
    """The largest error against ONNX Runtime, over the largest value."""
    loaded = load_workload(workload, **options)
    model = tensorize.compile(workload, "intel:pvc", **options)
    model.save(folder / "m.tzm")
    inputs = made_up_inputs(model.inputs)
    np.savez(folder / "in.npz", **inputs)
    code = """
assert on_hardware(artifact).device.startswith("cpu")
np.savez("out.npz", **tensorize.load("m.tzm").run(inputs))
"""
    environment = pocl.environment(device="cpu")
    subprocess.run([sys.executable, "-c", PREAMBLE + code], cwd=folder, env=environment, check=True)
    expected = reference_answer(loaded, inputs).outputs
    return max(x.error for x in compare(dict(np.load(folder / "out.npz")), expected, 1e-4))


def test_a_float32_model(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        net (float[1, 5, 13, 13] x, int64[3] ids) => (float[1, 3, 7, 90] y) {
            c = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, w, b)
            r = Relu(c)
            g = Gather <axis = 1> (r, ids)
            p = MatMul(g, v)
            y = Softmax(p)
        }""")
    random = np.random.default_rng(0)
    for name, shape in {"w": (20, 5, 3, 3), "b": (20,), "v": (7, 90)}.items():
        values = random.standard_normal(shape, "float32") / 4
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    assert error_on_pocl(model, tmp_path) < 1e-5


@pytest.mark.slow
def test_minilm(tmp_path):
    error = error_on_pocl("minilm", tmp_path, shapes={"sequence_length": 32})
    print(f"largest error: {error:.1e}")
    assert error < 1e-4


def test_no_loader(monkeypatch):
    monkeypatch.setattr(driver, "LIBRARY", "libabsent.so")
    monkeypatch.delenv(devices.CHOICE, raising=False)
    assert on_hardware(small()) is None
    with pytest.raises(MissingToolError, match="no OpenCL loader"):
        describe_devices()
    monkeypatch.setenv(devices.CHOICE, "0")
    with pytest.raises(MissingToolError, match="no OpenCL loader"):
        on_hardware(small())


@pytest.mark.parametrize(
    "choice, number", [("", 2), ("1", 1), ("3", 3), ("1100", 3), ("intel", 2), (" CPU ", 0)]
)
def test_choosing_among_devices(monkeypatch, choice, number):
    found = [("cpu 3", None), ("Intel Arc", "dg2"), ("Intel Max 1550", "pvc"), ("Max 1100", "pvc")]
    listed = [
        devices.Device(at, 0, name, "", chip, True, 1) for at, (name, chip) in enumerate(found)
    ]
    monkeypatch.setenv(devices.CHOICE, choice)
    assert devices.choose_device(listed, "pvc").number == number
