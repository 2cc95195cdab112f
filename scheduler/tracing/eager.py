"""Run a traced function eagerly, as plain NumPy, when it is called outside any trace."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from scheduler.tracing import trees
from scheduler.tracing.constant_arrays import have_same_contents
from scheduler.tracing.mutations import Snapshot, lost_write
from scheduler.tracing.scope import this_thread


def call_eagerly(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Call a function. As in a run, the outermost one works on copies of the caller's arrays."""
    if this_thread.is_eager:
        return function(*args, **kwargs)
    theirs = trees.flatten((tuple(args), dict(kwargs)))[0]
    args, kwargs = copied = trees.map_leaves(_copy, (tuple(args), dict(kwargs)))
    ours, containers = trees.flatten(copied)[0], Snapshot.of_arguments(args, kwargs)
    this_thread.is_eager = True
    try:
        returned = function(*args, **kwargs)
    finally:
        this_thread.is_eager = False
    kept = set(map(id, trees.flatten(returned)[0]))
    copies = (pair for pair in zip(ours, theirs, strict=True) if isinstance(pair[0], np.ndarray))
    if any(id(copy) not in kept and not have_same_contents(copy, own) for copy, own in copies):
        raise lost_write("An argument", None)
    containers.refuse_lost_writes(returned, None)
    return returned


def by_value(tree: Any) -> Any:
    """Copy the arrays that enter or leave a branch or a loop's body. 0-d ones become scalars."""
    return trees.map_leaves(lambda x: x.copy("K")[()] if isinstance(x, np.ndarray) else x, tree)


def _copy(leaf: Any) -> Any:
    return leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf
