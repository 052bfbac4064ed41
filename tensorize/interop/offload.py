"""Relax functions that hand their work to a GPU's artifact, which they hold as a constant.

TVM's wheel has no runtime for GPUs, so ours launches the kernels, wherever TVM's tensors lie.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from tensorize import executors
from tensorize.compiler.build import build
from tensorize.compiler.code import Configs
from tensorize.compiler.program import Program
from tensorize.runtime.model import Model
from tensorize.support.scratch import scratch_folder

FUNCTION = "tensorize.run"
# By digest. A model keeps its weights on the device, so only so many are kept.
MOST_LOADED = 256
_loaded: dict[str, Model] = {}


def offloading(
    program: Program, configs: Configs, inputs: Sequence[Any], outputs: Sequence[Any]
) -> Any:
    """A function from tensors of the types `inputs` to a tuple of the types `outputs`."""
    with scratch_folder() as folder:
        build(program, configs)[0].save(folder / "region.tzm")
        content = np.fromfile(folder / "region.tzm", np.uint8)
    held = tvm.ir.StringImm(hashlib.sha256(content.data).hexdigest()), relax.const(content, "uint8")
    parameters = [relax.Var(x.name, ty) for x, ty in zip(program.inputs, inputs, strict=True)]
    builder, arguments = relax.BlockBuilder(), relax.Tuple([*held, *parameters])
    with builder.function("caller", parameters, private=True):
        with builder.dataflow():
            made = builder.emit(relax.call_dps_packed(FUNCTION, arguments, list(outputs)))
            each = [made[at] for at in range(len(outputs))] if len(outputs) > 1 else [made]
            results = list(map(builder.emit_output, each))
        builder.emit_func_output(relax.Tuple(results))
    return builder.get()["caller"]


@tvm_ffi.register_global_func(FUNCTION, override=True)
def _run(digest: str, content: Any, *tensors: Any) -> None:
    if (model := _loaded.pop(digest, None)) is None:
        with scratch_folder() as folder:
            content.numpy().tofile(folder / "region.tzm")
            model = executors.load(folder / "region.tzm")
    _loaded[digest] = model
    for oldest in list(_loaded)[:-MOST_LOADED]:
        _loaded.pop(oldest, None)
    names = [x.name for x in model.inputs]
    model.run(dict(zip(names, tensors, strict=False)), out=tensors[len(names) :])
