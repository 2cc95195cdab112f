"""Which nodes have a fast path, and the function of Python's that each one gets."""

import ctypes
import inspect
from collections.abc import Callable, Container, Mapping
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

from devices.allocators import numpy_api
from devices.dtypes import ARRAYS, INT64, DType
from devices.kernels import Op
from devices.kernels.schema import flat_dtypes
from devices.shapes import max_tensor_bytes
from scheduler.compiler.native.fast_paths.frames import MAX_ARRAYS, Closure, Frame
from scheduler.graph.nodes import Node

W = TypeVar("W", bound=Callable[..., None])

# Budgets of steps. NumPy soon overtakes a fast path if its kernel is one pass of vector code.
ONE_PASS, FEW_PASSES, MANY_PASSES = 1 << 10, 1 << 12, 1 << 16

_METH_FASTCALL = 0x80
_WORD = ctypes.c_ssize_t
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, _WORD, ctypes.py_object, _WORD)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class FastPath(NamedTuple):
    make: Callable[[Node], Callable[..., Any]]
    allowed: Mapping[str, Container[Any]]


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", _WORD),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


FAST_PATHS: dict[str, FastPath] = {}


def fast_path(op: str, budget: int = ONE_PASS, **allowed: Container[Any]) -> Callable[[W], W]:
    """Declare the writer of a fast path, for the nodes whose attrs have `allowed` values.

    It is given a `Frame`, an `Array` for each of the op's first inputs that it names, and the attrs
    that it names after a `*`. Its code is compiled once for each set of values of those.
    """

    def declare(write: W) -> W:
        FAST_PATHS[op] = FastPath(partial(_for_node, write, budget), allowed)
        return write

    return declare


def has_fast_path(node: Node) -> bool:
    if not (path := FAST_PATHS.get(node.schema.name)) or len(node.inputs) > MAX_ARRAYS:
        return False
    fits = (node.attrs[name] in values for name, values in path.allowed.items())
    return all(fits) and ARRAYS.issuperset((*_input_dtypes(node), *node.dtypes))


def fast_path_of(node: Node) -> Callable[..., Any] | None:
    """A function from a node's flat inputs to its output, or to its flat outputs. It loads LLVM."""
    return FAST_PATHS[node.schema.name].make(node) if has_fast_path(node) else None


def _for_node(write: Callable[..., None], budget: int, node: Node) -> Callable[..., Any]:
    named = inspect.getfullargspec(write).kwonlyargs
    given = tuple((name, node.attrs[name]) for name in named if name in node.attrs)
    method = _compiled(node.schema.name, write, budget, given)
    return builtin(method, _flat_kernel(node.schema, node.attrs), _input_dtypes(node), node.dtypes)


def builtin(
    method: int, kernel: Any, inputs: tuple[DType, ...], outputs: tuple[DType, ...]
) -> Callable[..., Any]:
    """A method as a function of arrays of these dtypes, which calls `kernel` if it declines."""
    closure = Closure(kernel, numpy_api(), max_tensor_bytes, inputs, outputs, INT64)
    function: Callable[..., Any] = _new_builtin(method, closure, 0)
    return function


@cache
def _compiled(
    op: str, write: Callable[..., None], budget: int, attrs: tuple[tuple[str, Any], ...]
) -> int:
    return compile_method(op, partial(write, **dict(attrs)), budget)


def compile_method(name: str, write: Callable[..., None], budget: int) -> int:
    """The address of a PyMethodDef, which lasts as long as the process."""
    from scheduler.compiler.native.codegen import machine  # This loads LLVM.

    frame, inputs = Frame(budget), inspect.getfullargspec(write).args[1:]
    write(frame, *map(frame.input, range(len(inputs))))
    method = _MethodDef(name.encode(), *machine.load([frame.finish()]), _METH_FASTCALL)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(method))
    return ctypes.addressof(method)


def _input_dtypes(node: Node) -> tuple[DType, ...]:
    return flat_dtypes(node.schema.inputs, node.attrs)


def _flat_kernel(op: Op, attrs: Mapping[str, Any]) -> Callable[..., Any]:
    if not any(arg.is_list for arg in (*op.inputs, *op.outputs)):
        return partial(op.run, **{name: attrs[name] for name in op.attrs})

    def kernel(*inputs: Any) -> Any:
        outputs = op.evaluate(inputs, attrs)
        return outputs if outputs[1:] else outputs[0]

    return kernel
