import re

import numpy as np
import pytest
import tvm
from support.intel_kernels import HAS_COMPILER, compiled, dpas, generate, source_of
from support.simt_kernels import Product
from support.small_models import run
from tvm import relax
from tvm.script import tirx as T

from tensorize.targets.intel import source
from tensorize.targets.simt.lowering import device_function
from tensorize.workarounds.opencl_printer import printed


@T.prim_func(s_tir=True)
def awkward(x: T.Buffer((8,), "float32"), out: T.Buffer((8,), "int32")):
    for i in T.thread_binding(8, "threadIdx.x"):
        if i < 4:
            held = T.alloc_buffer((8,), "float32", scope="shared.dyn")
            for j in T.unroll(2):
                held[2 * i + j] = T.nextafter(x[i], T.float32(1.00000012))
            out[i] = T.reinterpret("int32", held[2 * i])


def test_each_repair_is_still_needed():
    target = source.tvm_target()
    kernel = device_function("k", awkward, target).function
    module = tvm.tirx.transform.LowerIntrin()(tvm.IRModule({"k": kernel}))
    stock = tvm.get_global_func("target.build.opencl")(module, target).inspect_source()
    _, ours = printed("k", kernel, target)
    for repair in (
        r"^  __local float",
        "aligned",
        "#pragma unroll",
        r"as_int\(",
        r"as_float\(\d+",
        r"nextafter\(",
    ):
        assert re.search(repair, ours, re.M) and not re.search(repair, stock, re.M), repair


def test_literals_keep_all_their_bits():
    x = np.ones(4, "float32")
    for value in np.float32([1.00000012, np.finfo("float32").max, -0.70710677]):
        result = run(lambda _, v, c=value: relax.op.multiply(v, relax.const(c)), {"x": x}, "pvc")
        assert result[0] == value


@pytest.mark.skipif(not HAS_COMPILER, reason="Intel's compiler needs an x86-64 processor")
def test_narrow_arrays_stay_in_registers_only_as_words(monkeypatch):
    code = generate(
        Product(dpas("pvc", "float16"), (64, 64, 256), "mk,kn,mn").kernel, "pvc", "pipeline"
    )
    assert compiled(source_of([code]), "pvc")["k0"][1]["spill_bytes"] == 0
    monkeypatch.setattr(source, "in_words", lambda body: body)
    assert compiled(source_of([code]), "pvc")["k0"][1]["spill_bytes"] > 0
