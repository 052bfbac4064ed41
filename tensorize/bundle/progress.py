"""The results so far, kept in a file that a later run goes on from. Bundles carry this file."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path

from tensorize.bundle.format import RESULTS_FORMAT, VERSION, Json
from tensorize.bundle.summary import has_run
from tensorize.support.errors import TensorizeError
from tensorize.support.files import write_whole

# An item of work is a variant's number, or a peer. A case has a peer if it has this key.
PEERS = {"cublas": "gemm", "pytorch": "pytorch_model"}
# What the results repeat from the manifest.
CASE_KEYS = ("name", "key", "instruction", "instructions", "macs", "reference", *PEERS.values())
VARIANT_KEYS = ("config", "features", "label", "estimate")
DEVICE_KEYS = ("device", "device_target", "evidence")

Item = int | str


class Progress:
    """Time on a GPU is dear, so a file is only ever added to, and only by a run of its own kind."""

    def __init__(self, path: str, manifest: Json, wanted: Sequence[int], timed: bool) -> None:
        self._path, self._wanted, self._timed, self._lock = path, wanted, timed, ExitStack()
        self.results: Json = {
            "format": RESULTS_FORMAT,
            "version": VERSION,
            **{key: manifest[key] for key in ("target", "chip", "release")},
            "date": datetime.now(UTC).isoformat(timespec="microseconds"),
            "bundle": hashlib.sha256(json.dumps(manifest).encode()).hexdigest()[:24],
            "timed": timed,
        }
        self._cases = {number: _blank(number, manifest["cases"][number]) for number in wanted}
        self.resumes = os.path.isfile(path) and os.path.getsize(path) > 0
        if self.resumes:
            self._resume()
        self.results["cases"] = [self._cases[number] for number in sorted(self._cases)]

    def _resume(self) -> None:
        try:
            self._hold()
            earlier = json.loads(Path(self._path).read_bytes())
            if any(earlier[key] != self.results[key] for key in ("bundle", "timed")):
                raise self._in_the_way("is from another bundle, or another kind of run")
            self.results = earlier
            self._cases |= {int(case["number"]): case for case in earlier["cases"]}
            is_complete = not self.work_left()
        except BlockingIOError:
            raise self._in_the_way("another run is writing to it") from None
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise self._in_the_way("holds no run of this bundle") from None
        if is_complete:
            raise self._in_the_way("is complete")

    def _hold(self) -> None:
        """Each write makes a new file, which needs a new lock."""
        self._lock.close()
        descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        self._lock.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:  # this file system has no locks
            pass

    def _in_the_way(self, why: str) -> TensorizeError:
        return TensorizeError(
            f"{self._path} exists, and {why}. Move it aside, or give another name with -o."
        )

    def case(self, number: int) -> Json:
        return self._cases[number]

    def work_left(self) -> list[tuple[int, list[Item]]]:
        work = []
        for number in self._wanted:
            case = self._cases[number]
            variants = case["variants"]
            items: list[Item] = [at for at, x in enumerate(variants) if not has_run(x)]
            if self._timed:
                items += [peer for peer, key in PEERS.items() if case.get(key) and peer not in case]
            if items:  # after a restart, a default that had passed runs again, for the rest
                work.append((number, [0, *items] if variants[0].get("ok") else items))
        return work

    def on_device(self, description: Json) -> None:
        if _kept(self.results, DEVICE_KEYS) not in ({}, _kept(description, DEVICE_KEYS)):
            raise self._in_the_way(f"was begun on another device ({self.results['device']})")
        self.results |= description

    def record(self, number: int, item: Item, result: Json) -> None:
        case = self._cases[number]
        if isinstance(item, str):
            case[item] = result
        else:
            known = _kept(case["variants"][item], VARIANT_KEYS)
            verdict = {} if "skipped" in result else {"ok": "failure" not in result}
            case["variants"][item] = known | verdict | result
        write_whole(self._path, json.dumps(self.results))
        with suppress(OSError):
            self._hold()


def _kept(entry: Json, keys: Sequence[str]) -> Json:
    return {key: entry[key] for key in keys if key in entry}


def _blank(number: int, case: Json) -> Json:
    variants = [_kept(x, VARIANT_KEYS) for x in case["variants"]]
    return _kept(case, CASE_KEYS) | {"number": number, "variants": variants}
