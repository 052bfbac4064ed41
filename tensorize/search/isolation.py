"""Run work in forked children, so that a crash or a hang costs only that work.

A child has the model that its parent loaded, and starts in milliseconds. Forking is safe only
in a process without threads, which is why the tuning worker itself never runs a kernel.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from tensorize.errors import MissingToolError

Result = TypeVar("Result")
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Failure:
    message: str
    timed_out: bool = False


def end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def isolated(jobs: Sequence[Callable[[], Result]], seconds: float) -> list[Result | Failure]:
    """Run the jobs side by side. What the machine lacks is no fault of a job, and is raised."""
    context, deadline = multiprocessing.get_context("fork"), time.monotonic() + seconds
    children = []
    try:
        for job in jobs:
            answers, to_parent = context.Pipe(duplex=False)
            child = context.Process(target=_serve, args=(job, to_parent))
            child.start()
            to_parent.close()
            children.append((child, answers))
        return [_collect(child, answers, deadline, seconds) for child, answers in children]
    finally:
        for child, answers in children:
            child.kill()
            child.join()
            answers.close()


def _serve(job: Callable[[], object], to_parent: Connection) -> None:
    end_with_parent()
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
    to_parent.send(answer)
    os._exit(0)


def _collect(child: Any, answers: Connection, deadline: float, seconds: float) -> Any:
    if not answers.poll(max(0.0, deadline - time.monotonic())):
        return Failure(f"it did not finish in {seconds:.0f} s", timed_out=True)
    try:
        answer = answers.recv()
    except EOFError:
        child.join()
        return Failure(f"it crashed ({describe_exit(child.exitcode)})")
    if isinstance(answer, MissingToolError):
        raise answer
    return answer


def describe_exit(status: int) -> str:
    return (signal.strsignal(-status) if status < 0 else None) or f"exit status {status}"
