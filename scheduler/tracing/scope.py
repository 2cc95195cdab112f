"""The graph that is being traced on this thread, and the user's line that is adding to it."""

import sys
import threading
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeAlias

from attrs import define, evolve, field

from devices.dtypes import DType
from devices.errors import Code, Error
from devices.kernels import Op
from devices.names import ANYWHERE, DeviceSpec
from scheduler.functions.function import Concrete, needs_a_runtime
from scheduler.functions.model import Model
from scheduler.graph.graph import Body, Graph
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Origin, Output
from scheduler.graph.order import stable_order
from scheduler.graph.structure import make_arg, make_node, make_return
from scheduler.ops.user import ASYNC_OP, POSITION, SYNC_OP, UserCode
from scheduler.tracing.effects import after_sends, in_written_order
from scheduler.tracing.objects import LIBRARIES, OURS
from scheduler.tracing.shared_objects import with_changes_in_order

if TYPE_CHECKING:
    from scheduler.tracing.observer import Observer
    from scheduler.tracing.op_tracker import OpTracker
    from scheduler.tracing.tracer import Tracer

MAX_NODES = 1_000_000  # A Python loop that never ends would otherwise take all memory.

# A tensor of some scope.
ScopedOutput: TypeAlias = tuple["TraceScope", Output]

_NOT_THE_USERS = LIBRARIES | {"outcome"}


@define(eq=False, repr=False)
class TraceState:
    """What the scopes of one trace share."""

    defined_at: str | None = None  # The file and line of the function's `def`.
    named_devices: dict[DeviceSpec, str] = field(factory=dict)
    models: dict[Model, None] = field(factory=dict)
    callees: dict[Hashable, Concrete] = field(factory=dict)  # The loaded functions it calls.
    size: int = 0  # A bound on its nodes, and on its callees'.
    log: list[Node] = field(factory=list)  # Every node, to compare with another attempt's.
    observer: "Observer" = field(init=False)  # These two are set only while the user's code runs.
    ops: "OpTracker" = field(init=False)
    given_to_stages: set[int] = field(factory=set)  # The ids of their arguments.
    harmless_blocks: int = 0  # How many of the open `with` blocks need not cover an op.
    # The first refusal, which stands even if the code catches it, and the tracers that led to any.
    refusal: Error | None = None
    blamed: "list[Tracer]" = field(factory=list)
    is_unrecoverable: bool = False  # Whether it would be refused with constants too.
    chose_by_size: bool = False  # Whether an open size kept it from a model's saved trace.
    to_specialize: "list[Tracer]" = field(factory=list)  # These should be constants.


class TraceScope:
    """One body in the making: a function's, a branch's or a loop's.

    A tensor of an enclosing scope is *captured*: it becomes one more parameter.
    """

    def __init__(self, name: str, parent: "TraceScope | None" = None) -> None:
        self.name = name
        self.parent = parent
        self.trace: TraceState = parent.trace if parent else TraceState()
        self.device: DeviceSpec = parent.device if parent else ANYWHERE
        self.is_differentiated: bool = parent.is_differentiated if parent else False
        self.nodes: dict[str, Node] = {}
        self.shared: dict[Hashable, Output] = {}  # Constants and handles, made once each.
        self.captures: dict[ScopedOutput, Output] = {}
        self.last_uses: dict[Hashable, str] = {}  # The last node to use each model's state, say.
        self.targets: list[str] = []
        self.fences: set[str] = set()  # Ops that write what the nodes before them may read.
        self._parameters: list[str] = []
        self._namer = Namer()

    def parameter(self, name: str, dtype: DType) -> Output:
        output = self._argument(name, dtype)
        self._parameters.append(output.node)
        return output

    def _argument(self, name: str, dtype: DType) -> Output:
        name = self._namer.fresh(name)
        origin = Origin(None, self.name, name, users_line())
        self.nodes[name] = evolve(make_arg(name, dtype), origin=origin)
        return Output(name)

    def add(
        self,
        op: str | Op,
        inputs: Sequence[Output],
        /,
        *,
        name: str | None = None,
        after: Iterable[str] = (),
        model: Model | None = None,
        **attrs: Any,
    ) -> Node:
        """Add a node on the current device. With `model`, it names that model's state."""
        name = self._namer.fresh(name or (op if isinstance(op, str) else op.name))
        dtypes = [self.nodes[node].dtypes[slot] for node, slot in inputs]
        self.trace.size += 1
        if len(self.trace.log) >= MAX_NODES:
            raise final_refusal(
                f"The trace has {MAX_NODES:,} operations. Write its loop with scheduler.while_loop."
            )
        self.nodes[name] = evolve(
            make_node(name, op, inputs, dtypes, **attrs),
            control_inputs=tuple(after),
            device=ANYWHERE if op == "Const" else self.device,
            origin=Origin(model.definition if model else None, self.name, name, users_line()),
        )
        self.trace.log.append(self.nodes[name])
        return self.nodes[name]

    def add_in_order(
        self, shared: Iterable[Hashable], op: str, inputs: Sequence[Output], /, **attrs: Any
    ) -> Node:
        """Add a node that uses these things, such as models, to run after those that did before."""
        used = dict.fromkeys(shared)
        after = [self.last_uses[thing] for thing in used if thing in self.last_uses]
        node = self.add(op, inputs, after=after, **attrs)
        self.last_uses |= dict.fromkeys(used, node.name)
        self.trace.models |= {thing: None for thing in used if isinstance(thing, Model)}
        return node

    def add_user_op(
        self, code: UserCode, inputs: Sequence[Output], dtypes: tuple[DType, ...], **attrs: Any
    ) -> Node:
        """Add a node that calls Python code, and runs even if its results are unused."""
        position: dict[str, Any] = {} if code.is_async else {POSITION: self.trace.size}
        node = self.add_python(code, inputs, dtypes, **position, **attrs)
        self.targets.append(node.name)
        return node

    def add_python(
        self, code: UserCode, inputs: Sequence[Output], dtypes: tuple[DType, ...], **attrs: Any
    ) -> Node:
        op = ASYNC_OP if code.is_async else SYNC_OP
        return self.add(op, inputs, name=code.name, code=code, Tout=dtypes, **attrs)

    def is_within(self, other: "TraceScope") -> bool:
        return self is other or (self.parent is not None and self.parent.is_within(other))

    def reach(self, tensor: ScopedOutput) -> Output:
        """This scope's name for a tensor of its own, or of an enclosing scope."""
        scope, output = tensor
        if scope is self:
            return output
        if tensor not in self.captures:
            dtype = scope.nodes[output.node].dtypes[output.slot]
            self.captures[tensor] = self._argument(output.node, dtype)
        return self.captures[tensor]

    def finish(self, results: Sequence[Output], captured: Iterable[ScopedOutput] = ()) -> Body:
        """The body, which takes the `captured` tensors after its own parameters."""
        parameters = (*self._parameters, *(self.reach(tensor).node for tensor in captured))
        end = make_return(self._namer.fresh("return"), results, self.targets, Code.INTERNAL)
        nodes = {name: self.nodes[name] for name in parameters}
        written = with_changes_in_order(self.nodes)
        ordered = in_written_order(written, results, {*self.targets}, self.fences)
        ordered = after_sends(ordered, {value.node for value in self.captures.values()})
        nodes |= {node.name: node for node in ordered}
        return Body.of(stable_order(Graph(self.name, (*nodes.values(), end), parameters)))

    def drop_unused(self, parameters: Iterable[str], results: Sequence[Output]) -> list[str]:
        """Remove those of these parameters that nothing reads. Return all that are left."""
        read = {value.node for node in self.nodes.values() for value in node.inputs}
        unused = set(parameters) - read - {value.node for value in results}
        self._parameters = [name for name in self._parameters if name not in unused]
        return self._parameters


class _TracingThread(threading.local):
    """What a thread is tracing. Not in a ContextVar, as no task or run should inherit a trace."""

    scope: TraceScope | None = None
    is_lowering = False  # Whether it is our code that is using tracers, and not the user's.
    is_eager = False  # Whether a traced function is running as plain NumPy.


this_thread = _TracingThread()


@contextmanager
def entered(scope: TraceScope) -> Iterator[TraceScope]:
    outer, this_thread.scope = this_thread.scope, scope
    try:
        yield scope
    finally:
        this_thread.scope = outer


def current_scope(what: str | None = None) -> TraceScope:
    """The scope being traced. If there is none, say that `what` needs a runtime."""
    if this_thread.scope is None:
        raise located(needs_a_runtime(what)) if what else outlived("its function")
    return this_thread.scope


def outlived(function: str) -> Error:
    return refusal(
        f"This traced array was kept past the trace of {function}, or passed to another thread. "
        "Return it from that function in place of storing it; for state that lasts between "
        "calls, use scheduler.Variable.",
        Code.FAILED_PRECONDITION,
    )


def call_users(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the user's code from ours in a trace, so that the observer sees what it reads."""
    return current_scope().trace.observer.call(function, *args, **kwargs)


def users_line() -> str | None:
    """The file and line of the user's code that is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame and package_of(frame) in _NOT_THE_USERS:
        if frame.f_globals.get("__name__") == "scheduler.tracing.retracing":
            break  # Whatever called for the trace is not in the function.
        frame = frame.f_back
    if frame is None or package_of(frame) in _NOT_THE_USERS:
        return this_thread.scope.trace.defined_at if this_thread.scope else None
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def users_frames() -> Iterator[FrameType]:
    """The frames of this trace that are not ours, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") != "scheduler.tracing.retracing":
        if package_of(frame) not in OURS:
            yield frame
        frame = frame.f_back


def users_line_in(error: BaseException) -> str | None:
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    own = ((f, line) for f, line in frames if package_of(f) not in _NOT_THE_USERS)
    return next((f"{frame.f_code.co_filename}:{line}" for frame, line in own), None)


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def refusal(message: str, code: Code = Code.INVALID_ARGUMENT) -> Error:
    """An error about the line of the user's that is running."""
    return located(Error(code, message))


def final_refusal(message: str, line: str | None = None) -> Error:
    """A refusal that no constant in a tracer's place would avoid, so that no attempt follows."""
    if this_thread.scope:
        this_thread.scope.trace.is_unrecoverable = True
    return located(Error(Code.INVALID_ARGUMENT, message, source=line))


def unsupported(message: str) -> Error:
    return refusal(message, Code.UNIMPLEMENTED)


@contextmanager
def at_users_line() -> Iterator[None]:
    """Add the user's line to any Error that this block raises."""
    try:
        yield
    except Error as error:
        raise located(error) from None


def located(error: Error) -> Error:
    """Add the user's line to an error, and record it as the trace's refusal."""
    scope = this_thread.scope
    error = error.at(function=scope and scope.name, source=users_line())
    if scope:
        scope.trace.refusal = scope.trace.refusal or error
    return error
