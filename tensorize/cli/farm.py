"""The commands that start a farm's processes."""

import os
import sys
from typing import Annotated

from typer import Option

from tensorize.cli.flags import Json

Host = Annotated[str, Option(metavar="ADDRESS", help="Where to listen. 0.0.0.0 is everywhere.")]
LOOPBACK = "127.0.0.1"


def tracker(
    host: Host = LOOPBACK,
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 9190,
    json: Json = False,
) -> None:
    """Start the tracker, which hands servers to `tune --runner rpc://...`."""
    from tensorize.search.farm.processes import run_tracker

    run_tracker(host, port, _say)


def server(
    key: Annotated[str, Option("--key", metavar="KEY", help="Names this kind of machine.")],
    tracker: Annotated[str, Option(metavar="HOST:PORT")] = f"{LOOPBACK}:9190",
    host: Host = LOOPBACK,
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 0,
    json: Json = False,
) -> None:
    """Offer this machine to a tracker. It runs whatever code it is sent."""
    from tensorize.search.farm.address import Address, check_key
    from tensorize.search.tuning import SINGLE_THREADED

    address = Address.parse(tracker)
    check_key(key)
    os.environ.update(SINGLE_THREADED)
    from tensorize.search.farm.processes import run_server

    if host != LOOPBACK:
        _say("warning: anyone who can reach this server can run code on this machine.")
    run_server(address, key, host, port, _say)


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
