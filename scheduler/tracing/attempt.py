"""Trace a function until what is traced does what its Python would, or else refuse it.

An attempt fails where Python needs the value of a tracer. If that comes from numbers, strings or
captured arrays alone, the next attempt has those as constants.

An attempt that writes to what it captured, or that may have asked the outside world, is made again.
If the two agree, and the second changes nothing, the first only set something up. Otherwise each
call would have gone differently, and the function is refused.
"""

import itertools
import pickle
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

from attrs import frozen

from devices.errors import Error, invalid
from scheduler.functions.values import Spec
from scheduler.graph.attributes import fingerprint
from scheduler.graph.nodes import Node, Output
from scheduler.ops.user import UserCode
from scheduler.tracing import trees
from scheduler.tracing.arguments import Snapshot, containers_in, lost_write
from scheduler.tracing.captures import Captures
from scheduler.tracing.changes import ABSENT, Change, changes_of, restored
from scheduler.tracing.holders import is_value
from scheduler.tracing.leaves import History, Input, Leaves, Mark, Retrace, have_same_contents
from scheduler.tracing.observer import Observer
from scheduler.tracing.op_calls import OpCalls
from scheduler.tracing.places import Guard, Place, write_guard
from scheduler.tracing.proxies import refuse_unwatchable
from scheduler.tracing.scope import Scope, entered, final_refusal, users_line_in
from scheduler.tracing.tensors import as_tensor, constant
from scheduler.tracing.tracer import Form, Tracer
from scheduler.tracing.views import output_of

MAX_CAREFUL_ATTEMPTS = 8  # After which all that could be a constant is made one.

# Their methods are seen by the observer, so they are refused only if they are used.
_SEEN_IN_USE = frozenset({"_contextvars", "_thread", "random"})


@frozen(eq=False)
class Subject:
    """A call to trace."""

    name: str
    defined_at: str | None
    function: Callable[..., Any]
    apply: Callable[..., Any]  # Given the function's stand-in, and the arguments.
    structure: trees.Structure
    leaves: Sequence[Any]
    specs: Sequence[Spec | None]  # For the leaves that are arrays.
    names: Sequence[str]
    history: History
    is_for_export: bool = False  # So that a string is an input from the start.

    @property
    def is_open(self) -> bool:
        """Whether sizes are left open that the call itself has."""
        pairs = zip(self.specs, self.leaves, strict=True)
        return any(spec and spec.shape != leaf.shape for spec, leaf in pairs)


@contextmanager
def traced_faithfully(subject: Subject) -> Iterator["Attempt"]:
    """The attempt that stands. All that were made are taken apart after the block."""
    # These register themselves. A program that never traces need not wait for them to load.
    from scheduler.tracing import lowering, models  # noqa: F401

    attempts: list[Attempt] = []
    until_it_works = partial(_until_it_works, subject, attempts)
    final = first = until_it_works(set(), is_strict=False)
    if first.changes or first.leaves.is_doubtful:
        made = first.write_changes()
        try:
            second = until_it_works({*first.leaves.marks, *made}, is_strict=True)
            second.refuse_changes()
            first.refuse_differences(second)
            # What the first one made is an input from now on.
            final = until_it_works(set(), is_strict=True) if made else second
        except BaseException:
            first.undo_changes()
            raise
    for path, value in final.leaves.constants:
        subject.history.note(path, value)
    yield final
    for attempt in attempts:
        attempt.close()


def _until_it_works(
    subject: Subject, attempts: list["Attempt"], marks: set[Hashable], *, is_strict: bool
) -> "Attempt":
    for count in itertools.count(1):
        attempts.append(attempt := Attempt(subject, frozenset(marks), is_strict))
        try:
            with suppress(Retrace):
                attempt.run()
        except Exception as error:
            if not attempt.blame(is_careful=count < MAX_CAREFUL_ATTEMPTS):
                if not attempt.can_end_with(error):
                    raise
                attempt.run(ending=error)
        if attempt.leaves.asked <= marks:
            break
        marks |= attempt.leaves.asked
    return attempt


class Attempt:
    def __init__(self, subject: Subject, marks: Set[Hashable], is_strict: bool) -> None:
        self._subject = subject
        self.scope = Scope(subject.name)
        self.trace = self.scope.trace
        self.trace.defined_at = subject.defined_at
        self.leaves = Leaves(self.scope, subject.history, marks)
        self.captures = Captures(self.leaves)
        self._observer = Observer(self.captures, self.trace, is_strict=is_strict)
        self._ops = OpCalls(self.captures, self._observer)
        self.arguments: dict[str, Input] = {}  # Those that are inputs, by their names.
        self._root = Place(None, (), "", None, None, "leaves")  # Of the arguments.
        self.changes: list[Change] = []
        self._overwritten: Place | None = None  # A real array that it changed.
        self._generators: list[tuple[Place, bytes]] = []

    def run(self, ending: Exception | None = None) -> None:
        self.trace.observer, self.trace.ops = self._observer, self._ops
        try:
            with entered(self.scope):
                self._end_with(ending) if ending else self._run()
        finally:
            self.trace.observer = self.trace.ops = None

    def _run(self) -> None:
        given = trees.unflatten(self._subject.structure, self._arguments())
        containers = Snapshot(containers_in((*given[:-1], *(given[-1] or {}).values())))
        function = self.captures.function(self._subject.function)
        returned = self._call(function, given[:-1], given[-1] or {})
        if self.trace.refusal:
            raise self.trace.refusal
        leaves, self.results = trees.flatten(returned)
        self.outputs = [output_of(self._result(leaf)) for leaf in leaves]
        self._refuse_lost_writes(returned)
        containers.refuse_lost_writes(returned, self._subject.defined_at)
        self.captures.finish()
        self._ask_for(self._constants_behind(self.trace.wanted))
        self._find_changes()
        self._refuse_opaque()
        self._ops.finish()

    def can_end_with(self, error: Exception) -> bool:
        """Whether the user's exception follows ops or assignments, which Python would have made."""
        subject = self._subject
        is_a_call = not (subject.is_for_export or any(type(x) is Spec for x in subject.leaves))
        is_users = not (isinstance(error, Error) or self.trace.refusal)
        return bool(self.scope.targets) and is_users and is_a_call and not subject.is_open

    def _end_with(self, error: Exception) -> None:
        """Have this one call do what it has traced, and then raise."""

        def raises(*_: Any) -> NoReturn:
            raise error

        self.scope.add_user_op(UserCode("raises", False, raises, raises), [], ())
        self.results, self.outputs = trees.flatten(None)[1], []
        self._root.require("False")

    def _arguments(self) -> list[Any]:
        subject = self._subject
        given = []
        for n, (leaf, spec, name) in enumerate(
            zip(subject.leaves, subject.specs, subject.names, strict=True)
        ):
            place = self._root.child(leaf, "{0}[{1}]", n, name)
            if spec:
                given.append(self.leaves.argument(place, name, spec))
            else:
                self.captures.given(leaf, name)
                is_open = subject.is_for_export or not isinstance(leaf, str | bytes)
                given.append(self.leaves.value(place, name=name, is_open=is_open))
        self.arguments = {found.place.label: found for found in self.leaves.inputs.values()}
        return given

    def _call(self, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
        try:
            return self._subject.apply(function, *args, **kwargs)
        except Exception as error:
            if (first := self.trace.refusal) and not isinstance(error, Error):  # It was caught.
                raise first.with_traceback(error.__traceback__) from None
            if isinstance(error, ValueError) and "read-only" in str(error):
                raise final_refusal(
                    "A traced function can't change an array that it captured. Change a copy, or "
                    "keep state in a scheduler.Variable.",
                    users_line_in(error),
                ) from None
            raise

    def _result(self, leaf: Any) -> Tracer:
        try:
            if isinstance(leaf, Tracer):
                output_of(leaf)
                return leaf
            if not (is_value(leaf) or hasattr(type(leaf), "__array__")):  # It may hold tracers.
                raise invalid(
                    f"A result is a {type(leaf).__name__}, which is not a number, a string or an "
                    "array of them. Return a dict, a tuple or a namedtuple of those."
                )
            tracer: Tracer = constant(as_tensor(leaf, "A result"))
            return tracer
        except Error as error:  # The line that returned it is no longer on the stack.
            place = {"function": self._subject.name, "source": self._subject.defined_at}
            raise Error(error.code, error.message, **place) from None

    # What the next attempt should have as constants.

    def blame(self, *, is_careful: bool) -> bool:
        """After a failure, ask for more constants, if any could help."""
        if self.trace.is_final:
            return False
        inputs = [found for found in self.leaves.inputs.values() if not self._is_data(found)]
        behind = self._inputs_behind(self.trace.suspects)[0]
        guesses = [
            self._constants_behind(self.trace.suspects) if is_careful else inputs,
            [found for found in behind if type(found.place.value) is int],  # They may be sizes.
            [found for found in inputs if found.tracer.form is not Form.ARRAY],
        ]
        if not self.leaves.asked:
            self._ask_for(next(filter(None, guesses[: 1 if self._subject.is_open else None]), []))
        if not (self.leaves.asked or self._subject.is_open):
            for place in self.leaves.large:
                self.leaves.ask(Mark.WHOLE, place)
            self._ask_for([] if self.leaves.large else inputs)
        return not self.leaves.asked <= self.leaves.marks

    def _ask_for(self, inputs: Iterable[Input]) -> None:
        for found in inputs:
            self.leaves.ask(Mark.CONSTANT, found.place)

    def _is_data(self, found: Input) -> bool:
        """Whether it is an array that the caller passed, which can't be a constant."""
        return found.tracer.form is Form.ARRAY and not found.tracer.captured_as

    def _constants_behind(self, tracers: Iterable[Tracer]) -> list[Input]:
        """The inputs that, as constants, would give some of these tracers a value."""
        found: list[Input] = []
        for tracer in tracers:
            inputs, is_pure = self._inputs_behind([tracer])
            found += inputs if is_pure and not any(map(self._is_data, inputs)) else ()
        return [x for x in found if x.tracer.form is not Form.ARRAY] or found

    def _inputs_behind(self, tracers: Iterable[Tracer]) -> tuple[list[Input], bool]:
        """And whether the tracers depend on nothing else."""
        frontier = [
            (t.scope, t.output) for t in tracers if t.output and t.scope.trace is self.trace
        ]
        seen, inputs, is_pure = set(frontier), [], True
        while frontier:
            scope, (name, _) = frontier.pop()
            node, sources = scope.nodes[name], []
            if scope is self.scope and name in self.leaves.inputs:
                inputs.append(self.leaves.inputs[name])
            elif outer := [s for s, own in scope.captures.items() if own == Output(name)]:
                sources = outer
            else:
                sources = [(scope, value) for value in node.inputs]
                is_pure &= node.schema.is_pure
            frontier += (new := set(sources) - seen)
            seen |= new
        return inputs, is_pure

    # What would freeze or vanish.

    def _refuse_lost_writes(self, returned: Any) -> None:
        kept = set(map(id, trees.flatten(returned)[0]))
        for name, (_, tracer, *_) in self.arguments.items():
            if tracer.writes and id(tracer) not in kept:
                raise lost_write(f"The argument {name!r}", tracer.written_at)

    def _find_changes(self) -> None:
        self.changes = list(changes_of(self.captures))
        for change in self.changes:
            left = [change.new] if type(change.new) is Tracer else []
            if not left:
                restored(change.new, self.captures, left)
            if any(not self._constants_behind([tracer]) for tracer in left):
                self.undo_changes(only_real=True)
                raise self._refusal_of(
                    change,
                    "A traced value is left in `{}`, where no later call would renew it. Return "
                    "it, or keep state in a scheduler.Variable.",
                )
            old = [x for x in (change.old,) if type(x) is Tracer and x.form is not Form.ARRAY]
            self._ask_for(self._constants_behind([*left, *old]))
        self.leaves.is_doubtful |= bool(self._ops.changed_meanwhile)
        for place, copy in self.leaves.real_arrays:
            if not have_same_contents(place.value, copy):
                self.leaves.is_doubtful, self._overwritten = True, place

    def _refusal_of(self, change: Change, message: str) -> Error:
        place = self.captures.place_of(change.watched, change.slot)
        return final_refusal(message.format(place.label), self._line_of(place))

    def _line_of(self, place: Place) -> str | None:
        return self.captures.lines.get(place.name or "", self._subject.defined_at)

    def _refuse_opaque(self) -> None:
        for place in self.captures.opaque.values():
            module = type(place.value).__module__
            if module.startswith("numpy.random"):
                self.leaves.is_doubtful = True
                self._generators.append((place, pickle.dumps(place.value)))
            elif not (place.is_fixed or module in _SEEN_IN_USE or self._ops.is_given(place.value)):
                refuse_unwatchable(place, self._line_of(place))

    def write_changes(self) -> set[Hashable]:
        """Return the marks with which another attempt has what was written as this one had it."""
        marks: set[Hashable] = set()
        for change in self.changes:
            if not change.watched.place.is_real:
                change.write(restored(change.new, self.captures), self.captures)
            marks.add((Mark.CONSTANT, self.captures.place_of(change.watched, change.slot).path))
        return marks

    def undo_changes(self, *, only_real: bool = False) -> None:
        for change in reversed(self.changes):
            if change.watched.place.is_real or not only_real:
                change.write(change.watched.found.get(change.slot, ABSENT), self.captures)

    def refuse_changes(self) -> None:
        advice = (
            "A traced function changes `{}`, which would happen only as it is traced, and not at "
            "each call. Keep state in a scheduler.Variable, or make the change in a @scheduler.op."
        )
        with entered(self.scope):
            if changes := self.changes or self._ops.changed_meanwhile:
                self.undo_changes(only_real=True)
                raise self._refusal_of(changes[0], advice)
            if place := self._overwritten:
                raise final_refusal(advice.format(place.label), self._line_of(place))

    def refuse_differences(self, second: "Attempt") -> None:
        with entered(self.scope):
            states = {id(place.value): state for place, state in self._generators}
            for place, state in second._generators:
                if states.get(id(place.value)) != state:
                    refuse_unwatchable(place, second._line_of(place))
            ours, theirs = (
                [*map(_described, log), None] for log in (self.trace.log, second.trace.log)
            )
            for node, one, other in zip([*self.trace.log, None], ours, theirs, strict=False):
                if one != other:
                    raise final_refusal(
                        "Two traces of this function differ, so it depends on something that "
                        "changes, such as a clock, a counter or a random draw. Pass that as an "
                        "argument, or use scheduler.random or a @scheduler.op.",
                        (node and node.origin and node.origin.source) or self._subject.defined_at,
                    )

    # The outcome.

    def close(self) -> None:
        self.captures.roots.append(self._root)
        self.captures.close()
        self._observer.on_enter = None
        self.trace.suspects, self.trace.wanted, self.trace.refusal = [], [], None
        self.leaves.inputs, self.leaves.real_arrays, self.leaves.constants = {}, [], []

    def guard(self, inputs: Sequence[Input]) -> Guard:
        sources = [(found.place, found.convert) for found in inputs]
        return write_guard([self._root, *self.captures.roots], *self._relations, sources)

    def guard_of_captured(self) -> Guard:
        """One that doesn't look at the arguments."""
        return write_guard(self.captures.roots, *self._relations, ())

    @property
    def _relations(self) -> tuple[Sequence[tuple[Place, Place]], Sequence[Place]]:
        return self.captures.aliases, self.captures.distinct


def _described(node: Node) -> Hashable:
    value = node.attrs["value"] if node.op == "Const" else None
    return node.op, node.dtypes, node.device, fingerprint(value)
