"""module.c. A tensor is a contiguous array, or a tuple that starts with an address."""

from collections.abc import Callable
from typing import Any, TypeAlias

Handle: TypeAlias = object
Shapes: TypeAlias = list[tuple[int, ...]]
# Given each buffer's bytes and start, each kernel's blocks, and the arena's and the state's bytes.
Placer: TypeAlias = Callable[..., None] | None

def program(words: bytes, /) -> Handle: ...
def open_library(content: bytes, /) -> tuple[int, str]:
    """The loader's handle, and the name by which it knows the library."""

def kernels(program: Handle, library: int, /) -> Handle: ...
def cpu_session(program: Handle, kernels: Handle, weights: Any, /) -> Handle: ...
def hosted_session(program: Handle, /) -> Handle: ...
def reserve(session: Handle, place: Placer, sizes: tuple[int, ...], /) -> None: ...
def prepare(session: Handle, place: Placer, inputs: Shapes | None, /) -> Shapes:
    """The outputs to set aside. With None, a fixed plan's inputs are taken on trust."""

def run(
    session: Handle,
    inputs: list[Any],
    outputs: list[Any],
    threads: int,
    team: tuple[int, int] | None,
    is_timed: bool,
    /,
) -> list[tuple[int, float]]: ...
def conclude(session: Handle, place: Placer, /) -> Shapes | None:
    """None once the run is over; otherwise as `prepare`, for another try."""

def output_shapes(session: Handle, /) -> Shapes: ...
def table(session: Handle, /) -> memoryview: ...
def walk(
    program: Handle, table: Any, launch: Callable[[int, int], None], read: Callable[[int], int], /
) -> None: ...
def stop(thread: int, /) -> None:
    """Try to make that thread's run fail, wherever its kernels are."""
