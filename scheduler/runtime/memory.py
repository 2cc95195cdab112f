"""The limit on the memory that a run's tensors take at once, and on that of all runs together.

Importing this loads LLVM. NumPy asks a run's account for each array that its kernels make.
"""

import ctypes
import sys
from contextvars import Context

from devices import allocators
from devices.errors import Code, Error
from devices.shapes import in_mebibytes, max_tensor_bytes
from scheduler.compiler.native.codegen import machine
from scheduler.compiler.native.codegen.accounting import Field, Refusal, write_functions

FULL_RUNS = 2  # All runs together may hold as much as this many that are at their limit.

_WORD = ctypes.c_ssize_t
*_functions, _reset_address = machine.load(write_functions())
# This keeps the GIL, so that no other thread frees an array meanwhile.
_reset = ctypes.PYFUNCTYPE(None, _WORD, _WORD, _WORD)(_reset_address)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, _WORD, _WORD, _WORD)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class _Handler(ctypes.Structure):
    """NumPy's PyDataMem_Handler, and after it, all that it points to."""

    _fields_ = (
        ("name", ctypes.c_char * (allocators.FUNCTIONS_OFFSET - 1)),
        ("version", ctypes.c_uint8),
        ("allocator", _WORD * 5),
        ("words", _WORD * len(Field)),
        ("no_total", _WORD * 2),
        ("capsule_name", ctypes.c_char * 16),
    )


class Account:
    """One run's count of bytes. An array may outlive anything, so accounts are reused for ever."""

    def __init__(self) -> None:
        handler = _Handler(b"trioflow", 1, capsule_name=allocators.CAPSULE_NAME)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(handler))
        self._words, self._address = handler.words, ctypes.addressof(handler.words)
        handler.allocator[:] = [self._address, *_functions]
        handler.no_total[1] = sys.maxsize
        self._no_total = ctypes.addressof(handler.no_total)
        self._words[Field.DEFAULT] = allocators.default_functions()
        self._words[Field.TOTAL] = self._no_total
        start = ctypes.addressof(handler)
        self._capsule = _new_capsule(start, start + _Handler.capsule_name.offset, 0)

    def open(self, limit: int, total: int) -> None:
        _reset(self._address, limit, total)
        max_tensor_bytes.set(limit)
        allocators.use(self._capsule)

    def close(self) -> None:
        _reset(self._address, sys.maxsize, self._no_total)
        _idle.append(self)

    def explain(self, failure: BaseException) -> Error | None:
        """The error to raise instead, if a run has failed because this account refused an array."""
        refusal, limit = self._words[Field.REFUSAL], self._words[Field.LIMIT]
        is_for_memory = isinstance(failure, MemoryError) or isinstance(
            failure.__cause__, MemoryError
        )
        if not (refusal and is_for_memory):
            return None
        if refusal == Refusal.TOTAL_LIMIT:
            return Error(Code.UNAVAILABLE, "Other calls hold too much memory. Try again later.")
        error = Error(
            Code.RESOURCE_EXHAUSTED,
            f"The call's tensors would take more than max_tensor_bytes, {in_mebibytes(limit)}.",
        )
        if isinstance(failure, Error):
            return error.at(node=failure.node, op=failure.op, source=failure.source)
        return error


_idle: list[Account] = []


class MemoryLimit:
    """The limit for the runs of one runtime, or of all those of a server."""

    def __init__(self, run_bytes: int) -> None:
        self.run_bytes = min(run_bytes, sys.maxsize // FULL_RUNS)
        self._total = (_WORD * 2)(0, FULL_RUNS * self.run_bytes)

    @property
    def held(self) -> int:
        held: int = self._total[0]
        return held

    def open_account(self, context: Context, at_most: int = sys.maxsize) -> Account:
        """Count the arrays that are made in this context, until the account is closed."""
        try:
            account = _idle.pop()
        except IndexError:
            account = Account()
        context.run(account.open, min(self.run_bytes, at_most), ctypes.addressof(self._total))
        return account
