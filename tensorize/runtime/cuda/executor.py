"""Run an artifact on an NVIDIA GPU."""

from tensorize.runtime.artifact import Artifact
from tensorize.runtime.cuda.context import CudaContext, choose_gpu
from tensorize.runtime.cuda.driver import Driver, find_driver
from tensorize.runtime.executor import Executor
from tensorize.runtime.gpu import dlpack
from tensorize.runtime.gpu.executor import StreamExecutor


class CudaExecutor(StreamExecutor):
    def __init__(self, artifact: Artifact, driver: Driver) -> None:
        gpu = choose_gpu(driver, artifact.plan.facts)
        device = dlpack.Device(
            gpu.ordinal, dlpack.CUDA, dlpack.CUDA_HOST, "CUDA_VISIBLE_DEVICES", dlpack.CUDA_MANAGED
        )
        super().__init__(artifact, CudaContext(driver, gpu), device)


def on_hardware(artifact: Artifact, threads: int | None = None) -> Executor | None:
    driver = find_driver()
    return CudaExecutor(artifact, driver) if driver else None
