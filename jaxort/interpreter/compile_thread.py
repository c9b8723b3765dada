"""The thread that compiles kernels while their reference implementations serve the calls."""

import sys
import threading
import weakref
from typing import Protocol

from jaxort import forking

# Tracing a kernel holds the GIL, and NumPy releases it around most operations. At Python's default
# interval, a call would wait 5 ms to get it back each time.
_SWITCH_INTERVAL_SECONDS = 5e-5


class Task(Protocol):
    priority: float

    def compile_variant(self) -> None: ...


class _CompileThread:
    """Runs the task of the highest priority first. The thread exists only while there are tasks.

    Tasks are held weakly, so they end with their session. At exit, only the current one finishes.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tasks: weakref.WeakSet[Task] = weakref.WeakSet()
        self._thread: threading.Thread | None = None

    def submit_task(self, task: Task) -> None:
        with self._lock:
            self._tasks.add(task)
        self.start_thread()

    def start_thread(self) -> None:
        with self._lock:
            if self._tasks and self._thread is None and threading.main_thread().is_alive():
                thread = threading.Thread(target=self._run_tasks, name="jaxort-kernels")
                thread.daemon = False
                thread.start()
                self._thread = thread  # Only now may `wait_until_idle` join it.

    def is_idle(self) -> bool:
        return self._thread is None

    def wait_until_idle(self) -> None:
        while thread := self._thread:
            thread.join()

    def reset_after_fork(self) -> None:
        """The pending tasks remain, for `start_thread`."""
        self._lock, self._thread = threading.Lock(), None

    def _run_tasks(self) -> None:
        while self._run_next_task():
            pass

    def _run_next_task(self) -> bool:
        with forking.delay_fork():
            if (task := self._pop_task()) is None:
                return False
            interval = sys.getswitchinterval()
            sys.setswitchinterval(min(interval, _SWITCH_INTERVAL_SECONDS))
            try:
                task.compile_variant()
            finally:
                sys.setswitchinterval(interval)
            return True

    def _pop_task(self) -> Task | None:
        with self._lock:
            task = max(self._tasks, key=lambda task: task.priority, default=None)
            if task is None or not threading.main_thread().is_alive():
                self._thread = None
                return None
            self._tasks.remove(task)
            return task


_INSTANCE = _CompileThread()
submit_task, wait_until_idle = _INSTANCE.submit_task, _INSTANCE.wait_until_idle
start_thread, is_idle = _INSTANCE.start_thread, _INSTANCE.is_idle
forking.call_in_child(_INSTANCE.reset_after_fork)
