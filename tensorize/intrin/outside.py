"""Instructions from outside the package: the plain values that describe them, and plug-ins."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorize.intrin.instruction import Instruction, Shape, Unit
from tensorize.intrin.lanes import InLanes, InWarp
from tensorize.intrin.operands import AXES, InVector, Operand
from tensorize.intrin.warp_emitters import WarpEmitter
from tensorize.support.errors import TensorizeError

ENTRY_POINT = "tensorize.instructions"


class OutsideInstruction(Instruction):
    """`tensorize.Instruction`, whose fields may be given as strings, tuples and a function."""

    def __post_init__(self) -> None:
        for name, value in _completed(self).items():
            object.__setattr__(self, name, value)
        super().__post_init__()


def _completed(record: Instruction) -> dict[str, Any]:
    given = vars(record)

    def wrong(field: str, wanted: str) -> TensorizeError:
        return TensorizeError(
            f"The instruction {record.name} has {field}={given[field]!r}. Give {wanted}."
        )

    if record.unit not in list(Unit):
        raise wrong("unit", f"one of {', '.join(Unit)}")
    shape = record.shape
    if not isinstance(shape, tuple | list) or [type(n) for n in shape] != [int] * 3:
        raise wrong("shape", "three whole numbers: (m, n, k)")
    needs = [record.needs] if isinstance(record.needs, str) else record.needs
    if not isinstance(needs, Iterable) or not {type(x) for x in needs} <= {str}:
        raise wrong("needs", 'the features that a chip must have, such as {"avx2"} or {"sm_80"}')
    try:
        re.compile(record.disassembly)
    except (re.error, TypeError):
        raise wrong("disassembly", "a regular expression") from None
    if not isinstance(record.semantics, str):
        raise wrong("semantics", "C source, as a string")
    if not (record.term is None or callable(record.term)):
        raise wrong("term", "a function of read, m, n and k that returns a TVM expression")
    fields: dict[str, Any] = {name: _operand(given[name]) for name in AXES}
    for name, operand in fields.items():
        if operand is None:
            raise wrong(name, 'a type such as "int16", or for a GPU (type, lane, register)')
    is_warp = isinstance(fields["c"], InWarp)
    if any(isinstance(operand, InWarp) != is_warp for operand in fields.values()):
        raise wrong("c", "a, b and c in one form: all as types, or all with lane layouts")
    if not isinstance(record.further, Mapping) or not all(map(_operand, record.further.values())):
        raise wrong("further", "each operand by its name, as (type, lane, register, axes)")
    fields["further"] = {name: _operand(x) for name, x in record.further.items()}
    if not hasattr(record.emit, "define"):
        if not callable(record.emit):
            raise wrong("emit", "a function of a, b and c that returns a TVM expression")
        fields["emit"] = (WarpFunction if is_warp else VectorFunction)(record.emit)
    return fields | {"unit": Unit(record.unit), "shape": Shape(*shape), "needs": frozenset(needs)}


def _operand(given: Any) -> Operand | None:
    match given:
        case Operand():
            return given
        case str() if _is_type(given):
            return InVector(given)
        case [dtype, lane, register]:
            return _operand((dtype, lane, register, ""))
        case [str(dtype), str(lane), str(register), str(axes)]:
            if dtype == "tf32" or _is_type(dtype):
                return InLanes(dtype, lane, register, axes=axes)
    return None


def _is_type(name: str) -> bool:
    try:
        return np.dtype(name).name == name and ("int" in name or "float" in name)
    except (TypeError, ValueError, SyntaxError):
        return False


@contextmanager
def _blaming(instruction: Instruction) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise TensorizeError(
            f"The emit function of {instruction.name} failed with {type(error).__name__}: "
            f"{cause}. Correct it, or leave the instruction out."
        ) from error


@dataclass(frozen=True)
class VectorFunction:
    """`function(a, b, c)` takes three vectors and gives the new `c`."""

    function: Callable[[Any, Any, Any], Any]

    def define(self, instruction: Instruction, repeat: Shape | None) -> tuple[Any, Any]:
        from tensorize.intrin.x86.tensorir import define_vector

        with _blaming(instruction):
            return define_vector(instruction, self._update)

    def _update(self, a: Any, b: Any, c: Any) -> Any:
        result = self.function(a, b, c)
        if str(getattr(result, "ty", type(result).__name__)) != str(c.ty):
            raise TypeError(f"it must return an expression of c's type, {c.ty.dtype}")
        return result


@dataclass(frozen=True)
class WarpFunction(WarpEmitter):
    """`function(a, b, c)` takes the addresses of a lane's fragments and gives the call.

    Those of further operands come as keywords.
    """

    function: Callable[..., Any]

    def multiply(self, instruction: Instruction, a: Any, b: Any, c: Any, **further: Any) -> Any:
        from tvm import tirx

        with _blaming(instruction):
            named = {name: tirx.address_of(x) for name, x in further.items()}
            made = self.function(*map(tirx.address_of, (a, b, c)), **named)
            return made if isinstance(made, tirx.Stmt) else tirx.Evaluate(made)


def load_plug_ins(add: Callable[[Instruction], None]) -> None:
    """An entry point names a record, a list of them, or a function that returns either."""
    from importlib.metadata import entry_points

    for entry in sorted(entry_points(group=ENTRY_POINT), key=lambda x: (x.name, x.value)):
        try:
            found = entry.load()
            found = found() if callable(found) else found
            for record in found if isinstance(found, Iterable) else [found]:
                add(record)
        except (Exception, SystemExit) as error:
            package = entry.dist.name if entry.dist else entry.module
            kind = "" if isinstance(error, TensorizeError) else f"{type(error).__name__}: "
            raise TensorizeError(
                f"The plug-in {entry.name} ({entry.value}, of the package {package}) cannot be "
                f"loaded. {kind}{str(error).rstrip('.')}. Repair that package, or remove it with "
                f"`pip uninstall {package}`."
            ) from error
