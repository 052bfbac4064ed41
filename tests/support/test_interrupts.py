"""Ctrl-C ends work that would take hours. The timeouts only keep a failure from hanging."""

import json
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from support.command_line import COMMAND
from support.variable_models import Script

import tensorize
from tensorize.support.interrupts import Threads

PATIENCE = 120
# Each row takes as many steps as `count` says, in memory that the kernel borrows.
SPINNER = """
@T.prim_func(s_tir=True)
def main(count: T.Buffer((1,), "int64"), out: T.Buffer((4,), "float32")):
    for i in T.{loop}(4):
        own = T.alloc_buffer((1 << 20,), "float32")
        own[i] = T.float32(0)
        for j in range(count[0]):
            own[(i + j + 1) % (1 << 20)] = T.sqrt(own[(i + j) % (1 << 20)] + T.float32(4))
        out[i] = own[i + 1]
"""
PRELUDE = """
import ctypes, os, signal, sys, threading, time, numpy as np, tensorize

def interrupted(work, is_ready):
    def interrupt():
        while not is_ready():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)
    threading.Thread(target=interrupt, daemon=True).start()
    try:
        work()
    except KeyboardInterrupt:
        return
    raise AssertionError("it was not interrupted")

def once_busy():
    return lambda start=time.process_time(): time.process_time() > start + 0.3

def wait_for_the_work_to_end():
    while threading.active_count() > 1:
        time.sleep(0.01)
"""


def in_a_new_process(code, *arguments, **settings):
    command = [sys.executable, "-c", f"{PRELUDE}\nif True:{code}", *map(str, arguments)]
    environment = os.environ | settings
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE, env=environment
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.split()


@pytest.mark.parametrize(
    ("loop", "threads", "emulate"), [("serial", 1, 0), ("parallel", 3, 0), ("parallel", 2, 1)]
)
def test_a_kernel_stops_gives_its_memory_back_and_runs_again(tmp_path, loop, threads, emulate):
    (script := tmp_path / "spinner.py").write_text(SPINNER.format(loop=loop))
    tensorize.compile(script).save(tmp_path / "m.tzm")
    code = """
    class Usage(ctypes.Structure):
        _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped e f lent g h".split()]
    (usage := ctypes.CDLL(None).mallinfo2).restype = Usage
    threads, emulate = map(int, sys.argv[2:])
    model = tensorize.load(sys.argv[1], threads=threads, emulate=bool(emulate))
    spin = lambda count: model.run({"count": np.array([count])})["out"].tolist()
    assert spin(1) == [2] * 4
    before = usage().mapped + usage().lent
    for _ in range(5):
        interrupted(lambda: spin(1 << 60), once_busy())
        wait_for_the_work_to_end()
        assert spin(1) == [2] * 4
    assert usage().mapped + usage().lent < before + ((threads + 1) << 22)
    """
    in_a_new_process(code, tmp_path / "m.tzm", threads, emulate)


@pytest.mark.parametrize("target", ["host", "cuda:sm_80", "aarch64:neoverse-v1"])
def test_a_loop_that_never_ends(tmp_path, target):
    s = Script(step=[])
    count = s.repeat("", True, lambda t, _, x: (t.Less(x, 3.0), t.Add(x, "step")), 0.0)
    tensorize.compile(s.model(count), target).save(tmp_path / "m.tzm")
    code = """
    model = tensorize.load(sys.argv[1])
    count = lambda step: [*model.run({"step": np.array(step, "float32")}).values()]
    assert count(1) == count(1) == [4]
    interrupted(lambda: count(0), lambda start=time.time(): time.time() > start + 1)
    wait_for_the_work_to_end()
    assert count(2) == [6]
    """
    in_a_new_process(code, tmp_path / "m.tzm")


def test_a_profiler_may_start_after_runs_that_end_and_that_are_interrupted(tmp_path):
    (script := tmp_path / "spinner.py").write_text(SPINNER.format(loop="serial"))
    code = """
    import cProfile
    model = tensorize.compile(sys.argv[1])
    spin = lambda count: model.run({"count": np.array([count])})["out"].tolist()
    interrupted(lambda: spin(1 << 60), once_busy())
    wait_for_the_work_to_end()
    assert spin(1) == cProfile.Profile().runcall(spin, 1) == [2] * 4
    """
    in_a_new_process(code, script)


def test_a_large_run_after_small_ones(tmp_path):
    code = """
    from tvm import te
    size = te.var("size", "int64")
    a, k = te.placeholder((size,), "float32", "a"), te.reduce_axis((0, size))
    total = te.compute((size,), lambda i: te.sum(te.abs(a[i] - a[k]), k), "total")
    model = tensorize.compile(te.create_prim_func([a, total]))
    run = lambda size: model.run({"a": np.arange(size, dtype="float32")})["total"].tolist()
    assert run(3) == run(3) == [3, 2, 3]
    interrupted(lambda: run(1 << 23), once_busy())
    wait_for_the_work_to_end()
    assert run(3) == [3, 2, 3]
    """
    in_a_new_process(code)


def test_a_compile_that_is_stuck_in_native_code(tmp_path):
    code = """
    import tensorize.targets.cpu.target as cpu
    usual, stuck = cpu.to_llvm, threading.Event()
    cpu.to_llvm = lambda *_: (stuck.set(), ctypes.CDLL(None).pause())
    interrupted(lambda: tensorize.compile("k,k", sizes="k=4"), stuck.is_set)
    cpu.to_llvm = usual
    model = tensorize.compile("k,k", sizes="k=4")
    print(*model.run({x.name: np.ones(4, "float32") for x in model.inputs}).values())
    """
    assert in_a_new_process(code, TMPDIR=str(tmp_path)) == ["4.0"]
    assert not os.listdir(tmp_path)


def test_a_call_that_returns_as_the_process_exits(tmp_path):
    source = 'extern "C" void call(int late(), void f()) noexcept { while (!late()); f(); }'
    build = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "a"]
    subprocess.run(build, input=source, text=True, check=True)
    code = """
    import tensorize.targets.cpu.target as cpu
    stuck, library = threading.Event(), ctypes.CDLL(sys.argv[1])
    python = ctypes.pythonapi
    is_late = getattr(python, "Py_IsFinalizing", None) or python._Py_IsFinalizing
    cpu.to_llvm = lambda *_: (stuck.set(), library.call(is_late, python.PyGILState_Ensure))
    interrupted(lambda: tensorize.compile("k,k", sizes="k=4"), stuck.is_set)
    """
    in_a_new_process(code, tmp_path / "a")


def test_a_compile_after_one_that_was_interrupted_as_tvm_loaded():
    code = """
    interrupted(lambda: tensorize.compile("k,k", sizes="k=4"), lambda: "tvm.ir.expr" in sys.modules)
    print(tensorize.compile("k,k", sizes="k=4").target)
    """
    assert in_a_new_process(code) == ["host"]


@pytest.fixture
def hanging_linker(tmp_path, monkeypatch):
    """It has a child of its own, and both ignore being asked to end."""
    ids = tmp_path / "ids"
    script = f"#!/bin/sh\ntrap '' INT TERM\nsleep 999 &\necho $$ $! > {ids}.new\n"
    (tmp_path / "cc").write_text(f"{script}mv {ids}.new {ids}\nwait\n")
    (tmp_path / "cc").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return ids


def assert_ended(ids):
    for number in map(int, ids.read_text().split()):
        for _ in range(10 * PATIENCE):
            try:
                if psutil.Process(number).status() == psutil.STATUS_ZOMBIE:
                    break
            except psutil.NoSuchProcess:
                break
            time.sleep(0.1)
        else:
            pytest.fail(f"The process {number} is left.")


def test_only_the_compiles_own_processes_are_killed(hanging_linker):
    code = """
    import subprocess
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as mine:
        is_linking = lambda: os.path.exists(sys.argv[1])
        interrupted(lambda: tensorize.compile("k,k", sizes="k=4"), is_linking)
        wait_for_the_work_to_end()
    print(mine.returncode)
    """
    assert in_a_new_process(code, hanging_linker) == ["0"]
    assert_ended(hanging_linker)


def interrupted_command(is_ready, *arguments):
    with subprocess.Popen([*COMMAND, *arguments, "--json"], stdout=subprocess.PIPE) as process:
        try:
            while not is_ready(psutil.Process(process.pid)):
                assert process.poll() is None
                time.sleep(0.01)
            process.send_signal(signal.SIGINT)
            assert process.wait(PATIENCE) == json.load(process.stdout)["exit_status"] == 130
        finally:
            process.kill()


def test_the_compile_command(hanging_linker, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    output = scratch / "m.tzm"
    interrupted_command(
        lambda _: hanging_linker.exists(), "compile", "k,k", "--size=k=4", "-o", output
    )
    assert_ended(hanging_linker)
    assert not os.listdir(scratch)


def test_the_run_command(tmp_path):
    (script := tmp_path / "spinner.py").write_text(SPINNER.format(loop="parallel"))
    tensorize.compile(script).save(tmp_path / "m.tzm")
    np.savez(tmp_path / "in.npz", count=[1 << 60])

    def is_running(process):
        return any("tensorize-model" in x.path for x in process.memory_maps())

    interrupted_command(is_running, "run", tmp_path / "m.tzm", "--inputs", tmp_path / "in.npz")


def test_a_job_that_fails_leaves_the_others_to_end_quietly():
    release = threading.Event()
    with Threads(2) as pool:
        results = pool.map(lambda job: job(), [lambda: 1 / 0, release.wait])
        futures = [worker.future for worker in pool._workers]
        with pytest.raises(ZeroDivisionError):
            list(results)
        release.set()
    assert futures[1].result() is True
