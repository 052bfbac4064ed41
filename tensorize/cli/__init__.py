"""The `tensorize` command. Each command imports what it needs, so that --help is quick."""

import atexit
import gc
import os
import sys

from tensorize.cli.shell import INTERRUPTED, execute, reserve_stdout
from tensorize.support.errors import TensorizeError
from tensorize.workarounds.eager_torch import keep_torch_from_tvm

_BROKEN_PIPE = 141


def main() -> None:
    gc.set_threshold(20_000)  # a graph is many small objects that all stay alive
    keep_torch_from_tvm()
    arguments = sys.argv[1:]
    stdout = reserve_stdout()
    try:
        status = execute(arguments, stdout)
        stdout.flush()
    except BrokenPipeError:
        os._exit(_BROKEN_PIPE)  # an ordinary exit would flush, and complain, again
    except OSError as error:
        print(f"error: Cannot write the result: {error.strerror}. Make room.", file=sys.stderr)
        os._exit(TensorizeError.exit_status)
    if status == INTERRUPTED:  # taking a large graph apart would keep the user waiting
        atexit._run_exitfuncs()
        os._exit(status)
    gc.freeze()  # or Python would search all that was made for cycles, to free none that matter
    sys.exit(status)
