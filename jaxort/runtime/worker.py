"""Compiles in a worker process, while an existing program serves the calls.

A thread would not do. Tracing holds the GIL, and a thread inside XLA can neither be stopped when
its session ends or the interpreter exits, nor be limited in time and memory.
"""

import atexit
import concurrent.futures
import contextlib
import functools
import logging
import os
import pickle
import queue
import selectors
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from typing import IO, Any, NamedTuple, cast

from jaxort import forking, host_resources

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 10  # The process waits this long for another job, as it is slow to start.
_POLL_SECONDS = 0.2

# It is pickled, and called in the worker process. Its result must not be a string.
type Job = Callable[[], object]


class _Task(NamedTuple):
    owner: weakref.ref[Any]
    create_job: Callable[[Any], Job | None]
    install: Callable[[Any, Any], None]
    future: concurrent.futures.Future[None]


class _Worker:
    """Runs one job at a time. Its process lives only while there are jobs."""

    def __init__(self) -> None:
        self.tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._process: subprocess.Popen[bytes] | None = None
        self._exit_lock = threading.Lock()
        self._job_lock = threading.Lock()
        threading.Thread(target=self._run_tasks, name="jaxort-worker", daemon=True).start()
        atexit.register(self._stop_at_exit)
        forking.call_in_child(self._reset_after_fork)

    def run_job_now(self, job: Job) -> object:
        """Waits for `job` on the calling thread. A worker runs either such jobs or `tasks`."""
        with forking.delay_fork(), self._job_lock:
            try:
                return self._run_job(job, weakref.ref(self))
            except BaseException:
                self._stop_process()
                raise
            finally:
                self.tasks.put(None)  # Restarts the idle timeout.

    def _run_tasks(self) -> None:
        while True:
            try:
                if task := self.tasks.get(timeout=_IDLE_SECONDS if self._process else None):
                    self._run_task(task)
            except queue.Empty:
                with self._job_lock:
                    self._stop_process()

    def _run_task(self, task: _Task) -> None:
        try:
            with forking.delay_fork(), self._exit_lock:
                job = task.create_job(owner) if (owner := task.owner()) is not None else None
                del owner
            if job:
                result = self._run_job(job, task.owner)
                with forking.delay_fork(), self._exit_lock:
                    if (owner := task.owner()) is not None:
                        task.install(owner, result)
        except Exception as error:
            with self._exit_lock:
                if task.owner() is not None:
                    logger.warning("A background compilation failed, and is skipped: %s", error)
            self._stop_process()
        task.future.set_result(None)

    def _run_job(self, job: Job, owner: weakref.ref[Any]) -> object:
        request = pickle.dumps(job)
        with forking.delay_fork():  # A child that inherited its status pipe would block `Popen`.
            process = self._process = self._process or _start_process()
        requests, replies = cast(tuple[IO[bytes], IO[bytes]], (process.stdin, process.stdout))
        requests.write(request)
        requests.flush()
        with selectors.DefaultSelector() as selector:
            selector.register(replies, selectors.EVENT_READ)
            while not selector.select(_POLL_SECONDS):
                if owner() is None:
                    raise RuntimeError("its session has ended")
                if (
                    2 * host_resources.get_resident_bytes(process.pid)
                    > host_resources.get_host_memory_bytes()
                ):
                    raise MemoryError("it needs more than half of the host's memory")
        try:
            reply = pickle.load(replies)
        except EOFError:
            raise RuntimeError(f"the worker process exited with status {process.wait()}") from None
        if isinstance(reply, str):
            raise RuntimeError(reply)
        return reply

    def _stop_process(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def _stop_at_exit(self) -> None:
        """Waits for the thread to leave XLA, and keeps it from entering again."""
        self._exit_lock.acquire()
        if process := self._process:
            process.kill()
            process.wait()

    def _reset_after_fork(self) -> None:
        """The thread does not exist in the child, and the process belongs to the parent."""
        atexit.unregister(self._stop_at_exit)
        _get_worker.cache_clear()
        _get_blocking_worker.cache_clear()
        process, self._process = cast(Any, self._process), None
        if process:  # This discards any buffered request, and takes none of the buffers' locks.
            process.stdin.raw.close()
            process.stdout.raw.close()
            process.returncode = 0


def _start_process() -> subprocess.Popen[bytes]:
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "jaxort.runtime.worker_main"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | settings,
        start_new_session=True,  # Ctrl-C is for the parent.
    )


_get_worker = functools.cache(_Worker)
_get_blocking_worker = functools.cache(_Worker)  # Its jobs never queue behind background jobs.


def run_job[Result](job: Callable[[], Result]) -> Result:
    """Returns the result of `job` from a worker process, or raises `RuntimeError`."""
    return cast(Result, _get_blocking_worker().run_job_now(job))


def submit_job[Owner, Result](
    owner: Owner,
    create_job: Callable[[Owner], Callable[[], Result] | None],
    install: Callable[[Owner, Result], None],
) -> concurrent.futures.Future[None]:
    """Has another thread call `create_job`, run that job in the worker, and `install` its result.

    `create_job` returns None if the job is no longer needed. The job ends early once `owner` is
    unreachable, so the two functions must not refer to it. A failure is logged.
    """
    future: concurrent.futures.Future[None] = concurrent.futures.Future()
    _get_worker().tasks.put(_Task(weakref.ref(owner), create_job, install, future))
    return future
