"""NumPy's choice of an allocator for arrays, which it keeps in a context variable (NEP 49).

NumPy offers that choice only through its C API, whose table of functions keeps its order.
"""

import ctypes
from contextvars import Context, ContextVar
from functools import cache
from typing import Any

import numpy as np

CAPSULE_NAME = b"mem_handler"
FUNCTIONS_OFFSET = 128  # In a handler, after its name and version: a context, and four functions.
_SET_HANDLER, _GET_HANDLER = 304, 305

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_is_replaced = ContextVar("allocator_is_replaced", default=False)


def numpy_api() -> int:
    """The address of that table."""
    address: int = _pointer_in(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    return address


@cache
def _numpys_own() -> tuple[ContextVar[Any], Any]:
    """The context variable, and the capsule of the default handler."""
    table = ctypes.cast(numpy_api(), ctypes.POINTER(ctypes.c_void_p))
    context = Context()
    default = context.run(ctypes.PYFUNCTYPE(ctypes.py_object)(table[_GET_HANDLER]))
    context.run(ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(table[_SET_HANDLER]), default)
    [variable] = context
    return variable, default


def default_functions() -> int:
    """The address of the default allocator's context, which its functions follow."""
    address: int = _pointer_in(_numpys_own()[1], CAPSULE_NAME)
    return address + FUNCTIONS_OFFSET


def use(handler: Any) -> None:
    _is_replaced.set(True)
    _numpys_own()[0].set(handler)


def use_default() -> None:
    if _is_replaced.get():
        variable, default = _numpys_own()
        variable.set(default)
