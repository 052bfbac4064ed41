"""Whole vectors as values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from tensorize.kernels.code import Writer
from tensorize.tir.expressions import Buffer, Expr, constant, load
from tensorize.tir.indices import ramp


def lanes_of(value: Expr) -> int:
    return int(value.ty.dtype.lanes)


def filled(value: Any, dtype: str, lanes: int) -> Expr:
    return tirx.Broadcast(constant(value, dtype), lanes)


def converted(value: Expr, dtype: str) -> Expr:
    return tirx.Cast(f"{dtype}x{lanes_of(value)}", value)


def viewed(value: Expr, dtype: str, lanes: int) -> Expr:
    return tirx.reinterpret(f"{dtype}x{lanes}", value)


def get(writer: Writer, buffer: Buffer, at: int | Expr, lanes: int = 1) -> Expr:
    at = writer.bounds.simplify_index(at)
    return load(buffer, [ramp(at, lanes) if lanes > 1 else at])


def put(writer: Writer, buffer: Buffer, at: int | Expr, value: Expr) -> None:
    place = get(writer, buffer, at, lanes_of(value))
    writer.emit(tirx.BufferStore(buffer, value, list(place.indices)))


def named(writer: Writer, value: Expr) -> Expr:
    writer.emit(tirx.Bind(name := tirx.Var("x", value.ty), value))
    return name


def folded(writer: Writer, vector: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """All its lanes as one value, by halves."""
    while (half := lanes_of(vector) // 2) > 0:
        vector = named(writer, vector)
        halves = (tirx.Shuffle([vector], list(range(at, at + half))) for at in (0, half))
        vector = combine(*(named(writer, x) for x in halves))
    return named(writer, vector)


def sums_of_each(writer: Writer, vectors: Sequence[Expr]) -> Expr:
    """For as many vectors as each has lanes: one with the sum of each in a lane."""
    lanes = len(vectors)
    while vectors[1:]:
        pairs = (
            [named(writer, x) for x in vectors[at : at + 2]] for at in range(0, len(vectors), 2)
        )
        vectors = [
            tirx.Add(*(tirx.Shuffle(pair, list(range(at, 2 * lanes, 2))) for at in (0, 1)))
            for pair in pairs
        ]
    return vectors[0]
