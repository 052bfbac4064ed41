"""Write the sequential code of a routine, such as a sort, as Python that reads like it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tvm import tirx

from tensorize.sizes import Extent
from tensorize.tir.expressions import (
    Buffer,
    Expr,
    cast,
    constant,
    dtype_of,
    index,
    load,
    new_buffer,
)


class Array:
    """Assigning to an element writes a statement."""

    def __init__(self, script: Script, buffer: Buffer) -> None:
        self._script, self.buffer = script, buffer

    def __getitem__(self, at: Extent | Expr) -> Expr:
        return load(self.buffer, [at])

    def __setitem__(self, at: Extent | Expr, value: Any) -> None:
        dtype = dtype_of(self.buffer)
        value = constant(value, dtype) if isinstance(value, int | float) else index(value)
        self._script.emit(tirx.BufferStore(self.buffer, cast(dtype, value), [index(at)]))


class Variable(Array):
    @property
    def value(self) -> Expr:
        return self[0]

    @value.setter
    def value(self, new: Any) -> None:
        self[0] = new


class Script:
    """What it writes is done for each `row`, in any order or all at once."""

    def __init__(self, rows: Extent) -> None:
        self.row, self._rows = tirx.Var("row", "int64"), rows
        self._parameters: list[Buffer] = []
        self._variables: list[Buffer] = []
        self._scopes: list[list[Any]] = [[]]

    def parameter(self, count: Extent, dtype: str = "int64") -> Array:
        self._parameters.append(new_buffer([count], dtype, f"tensor{len(self._parameters)}"))
        return Array(self, self._parameters[-1])

    def variable(self, start: Any, dtype: str = "int64") -> Variable:
        name = f"variable{len(self._variables)}"
        self._variables.append(
            tirx.decl_buffer([index(1)], dtype, name, scope="local", layout=None)
        )
        made = Variable(self, self._variables[-1])
        made.value = start
        return made

    def emit(self, statement: Any) -> None:
        self._scopes[-1].append(statement)

    def _closed(self) -> Any:
        return tirx.stmt_seq(*self._scopes.pop())

    @contextmanager
    def loop(self, count: Extent | Expr) -> Iterator[Expr]:
        self._scopes.append([])
        yield (at := tirx.Var("i", "int64"))
        body = self._closed()
        self.emit(tirx.For(at, index(0), index(count), tirx.ForKind.SERIAL, body))

    @contextmanager
    def while_(self, condition: Expr) -> Iterator[None]:
        self._scopes.append([])
        yield
        body = self._closed()
        self.emit(tirx.While(condition, body))

    @contextmanager
    def when(self, condition: Any) -> Iterator[None]:
        self._scopes.append([])
        yield
        body = self._closed()
        self.emit(tirx.IfThenElse(condition, body, None))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Right after a `when`."""
        earlier = self._scopes[-1].pop()
        self._scopes.append([])
        yield
        body = self._closed()
        self.emit(tirx.IfThenElse(earlier.condition, earlier.then_case, body))

    def function(self) -> Any:
        body = tirx.stmt_seq(*map(tirx.AllocBuffer, self._variables), *self._scopes[0])
        rows = tirx.For(self.row, index(0), index(self._rows), tirx.ForKind.PARALLEL, body)
        return tirx.PrimFunc(self._parameters, rows)
