"""Delays `os.fork` until no other thread is inside jaxort, so that the child inherits no held lock.

JAX, XLA, LLVM and OpenBLAS all have locks that a child could not reset.
"""

# Hooks that run before a fork do so in reverse order of registration. These two modules' hooks take
# locks that the other threads need in order to finish, so they must be registered first.
import concurrent.futures.thread  # noqa: F401
import contextlib
import logging
import os
import threading
import time
import weakref
from _thread import RLock
from collections.abc import Callable

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 60

fork_count = 0  # The number of forks between the process that imported jaxort and this one.

_registry_lock = RLock()
_thread_locks: weakref.WeakSet[RLock] = weakref.WeakSet()
_inner_locks: list[RLock] = []
_acquired_locks: list[RLock] = []


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.lock = RLock()
        with _registry_lock:
            _thread_locks.add(self.lock)


_thread_state = _ThreadState()


def delay_fork() -> contextlib.AbstractContextManager[object]:
    """Returns a reentrant context whose end a fork on another thread waits for.

    Entering it waits for a pending fork, so a thread that another one waits for from inside such a
    context must not enter one.
    """
    return _thread_state.lock


def create_lock() -> RLock:
    """Returns a reentrant lock that a fork waits for. Its holder must not call `delay_fork`."""
    _inner_locks.append(lock := RLock())
    return lock


def call_in_child(function: Callable[[], object]) -> None:
    """Has the child of every fork call `function`."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def _acquire_locks() -> None:
    _registry_lock.acquire()
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    for lock in (*_thread_locks, *_inner_locks):
        if lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
            _acquired_locks.append(lock)
        else:
            logger.warning(
                "Forking while another thread has been inside jaxort for over %d s. "
                "The child may deadlock if it uses jaxort.",
                _TIMEOUT_SECONDS,
            )


def _release_locks() -> None:
    while _acquired_locks:
        _acquired_locks.pop().release()
    _registry_lock.release()


def _start_child() -> None:
    global fork_count
    fork_count += 1
    _release_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_locks, after_in_parent=_release_locks, after_in_child=_start_child
    )
