"""The process's one driver and its pool of workers, which are threads that Python never sees.

Importing this loads LLVM. The workers end when the last runtime that has used them closes.
"""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from devices.dtypes import INT64
from scheduler.compiler.native.codegen import machine
from scheduler.compiler.native.codegen.driver import (
    LANE_WORDS,
    LaneField,
    Pool,
    write_driver,
    write_worker,
)
from scheduler.compiler.native.views import aligned_empty

_WORD = ctypes.c_ssize_t
_NO_THREAD = -1
_allocate_lock = ctypes.PYFUNCTYPE(_WORD)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, _WORD, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_release_lock = ctypes.PYFUNCTYPE(None, _WORD)(("PyThread_release_lock", ctypes.pythonapi))
_start_thread = ctypes.PYFUNCTYPE(_WORD, _WORD, _WORD)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)

_memory = aligned_empty((machine.THREADS + 1, LANE_WORDS), INT64)
# A runtime that is never closed leaves workers that outlive the interpreter, so this must too.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_memory))
_header, _lanes = _memory[0], _memory[1:]

POOL: int = _memory.ctypes.data

_driver, _worker = machine.load([write_driver(), write_worker()])
# Calling it releases the GIL.
drive: Callable[[int, tuple[object, ...], int], int] = ctypes.CFUNCTYPE(
    _WORD, _WORD, ctypes.py_object, _WORD
)(_driver)

_lock = threading.Lock()
_users: set[object] = set()


def _reset() -> None:
    """Start with only the caller's lane, at import and again in a forked child."""
    global _lock
    _lock = threading.Lock()
    _users.clear()
    _memory.fill(0)
    _header[Pool.LANES] = 1


_reset()
os.register_at_fork(after_in_child=_reset)


@contextmanager
def running() -> Iterator[None]:
    user = object()
    with _lock:
        if not _users:
            _start()
        _users.add(user)
    try:
        yield
    finally:
        with _lock:
            _users.discard(user)
            if not _users:
                _stop()


def _start() -> None:
    _header[Pool.IS_STOPPING] = False
    for lane in _lanes[1:]:
        lane[LaneField.ALARM], lane[LaneField.POOL] = (
            lane[LaneField.ALARM] or _allocate_lock(),
            POOL,
        )
        _acquire_lock(int(lane[LaneField.ALARM]), False)
        lane[LaneField.IS_RUNNING] = True
        if _start_thread(_worker, lane.ctypes.data) == _NO_THREAD:  # Callers do its lane's work.
            lane[LaneField.IS_RUNNING] = False
    _header[Pool.LANES] = len(_lanes)


def _stop() -> None:
    _header[Pool.IS_STOPPING], _header[Pool.LANES] = True, 1
    for lane in _lanes[1:]:
        if lane[LaneField.IS_RUNNING]:
            _release_lock(int(lane[LaneField.ALARM]))
    while _lanes[:, LaneField.IS_RUNNING].any():  # Each has at most a few cells left to do.
        time.sleep(1e-5)
