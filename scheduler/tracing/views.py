"""In-place writes, on a graph whose tensors never change.

A write points a tracer at a new tensor, and does the same for each array that it is a view of.
Other views of the same memory catch up when they are next read. NumPy makes some results views
or copies by the layout in memory, which a trace can't know: after a write to one of such a pair,
the other is *undefined*, and reading it is an error.
"""

from collections.abc import Callable
from typing import Any

from attrs import define

from scheduler.graph.nodes import Output
from scheduler.tracing.scope import (
    current_scope,
    entered,
    final_refusal,
    outlived,
    refusal,
    this_thread,
    unsupported,
    users_line,
)
from scheduler.tracing.tracer import Tracer, ValueForm


@define(eq=False)
class ViewLink:
    """How a view is related to the array that it was made from."""

    base: Tracer
    owner: Tracer  # The end of the chain of bases.
    seen: int  # The owner's count of writes when this view was last right.
    # From the base to the view, and from the base and the view's new value to the base's.
    # None if NumPy may have made a copy.
    read: Callable[[Tracer], Tracer] | None
    write: Callable[[Tracer, Tracer], Tracer] | None
    key: Any = None  # The index that made it, if one did.


def output_of(tracer: Tracer) -> Output:
    """The tensor that a tracer stands for now, by its name in the current scope."""
    tensor = (tracer.scope, _value(tracer))
    return current_scope().reach(tensor)


def detached(tracer: Tracer, form: ValueForm | None = None) -> Tracer:
    """A copy of a tracer, which no write to the original reaches."""
    return Tracer(tracer.scope, _value(tracer), tracer.dtype, tracer.dims, form or tracer.form)


def local_copy(tracer: Tracer, form: ValueForm | None = None) -> Tracer:
    """A copy that belongs to the current scope, which may therefore write to it."""
    output = output_of(tracer)
    return Tracer(current_scope(), output, tracer.dtype, tracer.dims, form)


def make_view(
    value: Tracer,
    base: Tracer,
    read: Callable[[Tracer], Tracer] | None,
    write: Callable[[Tracer, Tracer], Tracer] | None,
    key: Any = None,
) -> Tracer:
    view = local_copy(value, ValueForm.ARRAY)
    if base.is_array:
        owner = base.view_of.owner if base.view_of else base
        view.view_of = ViewLink(base, owner, owner.writes, read, write, key)
        view.read_only = base.read_only
    return view


def overwrite(target: Tracer, value: Tracer) -> None:
    """Give `target` a value of its own dtype and shape, as `target[...] = value` does."""
    _catch_up(target)
    owner = target.view_of.owner if target.view_of else target
    if not target.is_array or target.read_only:
        why = target.read_only or "it is a scalar"
        raise refusal(f"This can't be changed in place, as {why}. Write `x = x + y`, or copy it.")
    if owner.captured_as:
        raise final_refusal(
            f"A traced function can't change `{owner.captured_as}`, an array that it captured. "
            "Change a copy, or keep state in a scheduler.Variable."
        )
    if owner.scope is not current_scope():
        raise unsupported(
            "A branch, a loop's body or a function under grad can't change an outer array in "
            "place. Pass the array in, and return its new value."
        )
    owner.writes += 1
    owner.written_at = owner.written_at or users_line()
    new: Tracer | None = value
    while True:
        target.output = None if new is None else output_of(new)
        if (view := target.view_of) is None:
            return
        view.seen, target = owner.writes, view.base
        if new is not None and view.write and target.output:
            new = view.write(_as_it_was(target, target.output), new)
        else:
            new = None


def _value(tracer: Tracer) -> Output:
    _catch_up(tracer)
    if tracer.output is None:
        raise unsupported(
            "This array may share memory with one that was changed in place: reshape, ravel and "
            "the like give a view or a copy, by the layout. Call .copy() before the change, or "
            "write `x = x + y`."
        )
    return tracer.output


def _catch_up(tracer: Tracer) -> None:
    if this_thread.scope is None or not this_thread.scope.is_within(tracer.scope):
        raise outlived(repr(tracer.scope.name))
    stale = []
    while (view := tracer.view_of) and view.seen != view.owner.writes:
        stale.append((tracer, view))
        tracer = view.base
    for tracer, view in reversed(stale):
        tracer.output, view.seen = None, view.owner.writes
        if view.read and view.base.output:
            with entered(tracer.scope):
                tracer.output = output_of(view.read(_as_it_was(view.base, view.base.output)))


def _as_it_was(tracer: Tracer, output: Output) -> Tracer:
    return Tracer(tracer.scope, output, tracer.dtype, tracer.dims, tracer.form)
