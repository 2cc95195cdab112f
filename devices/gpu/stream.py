"""A GPU's CUDA stream: the copies to and from the card, and how far the host is ahead of it."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import trio

from devices.dtypes import BFLOAT16, BOOL, REALS, DType
from devices.errors import Code, Error, invalid
from devices.kernels.elements import Container
from devices.names import DeviceSpec

DTYPES = (REALS - {BFLOAT16}) | {BOOL}  # What a card may hold.

OPS_PER_MARK = 16
MAX_MARKS_AHEAD = 3
MAX_WAITING_THREADS = 4  # Events complete in order, so more would gain nothing.
MAX_CACHED_SCALARS = 256
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


class _Mark(NamedTuple):
    """A point in the stream, and the host memory that the copies before it are using."""

    event: Any
    pinned: list[Any]


class Stream:
    """A card's stream, whose methods never block. A value is an array, or a container of them."""

    def __init__(self, name: DeviceSpec) -> None:
        self._cupy = _cupy_for(name)
        self._cuda = self._cupy.cuda
        self._empty_pinned = import_module("cupyx").empty_pinned
        self._device = self._cuda.Device(name.id)
        try:
            with self._device:
                self._stream = self._cuda.Stream(non_blocking=True)
        except RuntimeError as failure:
            raise Error(Code.UNAVAILABLE, f"Cannot use {name.local_name}: {failure}") from failure
        self._marks: deque[_Mark] = deque()
        self._unmarked_ops = 0
        self._pinned: list[Any] = []  # Since the last mark.
        self._copies: dict[int, tuple[weakref.ref[Any], Any]] = {}  # By the original's id.
        self._scalar = lru_cache(MAX_CACHED_SCALARS)(self._copy_scalar)
        self._threads = trio.CapacityLimiter(MAX_WAITING_THREADS)

    def close(self) -> None:
        self._copies.clear()
        self._scalar.cache_clear()
        marks, pinned = self._marks, self._pinned
        if marks or pinned:
            # Pinned memory that went back to CuPy's pool now could be lent out in mid-copy.
            finish = partial(self._block_on, self._stream)
            trio.lowlevel.start_thread_soon(finish, lambda _: _empty(marks, pinned))

    @contextmanager
    def current(self) -> Iterator[None]:
        """Direct CuPy's calls here. That is the thread's state, so never yield within this."""
        try:
            with self._device, self._stream:
                yield
        except self._cuda.runtime.CUDARuntimeError as failure:
            if failure.status == _OUT_OF_MEMORY:
                raise Error(Code.RESOURCE_EXHAUSTED, str(failure)) from failure
            raise

    def is_on_card(self, value: Any) -> bool:
        return isinstance(value, self._cupy.ndarray)

    def upload(self, value: Any) -> Any:
        """The value with its arrays on the card. The stream must be current.

        A run never changes an array, and a variable gives the same one until it is written. So
        each is copied once, and the copy lasts as long as the original does.
        """
        return _each_array(self._upload, value)

    def download(self, value: Any) -> tuple[Any, Any]:
        """The value with its arrays on the host, and any event to wait for before reading them."""
        pinned = len(self._pinned)
        value = _each_array(self._download, value)
        if len(self._pinned) == pinned:
            return value, None
        with self.current():
            return value, self._mark()

    def count_op(self) -> Any:
        """Note a launch. If the host is too far ahead, return an event for it to wait for."""
        self._unmarked_ops += 1
        if self._unmarked_ops >= OPS_PER_MARK:
            self._mark()
        if len(self._marks) > MAX_MARKS_AHEAD:
            self._drop_passed_marks()
        if len(self._marks) > MAX_MARKS_AHEAD:
            return self._marks[-MAX_MARKS_AHEAD - 1].event
        return None

    async def wait(self, event: Any) -> None:
        await trio.to_thread.run_sync(
            self._block_on, event, abandon_on_cancel=True, limiter=self._threads
        )
        self._drop_passed_marks()

    def _block_on(self, event_or_stream: Any) -> None:
        with self._cuda.Device(self._device.id):  # This thread would otherwise start up card 0.
            event_or_stream.synchronize()

    def _mark(self) -> Any:
        event = self._stream.record(self._cuda.Event(block=True, disable_timing=True))
        self._marks.append(_Mark(event, self._pinned))
        self._unmarked_ops, self._pinned = 0, []
        return event

    def _drop_passed_marks(self) -> None:
        while self._marks and self._marks[0].event.done:
            self._marks.popleft()

    def _upload(self, array: Any) -> Any:
        if self.is_on_card(array) or array.dtype not in DTYPES:
            return array
        if isinstance(array, np.generic):
            return self._scalar(array.dtype, array.tobytes())
        key, copies = id(array), self._copies
        if key not in copies:
            copy = self._copy(array)
            copies[key] = weakref.ref(array, lambda _: copies.pop(key, None)), copy
        return copies[key][1]

    def _copy_scalar(self, dtype: DType, data: bytes) -> Any:
        return self._copy(np.frombuffer(data, dtype).reshape(()))

    def _copy(self, array: Any) -> Any:
        copy = self._cupy.empty(array.shape, array.dtype)
        if array.size:
            staged = self._pinned_like(array)
            staged[...] = array
            copy.set(staged)
        return copy

    def _download(self, array: Any) -> Any:
        if not self.is_on_card(array):
            return array
        if not array.size:
            return np.empty(array.shape, array.dtype)
        with self.current():
            return array.get(out=self._pinned_like(array), blocking=False)

    def _pinned_like(self, array: Any) -> Any:
        """Only a copy to or from page-locked memory leaves the host free meanwhile."""
        self._pinned.append(self._empty_pinned(array.shape, array.dtype))
        return self._pinned[-1]


def _each_array(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_each_array(function, item) for item in value]
    if isinstance(value, Container):
        return value.map(partial(_each_array, function))
    return function(value)


def _empty(*collections: deque[Any] | list[Any]) -> None:
    for collection in collections:
        collection.clear()


def _cupy_for(name: DeviceSpec) -> Any:
    """CuPy, provided that it can reach this card."""
    assert name.id is not None
    try:
        cupy = import_module("cupy")
    except ImportError as failure:
        raise Error(
            Code.FAILED_PRECONDITION,
            f"{name.local_name!r} needs CuPy, which cannot be imported. Install it with "
            '`pip install ".[gpu]"`, or use only CPU devices.',
        ) from failure
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as failure:
        raise Error(
            Code.UNAVAILABLE,
            f"Cannot use {name.local_name}: CUDA finds no driver or no card ({failure}). "
            "See that `nvidia-smi` lists one, or use only CPU devices.",
        ) from failure
    if name.id >= count:
        raise invalid(f"There is no {name.local_name}: CUDA finds {count}, numbered from 0.")
    return cupy
