"""The `tensorize` command. Each command imports what it needs, so that --help is quick."""

import os
import sys

from tensorize.cli.shell import execute, reserve_stdout

_BROKEN_PIPE = 141


def main() -> None:
    arguments = sys.argv[1:]
    stdout = reserve_stdout()
    try:
        status = execute(arguments, stdout)
        stdout.flush()
    except BrokenPipeError:
        os._exit(_BROKEN_PIPE)  # an ordinary exit would flush, and complain, again
    sys.exit(status)
