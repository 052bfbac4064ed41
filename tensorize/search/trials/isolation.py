"""Run work in forked children, so that a crash or a hang costs only that work.

A child has the model that its parent loaded, and starts in milliseconds. Forking is safe only
in a process without threads, which is why the tuning worker itself never runs a kernel.
"""

from __future__ import annotations

import math
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from tensorize.runtime.gpu.context import DriverError
from tensorize.runtime.parent import end_with_parent
from tensorize.support.errors import MissingToolError

Result = TypeVar("Result")
LONGEST_PAUSE_SECONDS = 300.0
_to_parent: ContextVar[Connection | None] = ContextVar("to_parent", default=None)


@dataclass(frozen=True)
class Failure:
    message: str
    timed_out: bool = False


class _Pause:
    """The next message says how many seconds it lasted."""


@contextmanager
def off_the_clock() -> Iterator[None]:
    """What a job does in here does not count towards its seconds."""
    to_parent, start = _to_parent.get(), time.monotonic()
    if to_parent:
        to_parent.send(_Pause())
    try:
        yield
    finally:
        if to_parent:
            to_parent.send(time.monotonic() - start)


def isolated(
    jobs: Sequence[Callable[[], Result]], seconds: float, until: float = math.inf
) -> list[Result | Failure]:
    """Run the jobs side by side, each for `seconds`, and none past the moment `until`.

    What the machine lacks is no fault of a job, and is raised.
    """
    context, start = multiprocessing.get_context("fork"), time.monotonic()
    children = []
    try:
        for job in jobs:
            answers, to_parent = context.Pipe(duplex=False)
            child = context.Process(target=_serve, args=(job, to_parent))
            child.start()
            to_parent.close()
            children.append((child, answers))
        return [_collect(child, answers, seconds, start, until) for child, answers in children]
    finally:
        for child, answers in children:
            child.kill()
            child.join()
            answers.close()


def _serve(job: Callable[[], object], to_parent: Connection) -> None:
    end_with_parent()
    _to_parent.set(to_parent)
    try:
        answer = job()
    except MissingToolError as error:
        answer = error
    except (OSError, MemoryError) as error:
        answer = MissingToolError(
            f"Tuning ran out of a resource ({error}). Free memory, or room in TMPDIR, and run "
            "the same command to go on."
        )
    except Exception as error:
        answer = Failure(f"{type(error).__name__}: {error}"[:400])
        if isinstance(error, DriverError) and error.is_out_of_memory:
            answer = MissingToolError(str(error))
    to_parent.send(answer)
    os._exit(0)


def _collect(child: Any, answers: Connection, seconds: float, start: float, until: float) -> Any:
    deadline = start + seconds

    def is_ready(by: float) -> bool:
        return answers.poll(max(0.0, min(by, until) - time.monotonic()))

    try:
        while is_ready(deadline):
            answer = answers.recv()
            if isinstance(answer, MissingToolError):
                raise answer
            if not isinstance(answer, _Pause):
                return answer
            if is_ready(time.monotonic() + LONGEST_PAUSE_SECONDS):
                deadline += answers.recv()
            elif time.monotonic() < until:
                raise MissingToolError(
                    f"The device did not start in {LONGEST_PAUSE_SECONDS:.0f} s. Check it with its "
                    "driver's tool, and run the same command to go on."
                )
    except EOFError:
        child.join()
        return Failure(f"it crashed ({describe_exit(child.exitcode)})")
    return Failure(f"it did not finish in {seconds:.0f} s", timed_out=True)


def describe_exit(status: int) -> str:
    return (signal.strsignal(-status) if status < 0 else None) or f"exit status {status}"
