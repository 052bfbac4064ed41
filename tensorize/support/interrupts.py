"""Let Ctrl-C end work that is inside native code.

Python raises KeyboardInterrupt only in the main thread, and only between its own instructions. So
long work has a thread of its own, and the main thread just waits. Once that is interrupted, the
work's child processes are killed and an exception is raised in its threads. A call into a library
such as LLVM cannot be cut short safely: it runs to its end unseen, and its result is dropped.
"""

from __future__ import annotations

import atexit
import contextvars
import ctypes
import functools
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
# It is given a thread's native id, and called until that thread has left the native code.
Stop = Callable[[int], None]

# A thread's default may be a quarter of the main thread's, and TVM recurses deeply.
STACK_BYTES = 16 << 20
POLL_SECONDS, CLEANUP_SECONDS, INSIST_SECONDS = 0.2, 0.1, 1.0


def interruptible(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        return interruptibly(functools.partial(function, *arguments, **options))

    return call


def interruptibly(work: Callable[[], Result], stop: Stop | None = None) -> Result:
    thread = threading.current_thread()
    if isinstance(thread, _Worker):
        outer, thread.stop = thread.stop, stop
        try:
            return work()
        finally:
            thread.stop = outer
    # A debugger or a profiler sees only the thread that it was started in.
    if thread is not threading.main_thread() or sys.gettrace() or sys.getprofile():
        return work()
    worker = _Worker(work, stop)
    try:
        worker.begin()
        worker.wait()
    except BaseException:
        _abandon([worker])
        raise
    return worker.future.result()


class Threads(Executor):
    """As ThreadPoolExecutor, but its jobs end with the work that started them."""

    def __init__(self, count: int) -> None:
        self._free, self._workers = threading.Semaphore(count), list[_Worker]()

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        self._free.acquire()
        self._workers.append(worker := _Worker(functools.partial(function, *arguments, **options)))
        worker.future.add_done_callback(lambda _: self._free.release())
        worker.begin()
        return worker.future

    def __exit__(self, kind: Any, *_: Any) -> None:
        if kind is KeyboardInterrupt:
            return _abandon(self._workers)
        for worker in self._workers:
            worker.wait()


class _Abandoned(BaseException):
    pass


class _Worker(threading.Thread):
    _sizing = threading.Lock()

    def __init__(self, work: Callable[[], Any], stop: Stop | None = None) -> None:
        super().__init__(name="tensorize", daemon=True)
        self.future, self.stop, self.helpers = Future[Any](), stop, list[_Worker]()
        self.future.set_running_or_notify_cancel()  # a failed `map` would cancel it as it runs
        self._work, self._context = work, contextvars.copy_context()
        # An exception may be raised in it only while it works, and by one who holds the lock.
        self._is_working, self._changing = False, threading.Lock()
        self._raised_at, self._killed = -INSIST_SECONDS, set[int]()
        self._done, self.is_unwanted = threading.Event(), False

    def begin(self) -> None:
        if isinstance(parent := threading.current_thread(), _Worker):
            parent.helpers = [*(x for x in parent.helpers if x.is_alive()), self]
        with self._sizing:
            usual = threading.stack_size(STACK_BYTES)
            try:
                return self.start()
            except RuntimeError:
                pass
            finally:
                threading.stack_size(usual)
        self.run()  # no thread can be had

    def run(self) -> None:
        try:
            try:
                self._is_working = True
                if self.is_unwanted:
                    raise _Abandoned
                result = self._context.run(self._work)
            finally:
                with self._changing:
                    self._is_working = False
                    if self._raised_at > -INSIST_SECONDS:
                        _take_pending()
            self.future.set_result(result)
        except BaseException as error:
            self._is_working = False
            self.future.set_exception(error)
        finally:
            del self._work
            self.stop = None
            self._done.set()

    def wait(self) -> None:
        """An interrupted `join` takes the thread for ended, and a signal may go to any thread."""
        while self.is_alive():
            if self._done.wait(POLL_SECONDS):
                self.join()

    def tree(self) -> Iterator[_Worker]:
        yield self
        for helper in self.helpers:
            yield from helper.tree()

    def disturb(self) -> set[int]:
        """Gives the processes to kill. An exception awaits it, lest it take them for broken."""
        with self._changing:
            if not (self._is_working and self.ident and self.native_id) or _imports(self.ident):
                return set()
            children = _children_of(self.native_id) - self._killed
            # TVM may turn the exception into one that is caught.
            if children or time.monotonic() > self._raised_at + INSIST_SECONDS:
                _raise_in(self.ident)
                self._raised_at = time.monotonic()
        self._killed |= children
        if stop := self.stop:
            stop(self.native_id)
        return children


def _raise_in(thread: int) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(_Abandoned))


def _take_pending() -> None:
    """To withdraw an exception leaves a flag set in Python 3.11, on which profilers then spin."""
    with suppress(_Abandoned):
        _raise_in(threading.get_ident())
        while True:
            time.sleep(0)


def _imports(thread: int) -> bool:
    """A package that is left half imported, as TVM, may never load again in this process."""
    frames = traceback.walk_stack(sys._current_frames().get(thread))
    return any(frame.f_code.co_filename.startswith("<frozen importlib") for frame, _ in frames)


def _children_of(thread: int) -> set[int]:
    with suppress(OSError):
        return set(map(int, Path(f"/proc/self/task/{thread}/children").read_text().split()))
    return set()


def _kill(children: set[int]) -> None:
    """With their own children. Compilers remove their temporary files if they are asked first."""
    if not children:
        return
    import psutil

    processes = []
    for number in children:
        with suppress(psutil.Error):
            (child := psutil.Process(number)).suspend()
            processes += [*child.children(recursive=True), child]
    for step, seconds in ("terminate", 0), ("resume", 0.05), ("kill", 0):
        for process in processes:
            with suppress(psutil.Error):
                getattr(process, step)()
        time.sleep(seconds)


def _abandon(workers: Sequence[_Worker]) -> None:
    def end() -> None:
        while alive := [x for worker in workers for x in worker.tree() if x.is_alive()]:
            _kill({child for worker in alive for child in worker.disturb()})
            has_tried.set()
            time.sleep(0.002)
        atexit.unregister(hurry)
        has_tried.set()

    for worker in workers:  # one may be about to start
        worker.is_unwanted = True
    has_tried = threading.Event()
    atexit.register(hurry := functools.partial(_exit_past_native_code))
    (ender := threading.Thread(target=end, name="tensorize", daemon=True)).start()
    has_tried.wait(INSIST_SECONDS)
    ender.join(CLEANUP_SECONDS)


def _exit_past_native_code() -> None:
    """For a process that ends while one of its threads is still inside a library."""
    libc = ctypes.CDLL(None)
    # Python unwinds a thread that comes back too late, and C++ answers that with std::terminate.
    ctypes.CDLL("libstdc++.so.6")._ZSt13set_terminatePFvvE(libc.pause)
    # The library's destructors would pull its memory from under the thread.
    libc.fflush(None)
    libc.on_exit(libc._exit, None)
