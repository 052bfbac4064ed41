"""Workloads that are already TVM's: Relax modules and TensorIR functions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tvm import IRModule, relax, tirx

from tensorize.frontend.shapes import ShapeBindings
from tensorize.frontend.tvm_ir.files import read_tvm_file
from tensorize.frontend.tvm_ir.limits import check_calls, check_tensors
from tensorize.frontend.tvm_ir.marks import configs_in, portable, without_generated_code
from tensorize.frontend.tvm_ir.relax_function import load_relax
from tensorize.frontend.tvm_ir.tensor_function import wrap_in_relax
from tensorize.frontend.workload import Workload
from tensorize.support.errors import TensorizeError, cause_of

__all__ = ["load_tvm", "read_tvm_file"]


def load_tvm(
    program: Any, name: str, shapes: ShapeBindings, arrays: Mapping[str, tuple[int, ...]]
) -> Workload:
    """`program` is an IRModule, a Relax function or a PrimFunc, and is left as it is."""
    is_module = isinstance(program, IRModule)
    module = portable(program) if is_module else IRModule()
    entry = _entry(module, name) if is_module else without_generated_code(program)
    try:
        if isinstance(entry, tirx.PrimFunc):
            workload = wrap_in_relax(entry, name, shapes, arrays)
        else:
            check_calls(entry, module, name)
            workload = load_relax(entry, module, name, shapes, arrays)
        check_tensors(workload.module)
        return replace(workload, configs=configs_in(module))
    except (RuntimeError, ValueError, TypeError, OverflowError) as error:  # TVM's own checks
        raise TensorizeError(
            f"TVM refuses {name} with these shapes: {cause_of(error)}. "
            "Correct --shape, or the function."
        ) from error


def _entry(module: IRModule, name: str) -> Any:
    functions = {str(var.name_hint): function for var, function in module.functions_items()}
    graphs = {key: f for key, f in functions.items() if isinstance(f, relax.Function)}
    kernels = {key: f for key, f in functions.items() if isinstance(f, tirx.PrimFunc)}
    if "main" in graphs | kernels:
        return functions["main"]
    candidates = graphs or kernels
    public = {key: f for key, f in candidates.items() if "global_symbol" in f.attrs}
    for choice in (candidates, public):
        if len(choice) == 1:
            return next(iter(choice.values()))
    if not candidates:
        raise TensorizeError(f"There is no function in {name}. Give it one named main.")
    raise TensorizeError(
        f"There is no function named main in {name}, and several others: "
        f"{', '.join(sorted(candidates))}. Rename the one to compile to main."
    )
