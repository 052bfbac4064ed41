"""Where a farm's tracker is, as users write it."""

from __future__ import annotations

from typing import NamedTuple
from urllib.parse import urlsplit

from tensorize.support.errors import MissingToolError, TensorizeError

TRACKER_PORT = 9190


class Address(NamedTuple):
    host: str
    port: int

    @staticmethod
    def parse(text: str) -> Address:
        try:
            parts = urlsplit(text if "//" in text else f"//{text}")
            if parts.hostname:
                return Address(parts.hostname, parts.port or TRACKER_PORT)
        except ValueError:
            pass
        raise TensorizeError(f"'{text}' names no tracker. Write HOST:PORT, as in 127.0.0.1:9190.")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def unreachable(self, cause: object) -> MissingToolError:
        return MissingToolError(
            f"No tracker answers at {self} ({cause}). Start one with `tensorize farm tracker`."
        )


def check_key(key: str) -> str:
    # TVM's protocol splits at colons and spaces.
    if not key or not all(x.isascii() and (x.isalnum() or x in "_-.") for x in key):
        raise TensorizeError(f"'{key}' is no key. Use letters, digits, '_', '-' and '.'.")
    return key


def parse_farm(runner: str) -> tuple[Address, str]:
    """The tracker and the key of `rpc://HOST:PORT/KEY`."""
    tracker, _, key = runner[len("rpc://") :].partition("/")
    if not key:
        raise TensorizeError(f"--runner {runner} names no key. Write rpc://HOST:PORT/KEY.")
    return Address.parse(tracker), check_key(key.rstrip("/"))
