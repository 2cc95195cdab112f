"""Keep two threads out of one resource.

A resource's kernels run on its own device, except where a handle is passed in a way that placement
can't follow. A snapshot and a fetched reference read it from the event loop.
"""

import os
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

R = TypeVar("R")

# Resources share locks, so that they can stay plain objects. The number is prime.
_LOCKS = [threading.RLock() for _ in range(1021)]


def _renew() -> None:
    """Replace the locks in a forked child, which has none of the threads that held them."""
    _LOCKS[:] = [threading.RLock() for _ in _LOCKS]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)


def lock_of(resource: Hashable) -> "threading.RLock":
    return _LOCKS[hash(resource) % len(_LOCKS)]


def with_locks(
    resources: Iterable[Hashable], work: Callable[..., R], /, *args: Any, **kwargs: Any
) -> R:
    # Always in one order, so that no two threads wait for each other.
    locks = [_LOCKS[number] for number in sorted({hash(r) % len(_LOCKS) for r in resources})]
    held = 0
    try:
        for lock in locks:
            lock.acquire()
            held += 1
        return work(*args, **kwargs)
    finally:
        for lock in locks[:held]:
            lock.release()
