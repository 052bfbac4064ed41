import json
import re
import signal
import socket
import subprocess
import time

import psutil
import pytest
from support.command_line import COMMAND, refusal

import tensorize
from tensorize.search.records.database import Database
from tensorize.support.errors import MissingToolError

PRODUCT = ["mk,kn->mn", "--size", "m=24,n=80,k=48"]


@pytest.fixture
def start():
    processes = []

    def started(*arguments):
        process = subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True)
        processes.append(process)
        return process, re.search(r"listens on (\S+)\.", process.stderr.readline())[1]

    yield started
    for process in processes:
        process.kill()
        process.communicate()


def listening(process):
    return {
        x.laddr.ip for x in psutil.Process(process.pid).net_connections() if x.status == "LISTEN"
    }


def test_a_run_completes_when_one_of_two_servers_is_killed(start, tmp_path):
    tracker, address = start("farm", "tracker", "--port", "0")
    servers = [start("farm", "server", "--tracker", address, "--key", "cpu")[0] for _ in range(2)]
    assert [listening(x) for x in (tracker, *servers)] == [{"127.0.0.1"}] * 3
    with pytest.raises(MissingToolError, match=r"no server for 'gpu'\. It has: cpu"):
        tensorize.tune(
            PRODUCT[0], sizes=PRODUCT[2], runner=f"rpc://{address}/gpu", db=tmp_path / "x"
        )

    flags = ["--runner", f"rpc://{address}/cpu", "--trials", "10", "--threads", "1", "--json"]
    command = [*COMMAND, "tune", *PRODUCT, *flags, "--db", tmp_path / "farm.db"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as tune:
        next(line for line in tune.stderr if line.startswith(b"Trial"))
        victim = psutil.Process(servers[0].pid)
        while not victim.children() and tune.poll() is None:  # until it is in the middle of one
            time.sleep(0.005)
        assert tune.poll() is None
        victim.kill()
        result = json.loads(tune.communicate()[0])
    assert (result["trials"], result["failed"], result["evidence"]) == (10, 0, "hardware")
    assert len(Database(tmp_path / "farm.db").records()) == 10
    assert tensorize.verify(PRODUCT[0], sizes=PRODUCT[2], db=tmp_path / "farm.db").ok
    for process in (servers[1], tracker):
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130


def test_an_absent_tracker_is_named(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        runner = f"rpc://127.0.0.1:{closed.getsockname()[1]}/cpu"
        message = refusal("tune", *PRODUCT, "--runner", runner, "--db", tmp_path / "x", status=3)
    assert "tensorize farm tracker" in message and not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    ("runner", "message"),
    [
        ("farm", "There is no runner"),
        ("rpc://127.0.0.1:9190", "names no key"),
        ("rpc://127.0.0.1:port/cpu", "names no tracker"),
        ("rpc:///cpu", "names no tracker"),
        ("rpc://127.0.0.1:9190/a b", "is no key"),
    ],
)
def test_a_runner_that_is_miswritten_is_named(runner, message):
    assert message in refusal("tune", *PRODUCT, "--runner", runner)
