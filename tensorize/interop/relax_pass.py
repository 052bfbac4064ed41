"""The `pipeline` pass."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import tvm
from tvm import IRModule, relax, tirx

from tensorize.compiler.code import Configs
from tensorize.compiler.passes import prepare
from tensorize.compiler.program import Program
from tensorize.frontend.load import load_workload
from tensorize.frontend.tvm_ir.marks import AS_WRITTEN, CONFIGS, ORIGINAL, as_tensors
from tensorize.frontend.tvm_ir.signature import variables_in
from tensorize.graph.policy import Policy
from tensorize.interop.library import Library
from tensorize.interop.offload import offloading
from tensorize.interop.regions import Region, is_eligible, is_scheduled, region_of
from tensorize.kernels.kernel import Kernel
from tensorize.support.errors import TensorizeError
from tensorize.targets.target import Target
from tensorize.tir.expressions import rewrite

# Functions that are ours already, or that a fusion or another compiler has claimed.
CLAIMED = {ORIGINAL, "Primitive", "Codegen", "Composite"}


def relax_pass(target: Target, configs: Configs, policy: Policy) -> Any:
    def transform(module: IRModule, _: Any) -> IRModule:
        if not target.is_native:
            module = _with_schedules_kept(module)
        if target.is_native or target.device:
            module = _Rewriter(module, target, configs, policy).rewritten()
        return module.with_attr(CONFIGS, json.dumps(configs)) if configs else module

    return tvm.transform.module_pass(transform, opt_level=0, name="tensorize.pipeline")


def _with_schedules_kept(module: IRModule) -> IRModule:
    """For `tensorize.compile`, which would otherwise write their kernels afresh."""
    module = module.clone()
    for var, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc) and is_scheduled(function):
            module[var] = function.with_attr(AS_WRITTEN, True)
    return module


class _Rewriter:
    def __init__(self, module: IRModule, target: Target, configs: Configs, policy: Policy) -> None:
        self.module, self.target, self.policy, self.configs = module, target, policy, configs
        self.libraries = list(module.attrs.get("external_mods", []))
        self.library = Library(target, configs, f"tensorize{len(self.libraries)}")
        self.builder = relax.BlockBuilder(module.clone())
        self.replaced: set[Any] = set()
        self.regions = 0

    def rewritten(self) -> IRModule:
        for var, function in self.module.functions_items():
            if isinstance(function, relax.Function) and CLAIMED.isdisjoint(function.attrs.keys()):
                self.builder.update_func(var, rewrite(function, relax.SeqExpr, self._sequence))
        if not self.regions:
            return self.module
        module = self.builder.get()
        graphs = (x for x in module.functions.values() if isinstance(x, relax.Function))
        called = {var for x in graphs for var in relax.analysis.all_global_vars(x.body)}
        for var in self.replaced - called:
            if "global_symbol" not in module[var].attrs:
                del module[var]
        if self.target.device:
            return module
        return module.with_attr("external_mods", [*self.libraries, self.library.build()])

    def _sequence(self, sequence: Any) -> Any:
        """From the end, so that it is known which of a run's results are used."""
        used, blocks = set(variables_in(sequence.body)), []
        for block in reversed(sequence.blocks):
            groups = groupby(block.bindings, lambda x: is_eligible(x, self.module))
            bindings: list[Any] = []
            for is_run, group in reversed([(key, list(x)) for key, x in groups]):
                is_dataflow = isinstance(block, relax.DataflowBlock)
                bindings[:0] = self._replacement(group, used, is_dataflow) if is_run else group
                used.update(variables_in([binding.value for binding in group]))
            blocks.append(type(block)(bindings))
        return relax.SeqExpr(blocks[::-1], sequence.body)

    def _replacement(self, run: Sequence[Any], used: set[Any], is_dataflow: bool) -> Iterator[Any]:
        region = region_of(run, used, self.module)
        program = region and self._program(region)
        if region and program:
            if any(isinstance(x, Kernel) and x.mappings for x in program.kernels):
                yield from self._call(region, program, is_dataflow)
            else:
                yield from run
        elif len(run) == 1:
            yield from run
        else:  # something in it is for TVM to build, and the rest need not be
            first, second = run[: len(run) // 2], run[len(run) // 2 :]
            between = used.union(variables_in([binding.value for binding in second]))
            yield from self._replacement(first, between, is_dataflow)
            yield from self._replacement(second, used, is_dataflow)

    def _program(self, region: Region) -> Program | None:
        try:
            program = prepare(load_workload(region.module), self.target, self.policy, self.configs)
        except TensorizeError:
            return None
        has_fp8 = "float8" in " ".join(str(x.ty.dtype) for x in _tensors_in(region))
        is_ours = all(isinstance(x, Kernel) for x in program.kernels) and not has_fp8
        return program if is_ours and program.schedule.is_straight else None

    def _call(self, region: Region, program: Program, is_dataflow: bool) -> Iterator[Any]:
        inputs, outputs = ([var.ty for var in side] for side in (region.inputs, region.outputs))
        if self.target.device:
            function = offloading(program, self.configs, inputs, outputs)
        else:
            function = self.library.caller(program, inputs, outputs)
        function = function.with_attr(ORIGINAL, as_tensors(region.module))
        call = self.builder.normalize(self.builder.add_func(function, "tensorized")(*region.inputs))
        self.regions += 1
        self.replaced.update(x for x in region.module.functions if x.name_hint != "main")
        results = (relax.DataflowVar if is_dataflow else relax.Var)("tensorized", call.ty)
        yield relax.VarBinding(results, call)
        for at, var in enumerate(region.outputs):
            yield relax.VarBinding(var, self.builder.normalize(relax.TupleGetItem(results, at)))


def _tensors_in(region: Region) -> list[Any]:
    return [x for x in variables_in(region.module["main"]) if isinstance(x.ty, relax.TensorType)]
