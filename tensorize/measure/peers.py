"""Other engines, each called as `Model.run` is: arrays in, and new arrays out."""

import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tensorize.frontend.workload import Arrays, Workload
from tensorize.support import host
from tensorize.support.errors import MissingToolError, TensorizeError, did_you_mean

CUBLAS = "cublas"
# By --precision: OpenVINO's name for the processor's ability, and for the type.
_OPENVINO_TYPES = {"bf16": ("BF16", "bf16"), "fp16": ("FP16", "f16")}


@dataclass(frozen=True)
class Engine:
    version: str
    outputs: Arrays
    # One more run on the same inputs.
    run: Callable[[], object]
    # What its float32 operands are converted to, as --precision names it.
    precision: str = "keep"


def peer_names(against: str | Iterable[str]) -> list[str]:
    """The peers named, once each is known to be installed."""
    listed = against if isinstance(against, str) else ",".join(against)
    names = list(dict.fromkeys(listed.lower().replace(",", " ").split()))
    if CUBLAS in names:
        if len(names) > 1:
            raise TensorizeError(
                "--against: cublas is timed on the GPU's clock, and the others on the host's. "
                "Give it alone."
            )
        return names
    for name in names:
        if name not in _PEERS:
            raise TensorizeError(
                f"--against: there is no engine '{name}'.{did_you_mean(name, [*_PEERS, CUBLAS])} "
                f"Choose from {', '.join([*_PEERS, CUBLAS])}."
            )
        if not importlib.util.find_spec(package := "torch" if name == "inductor" else name):
            raise MissingToolError(f"{package} is not installed. Run: {install_command(package)}")
    return names


def check_can_run(name: str, workload: Workload) -> None:
    if name == CUBLAS:
        return
    of_torch = workload.torch_module, "PyTorch's modules and .pt2 files"
    taken, forms = {
        **dict.fromkeys(("torch", "inductor"), of_torch),
        "numpy": (workload.numpy_peer, "expressions"),
    }.get(name, (workload.onnx_model, "ONNX models and the expressions ONNX can state"))
    if taken is None:
        raise TensorizeError(
            f"{name} cannot run {workload.name}: it takes {forms}. Remove it from --against."
        )


@contextmanager
def start_peer(
    name: str, workload: Workload, inputs: Arrays, threads: int, precision: str = "keep"
) -> Iterator[Engine]:
    """At that precision if it can, and otherwise at the workload's own."""
    with ExitStack() as stack:
        try:
            engine = stack.enter_context(_PEERS[name](workload, inputs, threads, precision))
        except Exception as error:  # engines' errors share no narrower base
            raise TensorizeError(
                f"{name} cannot run {workload.name}: {first_line(error)}. Remove it from --against."
            ) from error
        yield engine


def install_command(package: str) -> str:
    return f"{sys.executable} -m pip install {package}"


def first_line(error: BaseException) -> str:
    """But for those that only say where in an engine's source it was raised."""
    lines = [x for x in str(error).strip().splitlines() if x and not x.endswith(":")]
    return lines[0].rstrip(".")[:300] if lines else type(error).__name__


def onnxruntime_session(model: Any, *, threads: int = 0, as_written: bool = False) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    # Without this, 8-bit products saturate on x86 processors that lack VNNI. It slows the others.
    if as_written or not host.features() & {"avx512vnni", "avxvnni"}:
        options.add_session_config_entry("session.x64quantprecision", "1")
    if as_written:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(_path_or_bytes(model), options, ["CPUExecutionProvider"])


def _path_or_bytes(model: Any) -> str | bytes:
    return str(model) if isinstance(model, Path) else model.SerializeToString()


@contextmanager
def _onnxruntime(
    workload: Workload, inputs: Arrays, threads: int, precision: str
) -> Iterator[Engine]:
    import onnxruntime

    session = onnxruntime_session(workload.onnx_model, threads=threads)
    names = list(workload.outputs)
    run = partial(session.run, names, inputs)
    yield Engine(onnxruntime.__version__, dict(zip(names, run(), strict=True)), run)


@contextmanager
def _numpy(workload: Workload, inputs: Arrays, threads: int, precision: str) -> Iterator[Engine]:
    from threadpoolctl import threadpool_limits

    assert workload.numpy_peer
    with threadpool_limits(threads, user_api="blas"):
        run = partial(workload.numpy_peer, inputs)
        yield Engine(np.__version__, run(), run)


@contextmanager
def _openvino(workload: Workload, inputs: Arrays, threads: int, precision: str) -> Iterator[Engine]:
    with _environment("CI", "true"):  # turns off the usage report that importing it sends
        import openvino

    core = openvino.Core()
    model = core.read_model(_path_or_bytes(workload.onnx_model))
    model.reshape({name: list(array.shape) for name, array in inputs.items()})
    ability, hint = _OPENVINO_TYPES.get(precision, ("", ""))
    if ability not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        precision, hint = "keep", "f32"
    options = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": hint,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,  # or it rounds what meets quantised weights to bytes
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than it is given
        "ENABLE_CPU_PINNING": False,  # a pin on the calling thread would outlast its turn
    }
    request = core.compile_model(model, "CPU", options).create_infer_request()
    run = partial(request.infer, dict(inputs), share_inputs=True)
    results = run()
    outputs = {name: results[name] for name in workload.outputs}
    yield Engine(openvino.__version__, outputs, run, precision)


@contextmanager
def _torch(
    workload: Workload, inputs: Arrays, threads: int, precision: str, compiles: bool = False
) -> Iterator[Engine]:
    import torch

    eager, before = workload.torch_module, torch.get_num_threads()
    frozen = partial(torch.compile, options={"freezing": True})
    torch.set_num_threads(threads)
    try:
        run = eager.bound(inputs, frozen) if compiles else eager.bound(inputs)
        yield Engine(str(torch.__version__), eager.arrays(run()), run)
    finally:
        torch.set_num_threads(before)


@contextmanager
def _environment(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})


_PEERS: dict[str, Callable[[Workload, Arrays, int, str], AbstractContextManager[Engine]]] = {
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
    "numpy": _numpy,
    "torch": _torch,
    "inductor": partial(_torch, compiles=True),
}
