"""Run `tensorize` commands, in this process or in one of their own."""

import contextlib
import io
import json
import subprocess
import sys
from typing import NamedTuple

from tensorize.cli.shell import execute

COMMAND = [sys.executable, "-m", "tensorize"]


class Outcome(NamedTuple):
    status: int
    stdout: str
    stderr: str


def run(*arguments):
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stderr(stderr):
        status = execute([str(argument) for argument in arguments], stdout)
    return Outcome(status, stdout.getvalue(), stderr.getvalue())


def run_apart(*arguments):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)
    return Outcome(done.returncode, done.stdout, done.stderr)


def run_json(*arguments, status=0):
    outcome = run(*arguments, "--json")
    assert outcome.status == status, outcome

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(outcome.stdout, parse_constant=refuse)


def refusal(*arguments, status=2):
    """The one message of a command that must fail."""
    outcome = run(*arguments)
    assert (outcome.status, outcome.stdout) == (status, ""), outcome
    assert outcome.stderr.startswith("error: ") and "Traceback" not in outcome.stderr
    assert outcome.stderr.count("error: ") == 1
    return outcome.stderr


def checked(*arguments):
    """The report of `check` for each target."""
    return run_json("check", *arguments)["targets"]
