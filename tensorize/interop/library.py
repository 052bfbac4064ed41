"""Our kernels as a library of TVM's packed functions, and Relax functions that call them.

A library of its own keeps each kernel's instructions, whatever target the user builds for.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import IRModule, relax, s_tir, tirx

from tensorize.compiler.code import Configs, generate
from tensorize.compiler.program import Program
from tensorize.frontend.quantised import Constant
from tensorize.graph.ir import Graph
from tensorize.interop.processor import with_features_checked
from tensorize.kernels.code import Writer
from tensorize.kernels.directive.cpu import with_permission
from tensorize.kernels.kernel import Argument, Code, Kernel, Scratch
from tensorize.kernels.key import Signature
from tensorize.runtime.executor import fault_message
from tensorize.runtime.steps import Guard
from tensorize.support.errors import TensorizeError
from tensorize.support.integers import NO_FAULT
from tensorize.targets.cpu.target import SPECIAL_FEATURES
from tensorize.tir.expressions import (
    Buffer,
    buffer_like,
    bytes_of,
    dtype_of,
    index,
    load,
    shape_of,
    size_of,
)
from tensorize.workarounds.ramps import with_whole_vectors

# In a process without tensorize, an exported library raises a RuntimeError.
tvm_ffi.register_error(TensorizeError)


class Library:
    def __init__(self, target: Any, configs: Configs, prefix: str) -> None:
        self.target, self.configs, self.prefix = target, configs, prefix
        self._made: dict[Hashable, tuple[str, Code, Kernel]] = {}
        self._functions: dict[str, Any] = {}

    def build(self) -> Any:
        """Without TVM's simplifier, which would undo the rounding steps of `exp` and its kin."""
        target = self.target.tvm_target(self.target.chip.features)
        blocks, passes = s_tir.transform, tirx.transform
        steps = [
            passes.BindTarget(target.with_host(target)),
            blocks.ConvertBlocksToOpaque(),
            blocks.LowerMatchBuffer(),
            blocks.LowerOpaqueBlock(),
            passes.FlattenBuffer(),
            passes.Apply(with_whole_vectors),
            passes.VectorizeLoop(),
            passes.UnrollLoop(),
            passes.MakePackedAPI(),
            passes.LowerTVMBuiltin(),
            passes.LowerIntrin(),
        ]
        module = IRModule(self._functions)
        for step in steps:
            module = step(module)
        return tvm.get_global_func("target.build.llvm")(module, target)

    def caller(self, program: Program, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        """A function from tensors of the types `inputs` to a tuple of the types `outputs`."""
        graph, builder = program.graph, relax.BlockBuilder()
        parameters = [relax.Var(x.name, ty) for x, ty in zip(program.inputs, inputs, strict=True)]
        with builder.function("caller", parameters, private=True):
            with builder.dataflow():
                values = {
                    buffer: builder.emit(_view(parameter, _type_of(buffer)))
                    for buffer, parameter in zip(graph.inputs.values(), parameters, strict=True)
                }
                for kernel in program.kernels:
                    assert isinstance(kernel, Kernel)
                    self._call(builder, kernel, values, graph.constants)
                if graph.checks:
                    least = min(graph.outputs.values(), key=bytes_of)
                    values[least] = self._checked(builder, least, graph, values)
                results = [
                    builder.emit_output(_view(values[buffer], ty))
                    for buffer, ty in zip(graph.outputs.values(), outputs, strict=True)
                ]
            builder.emit_func_output(relax.Tuple(results))
        return builder.get()["caller"]

    def _checked(
        self, builder: Any, output: Buffer, graph: Graph, values: dict[Buffer, Any]
    ) -> Any:
        """A copy of the output, from a call that fails on a fault. TVM drops an unused call."""
        writer, faults = Writer(), [buffer_like(check.result) for check in graph.checks]
        for check, fault in zip(graph.checks, faults, strict=True):
            message = fault_message(Guard(0, check.source, check.limit, check.inputs))
            kind, text = map(tvm.ir.StringImm, (TensorizeError.__name__, message))
            is_right = tirx.EQ(load(fault, [index(0)]), index(NO_FAULT))
            writer.emit(tirx.AssertStmt(is_right, kind, [text]))  # not in the documented order
        source, copy = buffer_like(output), buffer_like(output)
        with writer.loop(size_of(output)) as at:
            writer.emit(tirx.BufferStore(copy, load(source, [at]), [at]))
        symbol = f"{self.prefix}_check_{len(self._functions)}"
        function = writer.finish([*faults, source, copy])
        self._functions[symbol] = function.with_attr("global_symbol", symbol)
        given = [
            values[x] if x in values else _constant(graph.constants[x], x)
            for x in (*(check.result for check in graph.checks), output)
        ]
        return builder.emit(relax.call_dps_packed(symbol, relax.Tuple(given), _type_of(output)))

    def _call(
        self, builder: Any, kernel: Kernel, values: dict[Buffer, Any], constants: Any
    ) -> None:
        symbol, code, template = self._code(kernel)
        pairs = zip(template.parameters, kernel.parameters, strict=True)
        theirs = {old: constants[new] for old, new in pairs if new in constants}
        given, results = [], []
        for parameter, argument in zip(code.function.params, code.arguments, strict=True):
            buffer = kernel.parameters[argument] if isinstance(argument, int) else None
            if _is_written(argument, kernel):
                results.append((buffer, _type_of(parameter)))
            elif buffer is None:
                packed = np.zeros(bytes_of(parameter), np.uint8)
                argument.pack(theirs, packed)  # type: ignore[union-attr]
                given.append(_constant(packed, parameter))
            else:
                if buffer not in values:
                    values[buffer] = _constant(constants[buffer], parameter)
                given.append(values[buffer])
        types = [ty for _, ty in results]
        made = builder.emit(relax.call_dps_packed(symbol, relax.Tuple(given), types))
        for at, (buffer, _) in enumerate(results):
            if buffer is not None:
                values[buffer] = builder.emit(made[at]) if len(results) > 1 else made

    def _code(self, kernel: Kernel) -> tuple[str, Code, Kernel]:
        """Equal kernels share one function, which takes what it writes last."""
        signature = Signature(kernel)
        if signature not in self._made:
            code = generate(self.target, kernel, self.configs)
            symbol = f"{self.prefix}_{kernel.kind}_{len(self._functions)}"
            function, body = code.function, code.function.body
            for mapping in kernel.mappings:
                body = with_permission(body, mapping.instruction)
            body = with_features_checked(body, self._features_of(kernel))
            pairs = zip(code.arguments, function.params, strict=True)
            ordered = [x for _, x in sorted(pairs, key=lambda pair: _is_written(pair[0], kernel))]
            function = tirx.PrimFunc(ordered, body, attrs=function.attrs)
            self._functions[symbol] = function.with_attr("global_symbol", symbol)
            self._made[signature] = symbol, code, kernel
        return self._made[signature]

    def _features_of(self, kernel: Kernel) -> frozenset[str]:
        needs = (x.instruction.needs for x in kernel.mappings if x.instruction)
        return frozenset(self.target.chip.features - SPECIAL_FEATURES).union(*needs)


def _is_written(argument: Argument, kernel: Kernel) -> bool:
    if isinstance(argument, int):
        return kernel.parameters[argument] in {stage.output for stage in kernel.stages}
    return isinstance(argument, Scratch)


def _type_of(buffer: Buffer) -> Any:
    return relax.TensorType(shape_of(buffer), dtype_of(buffer))


def _view(tensor: Any, ty: Any) -> Any:
    """Kernels take flat tensors, with bfloat16 and bool as integers."""
    return relax.op.memory.view(tensor, ty.shape, str(ty.dtype))


def _constant(array: Constant, like: Buffer) -> Any:
    elements = np.asarray(array).view(dtype_of(like))
    return relax.const(elements.reshape(shape_of(like)), dtype_of(like))
