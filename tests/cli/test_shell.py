"""What only a real process shows: its descriptors, signals and imports."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from support.command_line import COMMAND, run, run_apart

KERNEL = """
@T.prim_func(s_tir=True)
def main(A: T.Buffer((4,), "float32"), B: T.Buffer((4,), "float32")):
    for i in range(4):
        B[i] = A[i]
"""


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded and not loaded & {"numpy", "tvm", "onnx", "rich"}
    assert "compile" in done.stdout


def test_stdout_holds_the_json_alone():
    noise = (
        "import atexit, ctypes, os\n"
        "print('python'); os.system('echo child'); ctypes.CDLL(None).puts(b'native')\n"
        "atexit.register(print, 'late')\n"
    )
    Path("noisy.py").write_text(noise + KERNEL)
    outcome = run_apart("check", "noisy.py", "--json")
    assert (outcome.status, json.loads(outcome.stdout)["schema"]) == (0, 1)
    assert set(outcome.stderr.split()) == {"python", "child", "native", "late"}


def test_a_closed_pipe_is_quiet():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND, "intrin", "list"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_an_interrupt_is_quiet_and_keeps_the_old_output():
    Path("slow.py").write_text("import time\nprint('ready', flush=True)\ntime.sleep(600)")
    Path("m.tzm").write_text("precious")
    with subprocess.Popen(
        [*COMMAND, "compile", "slow.py", "-o", "m.tzm"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stderr.readline() == b"ready\n"
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"", 130)
    assert Path("m.tzm").read_text() == "precious"


def test_a_defect_is_not_taken_for_an_answer(monkeypatch):
    monkeypatch.setattr("tensorize.report.analysis.check_targets", lambda *_, **__: 1 / 0)
    outcome = run("check", "k,k", "--json")
    assert outcome.status == 70 and "defect" in json.loads(outcome.stdout)["error"]
    assert "ZeroDivisionError" in outcome.stderr
