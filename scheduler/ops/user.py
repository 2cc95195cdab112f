"""The user's own ops: Python functions, async or not, that a graph calls."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np
import trio
from attrs import frozen

from devices.dtypes import Box, DType, Resource
from devices.errors import Code, Error
from devices.kernels import Context, Mixed, Trait, Waits
from devices.kernels.operands import Ints
from devices.kernels.type_attrs import Tin, Tout
from devices.shapes import Shape
from scheduler.graph.nodes import Node
from scheduler.graph.structure import internal
from scheduler.ops.protocol import Await

# The attr that says where a plain op stands among those that a trace wrote.
POSITION = "_position"

Work = Callable[[], Awaitable[Any]]

# Set by a caller whose event loop is not trio's: how to await something on that loop.
on_callers_loop = ContextVar[Callable[[Work], Awaitable[Any]] | None]("loop", default=None)


@frozen(eq=False)
class UserCode:
    """One node's use of the user's function."""

    name: str
    is_async: bool
    # The function, given the node's flat inputs; and from (inputs, what it returned) to the node's
    # flat outputs, checked and copied.
    call: Callable[[Sequence[Any]], Any]
    accept: Callable[[Sequence[Any], Any], Sequence[Any]]
    # Only an op that says `rowwise=True` has this: from its inputs' dtypes and shapes, to the
    # shapes that it declares for its results.
    rowwise_shapes: Callable[[Sequence[DType], Sequence[Ints | None]], Sequence[Shape]] | None = (
        None
    )


class UserResource(Resource):
    """An object of the user's, as a loaded graph passes it between the ops that they supply."""

    def __init__(self, value: Any) -> None:
        self.value = value


class SuppliedOp(Protocol):
    """An op that `scheduler.op(name=...)` supplies to loaded graphs."""

    def bind(
        self, dtypes: Sequence[DType], attrs: Mapping[str, Any]
    ) -> tuple[UserCode, tuple[DType, ...]]:
        """The code and the output dtypes for a node with these input dtypes and attrs."""

    def names_a_resource(self, dtypes: Sequence[DType], attrs: Mapping[str, Any]) -> bool:
        """Whether such a node stands for one lasting resource, if a resource is all it gives."""

    def slot(self, port: str, index: int | None) -> int:
        """The position of the output that a function's body calls `node:port:index`."""


# These come before the built-in ops, so that a new built-in one can't change a program.
supplied_ops: dict[str, SuppliedOp] = {}


class UsersException(Exception):
    """Carries the user's exception past the code that would take it for a kernel's."""

    def __init__(self, exception: BaseException) -> None:
        self.exception = exception


@internal("PythonOp")
def SYNC_OP(inputs: Mixed[Tin], /, *, code: UserCode, Tout: tuple[DType, ...]) -> Mixed[Tout]:
    inputs = [*map(_read_only, inputs)]
    try:
        returned = _interruptibly(code.call, inputs)
    except StopIteration as stop:  # No coroutine can pass it on.
        raise Error(Code.UNKNOWN, f"The op {code.name!r} raised StopIteration.") from stop
    except Exception as exception:
        raise _passed_on(exception, code) from None
    if inspect.iscoroutine(returned):
        returned.close()
        raise TypeError(f"The op {code.name!r} returned a coroutine. Define it with `async def`.")
    return code.accept(inputs, returned)


@internal("AsyncPythonOp")
def ASYNC_OP(
    inputs: Mixed[Tin], /, *, code: UserCode, Tout: tuple[DType, ...]
) -> Waits[Mixed[Tout]]:
    inputs = [*map(_read_only, inputs)]
    outputs: Sequence[Any] = yield Await(_await_user, (code, inputs))
    return outputs


@internal("PythonHandle", Trait.NO_EFFECT)
def HANDLE_OP(
    inputs: Mixed[Tin],
    /,
    *,
    code: UserCode,
    Tout: tuple[DType, ...],
    container: str,
    shared_name: str,
    context: Context,
) -> Mixed[Tout]:
    """Have the user's op make a resource the first time, and give that one from then on."""
    made: Sequence[Any] = context.state(lambda: SYNC_OP.run(inputs, code=code, Tout=Tout))
    return made


def op_name(node: Node) -> str:
    """The name to show for a node's op, which for a user's op is its own."""
    code = node.attrs.get("code")
    return code.name if isinstance(code, UserCode) else node.op


async def _await_user(code: UserCode, inputs: Sequence[Any]) -> Sequence[Any]:
    async def work() -> Sequence[Any]:
        try:
            returned = await code.call(inputs)
        except (Exception, SystemExit) as exception:
            raise _passed_on(exception, code) from None
        return code.accept(inputs, returned)  # At once, before the user can reuse a buffer.

    elsewhere = on_callers_loop.get()
    outputs: Sequence[Any] = await (elsewhere(work) if elsewhere else work())
    return outputs


def _passed_on(exception: BaseException, code: UserCode) -> Exception:
    if type(exception) is ValueError and str(exception).endswith("is read-only"):
        exception.add_note(
            f"The op {code.name!r} is given read-only arrays. Have it change a copy and return "
            "that, or close over an array that it may change."
        )
    return UsersException(exception)


@trio.lowlevel.disable_ki_protection
def _interruptibly(call: Callable[[Sequence[Any]], Any], inputs: Sequence[Any]) -> Any:
    return call(inputs)


def _read_only(value: Any) -> Any:
    """A read-only view, since the run's arrays may be the caller's, or have other readers."""
    if isinstance(value, (Box, Resource)):
        return value
    view = np.asarray(value).view()
    view.flags.writeable = False
    return view
