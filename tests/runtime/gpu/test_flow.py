"""Control flow through drivers: a mock of CUDA's, and PoCL."""

import subprocess
import sys

import numpy as np
from support import flow_models, pocl
from support.flow_models import inputs, model_of
from support.mock_cuda import MockGpu, OnDevice
from support.onnx_graphs import assert_same, by_onnxruntime

import tensorize

SOURCE = model_of(flow_models.nested_bodies, flow_models.selected_rows)


def test_only_counts_and_results_come_back(tmp_path, monkeypatch):
    model = tensorize.compile(SOURCE, "cuda:sm_80")
    MockGpu(tmp_path, monkeypatch).teach(model._artifact.plan.facts, model._artifact.files)
    for sizes in (3, 4), (40, 2), (5, 0):
        assert_same(model.run(inputs(*sizes)).values(), by_onnxruntime(SOURCE, inputs(*sizes)))
    assert model.evidence == "hardware"
    context, copied = model._executor._context, []
    download = context.download
    monkeypatch.setattr(context, "download", lambda *x: (copied.append(x[0].nbytes), download(*x)))
    model.run(inputs(40, 2))
    assert sum(nbytes > 8 for nbytes in copied) == len(model.outputs) < len(copied)


def test_sizes_vary_on_the_callers_stream_with_nothing_but_them_from_the_host(
    tmp_path, monkeypatch
):
    source = model_of(lambda s: [flow_models.layer(s, "x")])
    model = tensorize.compile(source, "cuda:sm_80")
    MockGpu(tmp_path, monkeypatch).teach(model._artifact.plan.facts, model._artifact.files)
    context, sent, runs = model._executor._context, [], []
    upload = context.upload
    monkeypatch.setattr(context, "upload", lambda *x: (sent.append(x[1].nbytes), upload(*x)))
    for rows in (40, 3, 70):
        given = {name: OnDevice(x, (2, 0)) for name, x in inputs(rows, 0).items()}
        out = OnDevice(np.zeros((rows, flow_models.WIDTH), "float32"), (2, 0))
        stream = given["x"].context.stream
        model.run(given, out, stream=stream)
        assert out.streams == given["x"].streams == [stream]
        assert not out.fetched().any()  # the mock's streams wait until they are waited for
        runs.append((given, out, by_onnxruntime(source, inputs(rows, 0))))
    # The earlier ones were waited for when the stream changed.
    given["x"].fetched()
    for _, out, expected in runs:
        assert_same([out.fetched()], expected)
    assert max(sent) <= 8


def test_on_opencl(tmp_path):
    tensorize.compile(SOURCE, "intel:pvc").save(tmp_path / "m.tzm")
    np.savez(tmp_path / "in.npz", **inputs(40, 4))
    command = [sys.executable, "-m", "tensorize", "run", "m.tzm", "--inputs=in.npz"]
    # PoCL's default method crashes on a barrier that only some groups reach.
    settings = pocl.environment(device="cpu") | {"POCL_WORK_GROUP_METHOD": "cbs"}
    subprocess.run([*command, "--outputs=out.npz"], cwd=tmp_path, env=settings, check=True)
    assert_same(np.load(tmp_path / "out.npz").values(), by_onnxruntime(SOURCE, inputs(40, 4)))
