"""Run stock MetaSchedule on one shape, on one thread, and keep its log for `against_stock`."""

import argparse
import importlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import tvm
from tvm import te
from tvm.s_tir import meta_schedule as ms

from tensorize.support import host
from tensorize.workarounds.stock_intrinsics import MODULE, hide_stock_intrinsics
from tensorize.workloads.benchmarks import driver

# The comparison times these again, so that one noisy trial cannot cost stock its best kernel.
FINALISTS = 5


class Gemm(NamedTuple):
    m: int
    n: int
    k: int

    @property
    def expression(self) -> str:
        return "C[m,n] += A[m,k] * B[k,n]"

    def function(self) -> Any:
        a = te.placeholder((self.m, self.k), name="A")
        b = te.placeholder((self.k, self.n), name="B")
        k = te.reduce_axis((0, self.k), "k")
        c = te.compute((self.m, self.n), lambda m, n: te.sum(a[m, k] * b[k, n], k), "C")
        return te.create_prim_func([a, b, c])


class Convolution(NamedTuple):
    """Channels last and padded already, which is the form that suits stock's rules best."""

    y: int
    x: int
    f: int
    c: int
    r: int
    s: int

    @property
    def expression(self) -> str:
        return "C[y,x,f] += A[y+r,x+s,c] * B[r,s,c,f]"

    def function(self) -> Any:
        a = te.placeholder((self.y + self.r - 1, self.x + self.s - 1, self.c), name="A")
        b = te.placeholder((self.r, self.s, self.c, self.f), name="B")
        r, s, c = (te.reduce_axis((0, getattr(self, name)), name) for name in "rsc")
        out = te.compute(
            (self.y, self.x, self.f),
            lambda y, x, f: te.sum(a[y + r, x + s, c] * b[r, s, c, f], [r, s, c]),
            "C",
        )
        return te.create_prim_func([a, b, out])


SHAPES: dict[str, Gemm | Convolution] = {
    "gemm-128x1536x384": Gemm(128, 1536, 384),
    "gemm-512x512x512": Gemm(512, 512, 512),
    "conv-56x56x64": Convolution(56, 56, 64, 64, 3, 3),
    "conv-14x14x256": Convolution(14, 14, 256, 256, 3, 3),
}


def stock_target() -> Any:
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    return tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": 1})


def on_one_thread() -> None:
    os.environ.update(TVM_NUM_THREADS="1", TVM_BIND_THREADS="0", OMP_NUM_THREADS="1")
    _load_cpu_intrinsics_only()


def search(shape: Any, folder: Path, trials: int, space: Any = "post-order-apply") -> list[Any]:
    """The records, fastest first."""
    builder = ms.builder.LocalBuilder(max_workers=1, initializer=hide_stock_intrinsics)
    options = {"space": space, "builder": builder, "num_tuning_cores": 1, "seed": 1}
    database = ms.tune_tir(shape.function(), stock_target(), str(folder), trials, **options)
    return sorted(database.get_all_tuning_records(), key=_seconds)


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    on_one_thread()
    started = time.monotonic()
    records = search(SHAPES[arguments.shape], arguments.scratch, arguments.trials)
    return {
        "shape": arguments.shape,
        "features": sorted(host.features()),
        "trials": len(records),
        "search_seconds": round(time.monotonic() - started),
        "trial_ms_sorted": " ".join(f"{_seconds(record) * 1e3:.4g}" for record in records),
        "best_records": [json.dumps(x.as_json()) for x in records[:FINALISTS]],
    }


def _load_cpu_intrinsics_only() -> None:
    """All of stock's take a minute to load, and again in every worker."""
    hide_stock_intrinsics()
    sys.modules[MODULE].__path__ = [str(Path(tvm.s_tir.__file__).with_name("tensor_intrin"))]
    importlib.import_module(f"{MODULE}.{'x86' if host.architecture() == 'x86_64' else 'arm_cpu'}")


def _seconds(record: Any) -> float:
    return sum(map(float, record.run_secs)) / len(record.run_secs)


if __name__ == "__main__":
    flags = driver.parser(__doc__, timing_flags=False)
    flags.add_argument("shape", choices=SHAPES)
    flags.add_argument("--trials", type=int, default=320)
    driver.drive("stock_search", flags, measure)
