"""TVM's LLVM still ends the process where `llvm_output` and `target_features` give an error."""

import subprocess
import sys

import pytest

BUILD = """
import resource, tvm
from tvm import tirx
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
body = tirx.Evaluate({})
function = tirx.PrimFunc([], body).with_attr("global_symbol", "main")
module = tirx.build(function, dict(kind="llvm", mtriple="x86_64-linux-gnu"))
print("built", flush=True)
module.write_to_file({!r}, "o")
"""


@pytest.mark.parametrize(
    ("call", "path"),
    [("0", "/dev/full"), ("tirx.call_llvm_intrin('void', 'llvm.x86.tilerelease')", "/dev/null")],
    ids=["full disk", "lacking instruction"],
)
def test_it_is_still_needed(call, path):
    done = subprocess.run([sys.executable, "-c", BUILD.format(call, path)], capture_output=True)
    assert done.stdout == b"built\n" and done.returncode and b"Traceback" not in done.stderr
