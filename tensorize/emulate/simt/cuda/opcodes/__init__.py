"""What each PTX instruction means, as steps of the machine. All is from the PTX ISA."""

from tensorize.emulate.simt.cuda.instruction import Instruction
from tensorize.emulate.simt.cuda.opcodes import (
    barriers,
    conversions,
    copies,
    floats,
    integers,
    lanes,
    matrices,
    movement,
    tcgen05,
)
from tensorize.emulate.simt.cuda.syntax import PtxError

_MODULES = integers, conversions, movement, lanes, barriers, copies, matrices, tcgen05
_OPCODES = {name: meaning for x in _MODULES for name, meaning in x.OPCODES.items()}
# The chips that have an instruction, where some do not.
_CHIPS = {
    **dict.fromkeys(("cp", "mbarrier", "redux"), range(80, 1000)),
    **dict.fromkeys(("elect", "mapa", "setmaxnreg", "stmatrix", "tensormap"), range(90, 1000)),
    "wgmma": range(90, 91),
    "tcgen05": range(100, 120),
}


def lower(x: Instruction) -> None:
    is_float = x.name in floats.OPCODES and any(kind in floats.TYPES for kind in x.modifiers)
    meaning = (floats.OPCODES if is_float else _OPCODES).get(x.name)
    if meaning is None:
        raise x.unknown()
    if x.builder.capability not in _CHIPS.get(x.name, range(1000)):
        raise PtxError(f"sm_{x.builder.capability} has no `{x.name}`")
    meaning(x)
