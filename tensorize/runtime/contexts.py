"""Open a GPU of any vendor. Bundles carry this file."""

from collections.abc import Callable, Sequence

from tensorize.runtime.cuda import context as cuda
from tensorize.runtime.gpu.context import Context, Facts
from tensorize.runtime.hip import context as hip
from tensorize.runtime.opencl import context as opencl

# By the name of the executor. Each raises unless a device can run all the builds.
OPENERS: dict[str, Callable[[Sequence[Facts]], Context]] = {
    "cuda": cuda.open_context,
    "rocm": hip.open_context,
    "intel": opencl.open_context,
}
