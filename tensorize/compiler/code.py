"""Choose each kernel's configuration, and write its TensorIR. `check` stops after this."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tensorize.compiler.program import Program
from tensorize.graph.ir import Opaque
from tensorize.intrin.instruction import Instruction
from tensorize.kernels.kernel import Code, Config, Kernel
from tensorize.kernels.key import Signature, contraction_key
from tensorize.kernels.sized import at_typical_sizes, with_sizes
from tensorize.sizes import NotFixedError
from tensorize.support import notes
from tensorize.targets.directives import with_directives_built
from tensorize.targets.target import Target

# Configurations by contraction key, best first.
Configs = Mapping[str, Sequence[Config]]


@dataclass(frozen=True, eq=False)
class Function:
    """The code of all the kernels that differ only in their buffers."""

    symbol: str
    code: Code
    # The kernel whose buffers it was written for.
    template: Kernel | Opaque
    instructions: Sequence[Instruction]


def write(
    program: Program, configs: Configs, likeness: Callable[[Kernel], Hashable] = Signature
) -> list[Function]:
    """The function of each kernel. Those of equal `likeness` share the first one's."""
    made: dict[Hashable, Function] = {}
    functions = []
    for kernel in program.kernels:
        if isinstance(kernel, Opaque):
            signature = kernel.function if kernel.is_routine else kernel
        else:
            signature = likeness(kernel)
        if signature not in made:
            made[signature] = _function(program, kernel, configs, len(made))
            program.target.accept(made[signature].code, kernel.source)
        functions.append(made[signature])
    return functions


def instructions_in(functions: Iterable[Function]) -> list[str]:
    return sorted({record.name for function in functions for record in function.instructions})


def _function(program: Program, kernel: Kernel | Opaque, configs: Configs, at: int) -> Function:
    target = program.target
    if isinstance(kernel, Opaque) and kernel.is_routine:
        code = with_sizes(target.generate_routine(kernel.function, kernel.scan), program.symbols)
        return Function(f"routine_{at}", code, kernel, ())
    if isinstance(kernel, Opaque):
        node, records = with_directives_built(kernel, target)
        return Function(f"function_{at}", target.generate_opaque(node), kernel, records)
    try:
        code = generate(target, kernel, configs)
    except NotFixedError as error:
        raise NotFixedError(error.size, f"On {target.chip.name}, {kernel.source}") from error
    code = with_sizes(code, program.symbols) if program.symbols else code
    code = target.flushing(code) if kernel.may_flush else code
    matched = [x.instruction for x in kernel.mappings if x.instruction]
    return Function(f"{kernel.kind}_{at}", code, kernel, code.instructions or matched)


def generate(target: Target, kernel: Kernel, configs: Configs) -> Code:
    if kernel.attention:
        return target.generate_attention(kernel.attention)
    return target.generate(kernel, choose_config(target, kernel.leader, configs))


def choose_config(target: Target, kernel: Kernel, configs: Configs) -> Config | None:
    """The best record that is valid for this kernel, or else the default."""
    if kernel.mapping is None:
        return None
    space = target.space(at_typical_sizes(kernel))
    key = contraction_key(kernel)
    for config in configs.get(key, ()):
        with suppress(KeyError, TypeError, ValueError):
            if valid := space.normalise(config):
                return valid
        notes.warn(
            f"Skipped the tuning record {dict(config)} for {key}: it does not apply to "
            f"{kernel.source}. Tune again to replace it."
        )
    return space.default
