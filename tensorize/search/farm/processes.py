"""The processes of a farm: TVM's RPC tracker, and TVM's RPC server with one function more."""

from __future__ import annotations

import functools
import json
import socket
import threading
from collections.abc import Callable
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi
from tvm.rpc.server import PopenRPCServerState
from tvm.rpc.tracker import PopenTrackerServerState

from tensorize.runtime.parent import end_with_parent
from tensorize.search.farm.address import Address
from tensorize.search.trials.isolation import Failure, isolated
from tensorize.search.trials.timing import describe
from tensorize.search.trials.whole_model import compare_models, time_models
from tensorize.search.trials.workshop import race_files
from tensorize.support.errors import MissingToolError, TensorizeError
from tensorize.support.interrupts import interruptibly

FUNCTION = "tensorize.measure"
SERVER_PORTS = 9200, 9400
_MEASUREMENTS = {x.__name__: x for x in (describe, race_files, compare_models, time_models)}


def run_tracker(host: str, port: int, say: Callable[[str], None]) -> None:
    """Until the process ends. Port 0 takes any that is free."""
    with_port = functools.partial(PopenTrackerServerState, host, silent=True)
    tracker = _listening(with_port, host, port, (9190, 9200))
    say(f"The tracker listens on {Address(host, tracker.port)}.")
    tracker.thread.join()


def run_server(
    tracker: Address, key: str, host: str, port: int, say: Callable[[str], None]
) -> None:
    """Until the process ends."""
    try:
        socket.create_connection((tracker.host, tracker.port), timeout=10).close()
    except OSError as error:
        raise tracker.unreachable(error) from None
    tvm_ffi.register_global_func(FUNCTION, _measure, override=True)
    threading.excepthook = lambda failed: say(f"Starting afresh, after: {failed.exc_value}")
    settings = {"tracker_addr": (tracker.host, tracker.port), "key": key, "silent": True}
    with_port = functools.partial(PopenRPCServerState, host, **settings)
    # TVM's server stops for good when a client vanishes, or the tracker is away for a minute.
    while True:
        server = _listening(with_port, host, port, SERVER_PORTS)
        say(f"The server for '{key}' listens on {Address(host, server.port)}.")
        server.thread.join()
        server.sock.close()


def _listening(start: Callable[..., Any], host: str, port: int, usual: tuple[int, int]) -> Any:
    first, end = (port, port + 1) if port else usual
    try:
        # It runs in a daemon thread, so TVM's threads are daemons too, and do not outlive Ctrl-C.
        return interruptibly(lambda: start(port=first, port_end=end))
    except (OSError, ValueError, OverflowError) as error:
        raise TensorizeError(
            f"Cannot listen on {Address(host, first)} ({error}). Give --host an address of this "
            "machine, and --port a number that is free."
        ) from None


def _measure(text: str) -> str:
    """Runs in the session's own process and folder, where the client has uploaded the files."""
    end_with_parent()
    request, release = json.loads(text), metadata.version("tensorize")
    if request["release"] != release:
        return json.dumps({"error": f"it runs tensorize {release}. Install {request['release']}."})
    paths = [Path(name) for name in request["files"]]

    def job() -> Any:
        function = _MEASUREMENTS[request["function"]]
        return describe(paths[:1], *request["conditions"]), function(paths, *request["arguments"])

    try:
        (outcome,) = isolated([job], request["limit"])
    except MissingToolError as error:
        return json.dumps({"error": str(error)})
    if isinstance(outcome, Failure):
        return json.dumps({"failure": asdict(outcome)})
    device, result = outcome
    if isinstance(result, Failure):
        return json.dumps({"device": device, "failure": asdict(result)})
    return json.dumps({"device": device, "result": result}, default=np.ndarray.tolist)
