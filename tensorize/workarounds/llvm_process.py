"""Run the LLVM inside TVM in a process of its own.

LLVM ends the process on an instruction that the chip lacks, and TVM's build for AMD is steered only
by replacing functions that the whole process shares.
"""

import importlib.util
import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from tensorize.support.errors import MissingToolError
from tensorize.support.scratch import scratch_folder

WORKER = Path(__file__).with_name("llvm_worker.py")


class LlvmFailure(Exception):
    """LLVM or TVM refused the code. The message is theirs."""


def run_llvm(
    job: Literal["generate", "assemble", "host", "object"], text: str, target: Mapping[str, Any]
) -> dict[str, bytes]:
    """What the job makes, by suffix.

    `generate` makes unoptimised IR ("ll") of a module of TensorIR, given as JSON. `assemble` makes
    an object ("o"), its assembly ("s") and its optimised IR ("ll") of IR for an AMD chip. `host`
    makes an object of IR for this machine, and `object` of IR that TVM made, for its target.
    """
    package = importlib.util.find_spec("tvm")
    assert package is not None and package.origin is not None
    libraries = Path(package.origin).with_name("lib")
    command = [sys.executable, "-P", str(WORKER), job, str(libraries), json.dumps(target)]
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path if path)
    try:
        with scratch_folder() as folder:
            Path(folder, "input").write_text(text)
            done = subprocess.run(
                command,
                cwd=folder,
                env=os.environ | {"PYTHONPATH": paths},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
            made = {x.name: x.read_bytes() for x in Path(folder).iterdir() if len(x.name) <= 2}
    except OSError as error:
        raise MissingToolError(
            f"Cannot run LLVM in a process of its own: {error.strerror}. Check that memory is not "
            "short, and set TMPDIR to a folder that has room."
        ) from None
    if done.returncode:
        raise LlvmFailure(_cause(done.stderr) or f"it ended with status {done.returncode}")
    return made


def _cause(log: str) -> str:
    named = re.search(r"^(LLVM ERROR|error|\S*Error): .*(\n.*)?", log, re.M)
    return " ".join((named[0] if named else log[-300:]).split())[:400]
