"""Build here, and measure on the servers that a tracker knows."""

from __future__ import annotations

import functools
import json
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from tvm import rpc

from tensorize.kernels.kernel import Config
from tensorize.search.extract import Form
from tensorize.search.farm.address import parse_farm
from tensorize.search.farm.processes import FUNCTION
from tensorize.search.records.record import spell
from tensorize.search.task import Task
from tensorize.search.trials.isolation import Failure
from tensorize.search.trials.workshop import Measurement, Workshop
from tensorize.support import host
from tensorize.support.errors import MissingToolError, TensorizeError

# A measurement goes to so many servers in turn before the farm is given up.
ATTEMPTS = 4
# For the tracker to answer; for a server to come back; for a free server and the upload.
GREETING_SECONDS, GRACE_SECONDS, QUEUE_SECONDS = 15.0, 20.0, 300.0


class RemoteWorkshop(Workshop):
    """A server that is lost is no fault of the candidate, which goes to another."""

    def __init__(
        self, forms: Mapping[Task, list[Form]], folder: Path, threads: int | None, runner: str
    ) -> None:
        super().__init__(forms, folder, threads)
        self.tracker, self.key = parse_farm(runner)
        self._device: Any = None
        self._servers = 1
        self._built: list[tuple[Task, Config]] = []
        self._raced: dict[tuple[Task, str], Any] = {}

    def device(self, task: Task) -> tuple[str, int]:
        (servers,) = self.in_children([self._greet], GREETING_SECONDS)
        if isinstance(servers, Failure):
            raise self.tracker.unreachable(servers.message)
        name, threads = super().device(task)
        if self.chip.name == "host" and name != host.processor():
            raise TensorizeError(
                f"The target is this machine's {host.processor()}, and the servers for "
                f"'{self.key}' have an {name}. Name their chip with --target."
            )
        return name, threads

    def build(self, task: Task, wanted: Sequence[tuple[Config, int]]) -> list[Failure | None]:
        failures = super().build(task, wanted)
        pairs = zip(wanted, failures, strict=True)
        self._built += [(task, config) for (config, form), x in pairs if not x and not form]
        return failures

    def race(self, task: Task, config: Config, form: int, proof: bool) -> Any:
        """The candidates that wait for their first race go to the other servers meanwhile."""
        if proof:
            return super().race(task, config, form, proof)
        if (task, spell(config)) not in self._raced:
            waiting = [x for x in self._built if x != (task, config)]
            batch = [(task, config), *waiting[: self._servers - 1]]
            self._built = waiting[self._servers - 1 :]
            results = self.measure([self.race_of(*x, form, proof) for x in batch])
            self._raced |= {(t, spell(c)): x for (t, c), x in zip(batch, results, strict=True)}
        return self._raced.pop((task, spell(config)))

    def discard(self, task: Task, config: Config) -> None:
        self._built = [x for x in self._built if x != (task, config)]
        super().discard(task, config)

    def measure(self, measurements: Sequence[Measurement]) -> list[Any]:
        answers: dict[int, Any] = {}
        for _ in range(ATTEMPTS):
            due = {at: x for at, x in enumerate(measurements) if at not in answers}
            jobs: list[Callable[[], Any]] = [functools.partial(self._ask, x) for x in due.values()]
            limit = max(x.limit for x in due.values()) + QUEUE_SECONDS
            for at, answer in zip(due, self.in_children(jobs, limit), strict=True):
                if isinstance(answer, Failure):
                    lost = answer
                else:
                    answers[at] = self._result(answer)
            if len(answers) == len(measurements):
                return [answers[at] for at in range(len(measurements))]
        raise MissingToolError(
            f"The servers for '{self.key}' were lost {ATTEMPTS} times in a row ({lost.message}). "
            "Check that this machine can reach their --host, and run the same command to go on."
        )

    def _result(self, answer: Mapping[str, Any]) -> Any:
        if "error" in answer:
            raise MissingToolError(f"A server for '{self.key}' cannot measure: {answer['error']}")
        self._servers = answer["servers"]
        self._device = self._device or answer.get("device")
        if answer.get("device", self._device) != self._device:
            kinds = (f"{name} on {n} threads" for name, n in (self._device, answer["device"]))
            raise TensorizeError(
                f"The servers for '{self.key}' differ: {' and '.join(kinds)}. "
                "Give each kind of machine its own key."
            )
        return Failure(**answer["failure"]) if "failure" in answer else answer["result"]

    # TVM's client blocks without a limit, so what follows runs in child processes.

    def _connect(self) -> Any:
        try:
            socket.create_connection(self.tracker, GREETING_SECONDS).close()
            return rpc.connect_tracker(*self.tracker)
        except (OSError, RuntimeError) as error:
            raise self.tracker.unreachable(error) from None

    def _count(self, summary: Mapping[str, Any]) -> int:
        return sum(x["key"] == f"server:{self.key}" for x in summary["server_info"])

    def _greet(self) -> None:
        if not self._count(summary := self._connect().summary()):
            keys = sorted({x["key"].removeprefix("server:") for x in summary["server_info"]})
            raise self._no_server(f" It has: {', '.join(keys)}." if keys else "")

    def _no_server(self, others: str = "") -> MissingToolError:
        return MissingToolError(
            f"The tracker at {self.tracker} has no server for '{self.key}'.{others} Start one "
            f"with `tensorize farm server --tracker {self.tracker} --key {self.key}`."
        )

    def _await_server(self, tracker: Any) -> int:
        """The tracker's own queue would wait for ever once all servers are gone."""
        last_seen = time.monotonic()
        while True:
            summary = tracker.summary()
            if summary["queue_info"].get(self.key, {}).get("free"):
                return max(1, self._count(summary))
            if self._count(summary):
                last_seen = time.monotonic()
            elif time.monotonic() > last_seen + GRACE_SECONDS:
                raise self._no_server()
            time.sleep(0.02)

    def _ask(self, measurement: Measurement) -> Any:
        request = {
            "release": metadata.version("tensorize"),
            "function": measurement.function.__name__,
            "files": [path.name for path in measurement.paths],
            "arguments": measurement.arguments,
            "conditions": self.conditions,
            "limit": measurement.limit,
        }
        tracker = self._connect()
        try:
            servers = self._await_server(tracker)
            timeout = measurement.limit + QUEUE_SECONDS
            session = tracker.request(self.key, session_timeout=timeout, max_retry=1)
            try:
                function = session.get_function(FUNCTION)
            except AttributeError:
                return {"error": "it is TVM's own. Start it with `tensorize farm server`."}
            for path in measurement.paths:
                session.upload(str(path))
            return json.loads(function(json.dumps(request))) | {"servers": servers}
        except (OSError, RuntimeError) as error:
            return Failure((str(error).strip().splitlines() or ["no answer"])[-1])
