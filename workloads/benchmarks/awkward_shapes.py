"""Ten products and convolutions that suit no general rule. They were fixed before any was tuned."""

from typing import Any

from tensorize.frontend.load import load_workloads
from tensorize.frontend.workload import Workload
from tensorize.workloads import layers
from tensorize.workloads.benchmarks.gemm import with_constant_b


def product(equation: str, m: int, k: int, n: int, **options: Any) -> Workload:
    return load_workloads(equation, sizes={"m": m, "k": k, "n": n}, **options)[0]


def convolution(size: int, channels: int, filters: int, window: int) -> Workload:
    """One square image, padded so that it keeps its size."""
    model = layers.convolution(
        batch=1,
        in_channels=channels,
        out_channels=filters,
        **dict.fromkeys(("height", "width"), size),
        **dict.fromkeys(("kernel_h", "kernel_w"), window),
        **dict.fromkeys(("pad_h", "pad_w"), window // 2),
        **dict.fromkeys(("stride_h", "stride_w"), 1),
    )
    return load_workloads(model)[0]


# Products are named m x k x n.
SHAPES = {
    "long k: 64x16384x64": lambda: product("mk,kn->mn", 64, 16384, 64),
    "long k: 32x32768x24, A transposed": lambda: product("km,kn->mn", 32, 32768, 24),
    "long k: 256x16384x8": lambda: product("mk,kn->mn", 256, 16384, 8),
    "long k: 12x65536x12, B transposed": lambda: product("mk,nk->mn", 12, 65536, 12),
    "few rows: 1x2048x1000": lambda: product("mk,kn->mn", 1, 2048, 1000),
    "few rows: 4x4096x1024, B constant": lambda: with_constant_b(
        product("mk,kn->mn", 4, 4096, 1024)
    ),
    "few rows: 6x768x3072, B transposed": lambda: product("mk,nk->mn", 6, 768, 3072),
    "small image: 7x7, 512 to 512, 3x3": lambda: convolution(7, 512, 512, 3),
    "small image: 4x4, 256 to 256, 3x3": lambda: convolution(4, 256, 256, 3),
    "small image: 14x14, 512 to 24, 1x1": lambda: convolution(14, 512, 24, 1),
}
