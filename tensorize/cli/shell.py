"""Run one command line: its result on stdout, all else on stderr, and an exit status."""

import contextlib
import json
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, TextIO

from tensorize.cli.output import result_stream
from tensorize.report.text import visible
from tensorize.support import notes
from tensorize.support.errors import MissingToolError, TensorizeError
from tensorize.support.interrupts import interruptible
from tensorize.support.scratch import explaining_full_disks

_USAGE, _DEFECT, INTERRUPTED = 2, 70, 130


def reserve_stdout() -> TextIO:
    """Keep stdout for the result. What native code or a user's script prints goes to stderr."""
    if sys.stdout is None or sys.stderr is None:  # started with one of them closed
        return sys.stdout or open(os.devnull, "w")
    reserved = open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace")  # noqa: SIM115
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return reserved


def execute(arguments: Sequence[str], stdout: TextIO) -> int:
    result_stream.set(stdout)
    try:
        with warnings.catch_warnings(), notes.taking(), explaining_full_disks():
            warnings.showwarning = _show_warning
            # A farm's processes handle signals themselves, which only the main thread may.
            invoke = _invoke if "farm" in arguments[:1] else interruptible(_invoke)
            result = invoke(list(arguments), stdout)
    except KeyboardInterrupt:
        status, message = INTERRUPTED, "Interrupted."
    except BrokenPipeError:
        raise
    except Exception as error:
        status, message = _explain(error)
        _say("error", message)
    else:
        if result is None:
            return 0
        text = result.text if result.is_styled else _plain(result.text)
        print(json.dumps(result.data, indent=1) if "--json" in arguments else text, file=stdout)
        return result.status
    if "--json" in arguments:
        print(json.dumps({"error": message, "exit_status": status}), file=stdout)
    return status


def _invoke(arguments: list[str], stdout: TextIO) -> Any:
    """The command's result, or None once help has been shown."""
    import typer

    from tensorize.cli.app import app

    command = typer.main.get_command(app)
    wants_help = "--help" in arguments or "-h" in arguments or arguments == ["--version"]
    with (
        contextlib.suppress(typer.Exit),
        contextlib.redirect_stdout(stdout if wants_help or not arguments else sys.stderr),
        command.make_context("tensorize", arguments or ["--help"]) as context,
    ):
        return command.invoke(context)


def _explain(error: Exception) -> tuple[int, str]:
    if isinstance(error, TensorizeError):
        return error.exit_status, str(error)
    if hasattr(error, "format_message"):  # Typer's usage errors, whose class moves between releases
        command = getattr(getattr(error, "ctx", None), "command_path", "tensorize")
        return _USAGE, f"{error.format_message()}\nSee `{command} --help`."
    if isinstance(error, ModuleNotFoundError) and not str(error.name).startswith("tensorize"):
        name = {"tvm": "apache-tvm", "tvm_ffi": "apache-tvm-ffi"}.get(error.name or "", error.name)
        return MissingToolError.exit_status, (
            f"This command needs a package that is not installed. Run `pip install {name}`, or "
            "install tensorize with its dependencies."
        )
    if isinstance(error, MemoryError):
        return _USAGE, f"Out of memory ({error or 'no size given'}). Use smaller shapes or sizes."
    traceback.print_exception(error)
    return _DEFECT, (
        f"tensorize failed with {type(error).__name__}. This is a defect in tensorize: "
        "please report it, with the command and the traceback."
    )


def _plain(text: str) -> str:
    """A name from a model must not be able to steer the terminal."""
    return visible(text, keep="\n\t")


def _say(kind: str, message: str) -> None:
    """Further lines are indented, so that a name with a line break cannot pass for other output."""
    print(f"{kind}: {_plain(message)}".replace("\n", "\n  "), file=sys.stderr)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _say("warning", str(message))
