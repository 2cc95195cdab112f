"""Trace a call again and again, until the graph does what the Python would, or else refuse it.

An attempt fails where Python needs the value of a tracer. If that comes from numbers, strings or
captured arrays alone, the next attempt has those as constants.

An attempt that mutates what it captured, or that may have made an impure call, is repeated. If the
two agree, and the second mutates nothing, the first only initialized something. Otherwise each call
would have gone differently, and the function is refused.
"""

import itertools
import pickle
from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

from attrs import frozen

from devices.dtypes import OBJECT, Box, unbox
from devices.errors import Code, Error
from scheduler.functions.values import Spec
from scheduler.graph.attributes import fingerprint
from scheduler.graph.nodes import Node, Output
from scheduler.ops.user import UserCode
from scheduler.tracing import trees
from scheduler.tracing.boxing import as_object, is_tensor
from scheduler.tracing.captures import Captures
from scheduler.tracing.constant_arrays import have_same_contents
from scheduler.tracing.guards import Guard, Source, write_guard
from scheduler.tracing.mutations import Mutation, Restorer, Snapshot, lost_write, mutations_of
from scheduler.tracing.object_tracer import for_user
from scheduler.tracing.observer import Observer
from scheduler.tracing.op_tracker import OpTracker
from scheduler.tracing.proxies import refuse_untrackable
from scheduler.tracing.scope import TraceScope, entered, final_refusal, users_line_in
from scheduler.tracing.specialization import Hint, Retrace, Specializer, TraceInput, ValueHistory
from scheduler.tracing.tensors import as_tensor, constant
from scheduler.tracing.tracer import Tracer, ValueForm
from scheduler.tracing.traversal import ClosureTraversal
from scheduler.tracing.views import output_of

MAX_CAREFUL_ATTEMPTS = 8  # After these, every input that could be a constant is made one.

# The observer sees calls on these modules' objects, so it is no error just to capture one.
_OBSERVED = frozenset({"_contextvars", "_thread", "random"})


@frozen(eq=False)
class TraceRequest:
    """One call of a function, for which a trace is wanted."""

    name: str
    defined_at: str | None
    function: Callable[..., Any]
    apply: Callable[..., Any]  # Calls the function's stand-in with the arguments.
    structure: trees.Structure
    leaves: Sequence[Any]
    specs: Sequence[Spec | None]  # None for a leaf that is not an array.
    names: Sequence[str]
    history: ValueHistory
    is_for_export: bool = False  # If so, a string is an input from the start.

    @property
    def has_open_sizes(self) -> bool:
        """Whether the trace is to leave open some sizes that this call has."""
        pairs = zip(self.specs, self.leaves, strict=True)
        return any(spec and spec.shape != leaf.shape for spec, leaf in pairs)


@contextmanager
def trace_call(request: TraceRequest) -> Iterator["TraceAttempt"]:
    """Give the attempt that succeeded. Every attempt is closed after the block."""
    # These register themselves. A program that never traces need not wait for them to load.
    from scheduler.tracing import lowering, models, variable  # noqa: F401

    attempts: list[TraceAttempt] = []
    try:
        yield _final_attempt(request, attempts)
    except Error:  # The user's own exception may hold stand-ins, which closing would empty.
        _close(attempts)
        raise
    _close(attempts)


def _close(attempts: Sequence["TraceAttempt"]) -> None:
    for attempt in attempts:
        attempt.close()


def _final_attempt(request: TraceRequest, attempts: list["TraceAttempt"]) -> "TraceAttempt":
    until_it_works = partial(_until_it_works, request, attempts)
    final = first = until_it_works(set(), is_strict=False)
    if first.mutations or first.specializer.may_be_impure:
        made = first.apply_mutations()
        try:
            second = until_it_works({*first.specializer.hints, *made}, is_strict=True)
            second.refuse_mutations()
            first.refuse_differences(second)
            # What the first attempt initialized is an input from now on.
            final = until_it_works(set(), is_strict=True) if made else second
        except BaseException:
            first.undo_mutations()
            raise
    for path, value in final.specializer.constants:
        request.history.note(path, value)
    return final


def _until_it_works(
    request: TraceRequest, attempts: list["TraceAttempt"], hints: set[Hashable], *, is_strict: bool
) -> "TraceAttempt":
    for count in itertools.count(1):
        attempts.append(attempt := TraceAttempt(request, frozenset(hints), is_strict))
        try:
            with suppress(Retrace):
                attempt.run()
        except Exception as error:
            is_careful, is_open = count < MAX_CAREFUL_ATTEMPTS, request.has_open_sizes
            if not attempt.specializer.specialize_after_failure(is_careful, is_open):
                if not attempt.can_end_with(error):
                    raise
                attempt.run(ending=error)
        if attempt.specializer.asked <= hints:
            break
        hints |= attempt.specializer.asked
    return attempt


class TraceAttempt:
    """One run of the function on tracers, with the hints that earlier runs asked for."""

    def __init__(self, request: TraceRequest, hints: Set[Hashable], is_strict: bool) -> None:
        self._request = request
        self.scope = TraceScope(request.name)
        self.trace = self.scope.trace
        self.trace.defined_at = request.defined_at
        self.specializer = Specializer(self.scope, request.history, hints)
        self.captures = Captures(self.specializer)
        self._traversal = ClosureTraversal(self.captures)
        self._observer = Observer(self._traversal, self.trace, is_strict=is_strict)
        self._ops = OpTracker(self._observer)
        self.arguments: dict[str, TraceInput] = {}  # Those that are inputs, by their names.
        self._root = Source(None, (), "", None, None, "leaves")  # The arguments' parent.
        self.staged: set[int | str] = set()  # The arguments that a Python stage is given.
        self.mutations: list[Mutation] = []
        self._overwritten: Source | None = None  # An original array that the code changed.
        self._generators: list[tuple[Source, bytes]] = []  # NumPy's, with their final states.

    def run(self, ending: Exception | None = None) -> None:
        self.trace.observer, self.trace.ops = self._observer, self._ops
        try:
            with entered(self.scope):
                self._end_with(ending) if ending else self._run()
        finally:
            self._observer.identity.close()
            del self.trace.observer, self.trace.ops

    def _run(self) -> None:
        *args, kwargs = trees.unflatten(self._request.structure, self._arguments())
        containers = Snapshot.of_arguments(args, kwargs or {})
        function = self._traversal.function(self._request.function)
        returned = self._call(function, args, kwargs or {})
        if self.trace.refusal:
            raise self.trace.refusal
        given = (*enumerate(args), *(kwargs or {}).items())
        self.staged = {key for key, x in given if id(x) in self.trace.given_to_stages}
        leaves, self.results = trees.flatten(returned)
        self.outputs = [self._result(leaf) for leaf in leaves]
        self._refuse_lost_writes(returned)
        containers.refuse_lost_writes(returned, self._request.defined_at)
        self._traversal.finish()
        self.specializer.specialize(self.specializer.constants_behind(self.trace.to_specialize))
        self._find_mutations()
        self._refuse_opaque()
        self._ops.finish()

    def can_end_with(self, error: Exception) -> bool:
        """Whether the user's exception follows ops or assignments, which Python would have made."""
        request = self._request
        is_a_call = not (request.is_for_export or any(type(x) is Spec for x in request.leaves))
        is_users = not (isinstance(error, Error) or self.trace.refusal)
        return bool(self.scope.targets) and is_users and is_a_call and not request.has_open_sizes

    def _end_with(self, error: Exception) -> None:
        """End the graph with a node that raises, and make its guard fit no later call."""

        def raises(*_: Any) -> NoReturn:
            raise error

        self.scope.add_user_op(UserCode("raises", False, raises, raises), [], ())
        self.results, self.outputs = trees.flatten(None)[1], []
        self._root.require("False")

    def _arguments(self) -> list[Any]:
        request = self._request
        given = []
        described = zip(request.leaves, request.specs, request.names, strict=True)
        for n, (leaf, spec, name) in enumerate(described):
            source = self._root.child(leaf, "{0}[{1}]", n, name)
            if type(leaf) is Box or (spec and spec.dtype == OBJECT):
                given.append(self._object(source, name, may_be_none=spec is not None))
            elif spec:  # Its dtype and shape have selected the trace, and so need no guard.
                given.append(self.specializer.add_input(source, name, spec, ValueForm.ARRAY))
            else:
                self._traversal.track_immutable(leaf, name)
                is_open = request.is_for_export or not isinstance(leaf, str | bytes)
                given.append(self.specializer.value(source, name=name, is_open=is_open))
        self.arguments = {found.source.label: found for found in self.specializer.inputs.values()}
        return given

    def _object(self, source: Source, name: str, *, may_be_none: bool) -> Any:
        if self._request.is_for_export:
            raise final_refusal(
                f"The argument {name!r} is a Python object, which a file can't take. Have the "
                "saved function take arrays or strings, and convert the object outside it.",
                self._request.defined_at,
            )
        tracer = self.specializer.add_input(source, name, Spec(OBJECT, ()), ValueForm.ARRAY)
        cls, advice = type(unbox(source.value)), ""
        if hasattr(cls, "__array__") or issubclass(cls, Sequence):
            advice = f"Or pass np.asarray() of the {cls.__name__}, if that has a dtype of numbers."
        return for_user(tracer, f"The argument {name!r}", may_be_none=may_be_none, advice=advice)

    def _call(self, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
        try:
            return self._request.apply(function, *args, **kwargs)
        except Exception as error:
            if self.trace.refusal and not isinstance(error, Error):
                # The user's code caught the refusal, and failed in another way.
                raise self.trace.refusal.with_traceback(error.__traceback__) from None
            if isinstance(error, TypeError) and "ObjectTracer" in str(error):
                raise Error(
                    Code.INVALID_ARGUMENT,
                    "A Python object that only the run has can't be used here, in a traced "
                    f"function ({error}). Do this in a @scheduler.op, which gets the object.",
                    source=users_line_in(error),
                ) from None
            if isinstance(error, ValueError) and "read-only" in str(error):
                raise final_refusal(
                    "A traced function can't change an array that it captured. Change a copy, or "
                    "keep state in a scheduler.Variable.",
                    users_line_in(error),
                ) from None
            raise

    def _result(self, leaf: Any) -> Output:
        try:
            if isinstance(leaf, Tracer):
                return output_of(leaf)
            if is_tensor(leaf):
                return output_of(constant(as_tensor(leaf, "A result")))
            return output_of(as_object(leaf))
        except Error as error:  # The line that returned it is no longer on the stack.
            where = {"function": self._request.name, "source": self._request.defined_at}
            raise Error(error.code, error.message, **where) from None

    # Writes that would be lost, or would happen only once.

    def _refuse_lost_writes(self, returned: Any) -> None:
        kept = set(map(id, trees.flatten(returned)[0]))
        for name, (_, tracer, *_) in self.arguments.items():
            if tracer.writes and id(tracer) not in kept:
                raise lost_write(f"The argument {name!r}", tracer.written_at)

    def _find_mutations(self) -> None:
        self.mutations = list(mutations_of(self.captures))
        specializer = self.specializer
        for mutation in self.mutations:
            left = [mutation.new] if type(mutation.new) is Tracer else []
            if not left:
                Restorer(self.captures, left).restore(mutation.new)
            if not all(specializer.constants_behind([tracer]) for tracer in left):
                self.undo_mutations(only_originals=True)
                raise self._refusal_of(
                    mutation,
                    "A traced value is left in `{}`, where no later call would renew it. Return "
                    "it, or keep state in a scheduler.Variable.",
                )
            if type(mutation.old) is Tracer and not mutation.old.is_array:
                left.append(mutation.old)
            specializer.specialize(specializer.constants_behind(left))
        specializer.may_be_impure |= bool(self._ops.mutations_before_ops)
        for source, copy in specializer.original_arrays:
            if not have_same_contents(source.value, copy):
                specializer.may_be_impure, self._overwritten = True, source

    def _refusal_of(self, mutation: Mutation, message: str) -> Error:
        source = mutation.source(self.captures)
        return final_refusal(message.format(source.label), self._line_of(source))

    def _line_of(self, source: Source) -> str | None:
        return self.captures.lines.get(source.name or "", self._request.defined_at)

    def _refuse_opaque(self) -> None:
        for source in self.captures.opaque.values():
            module = type(source.value).__module__
            if module.startswith("numpy.random"):
                self.specializer.may_be_impure = True
                self._generators.append((source, pickle.dumps(source.value)))
            elif not (source.is_trusted or module in _OBSERVED or self._ops.is_given(source.value)):
                refuse_untrackable(source, self._line_of(source))

    def apply_mutations(self) -> set[Hashable]:
        """Write to the originals too. Return the hints that make the written values constants."""
        hints: set[Hashable] = set()
        for mutation in self.mutations:
            mutation.apply(self.captures)
            hints.add((Hint.CONSTANT, mutation.source(self.captures).path))
        return hints

    def undo_mutations(self, *, only_originals: bool = False) -> None:
        for mutation in reversed(self.mutations):
            if mutation.tracked.source.is_original or not only_originals:
                mutation.undo(self.captures)

    def refuse_mutations(self) -> None:
        advice = (
            "A traced function changes `{}`, which would happen only as it is traced, and not at "
            "each call. Keep state in a scheduler.Variable, or make the change in a @scheduler.op."
        )
        with entered(self.scope):
            if mutations := self.mutations or self._ops.mutations_before_ops:
                self.undo_mutations(only_originals=True)
                raise self._refusal_of(mutations[0], advice)
            if source := self._overwritten:
                raise final_refusal(advice.format(source.label), self._line_of(source))

    def refuse_differences(self, second: "TraceAttempt") -> None:
        with entered(self.scope):
            states = {id(source.value): state for source, state in self._generators}
            for source, state in second._generators:
                if states.get(id(source.value)) != state:
                    refuse_untrackable(source, second._line_of(source))
            ours, theirs = (
                [*map(_comparable, log), None] for log in (self.trace.log, second.trace.log)
            )
            for node, one, other in zip([*self.trace.log, None], ours, theirs, strict=False):
                if one != other:
                    raise final_refusal(
                        "Two traces of this function differ, so it depends on something that "
                        "changes, such as a clock, a counter or a random draw. Pass that as an "
                        "argument, or use scheduler.random or a @scheduler.op.",
                        (node and node.origin and node.origin.source) or self._request.defined_at,
                    )

    # The outcome.

    def guard(self, inputs: Sequence[TraceInput], *, tests_arguments: bool = True) -> Guard:
        """The guard that tests a call's values, and gives the tensors for these inputs."""
        captures = self.captures
        roots = [self._root, *captures.roots] if tests_arguments else captures.roots
        sources = [(found.source, found.convert) for found in inputs]
        return write_guard(roots, captures.aliases, captures.distinct, sources)

    def close(self) -> None:
        """Drop the user's values at once, where cycles would keep them until a collection."""
        self.captures.roots.append(self._root)
        self.captures.close()
        vars(self._traversal).clear()
        self._observer.on_enter = None
        self.trace.blamed, self.trace.to_specialize, self.trace.refusal = [], [], None
        kept = self.specializer
        kept.inputs, kept.original_arrays, kept.constants = {}, [], []


def _comparable(node: Node) -> Hashable:
    value = node.attrs["value"] if node.op == "Const" else None
    return node.op, node.dtypes, node.device, fingerprint(value)
