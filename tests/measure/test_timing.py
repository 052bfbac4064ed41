import hashlib
import itertools
import threading

from tensorize.measure import timing


class Clock:
    """Time that passes only when an engine says so."""

    def __init__(self, monkeypatch):
        self.now, self.events = 0.0, []
        monkeypatch.setattr(timing.time, "perf_counter", lambda: self.now)
        monkeypatch.setattr(timing, "wait_until_quiet", lambda _: not self.events.append("wait"))

    def engine(self, name, seconds):
        def run():
            is_cold = self.events[-1] == "wait"
            self.now += seconds * (2 if is_cold else 1)
            self.events.append(name)

        return run


def test_turns_alternate_with_a_wait_between_and_cold_calls_are_not_timed(monkeypatch):
    clock = Clock(monkeypatch)
    engines = {"tiny": clock.engine("tiny", 2**-16), "slow": clock.engine("slow", 0.25)}
    timings = timing.interleave(engines, seconds=0.1)
    turns = [name for name, _ in itertools.groupby(clock.events)]
    assert set(turns[::2]) == {"wait"}
    assert turns[1::2][:4] == ["tiny", "slow", "slow", "tiny"]
    assert {name: set(x) for name, x in timings.samples.items()} == {
        "tiny": {2**-16},
        "slow": {0.25},
    }
    assert clock.events.count("tiny") > 10 * len(timings.samples["tiny"])


def test_a_spinning_thread_is_seen():
    started, stop = threading.Event(), threading.Event()

    def spin():
        started.set()
        while not stop.is_set():
            hashlib.pbkdf2_hmac("sha256", b"", b"", 500_000)  # holds no lock meanwhile

    thread = threading.Thread(target=spin)
    thread.start()
    started.wait()
    try:
        assert not timing.wait_until_quiet(0.05)
    finally:
        stop.set()
        thread.join()
    assert timing.wait_until_quiet(60)
