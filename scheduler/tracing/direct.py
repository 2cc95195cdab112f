"""A traced function that is called outside any trace, and so runs as plain NumPy."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from scheduler.tracing import trees
from scheduler.tracing.arguments import Snapshot, containers_in, lost_write
from scheduler.tracing.leaves import have_same_contents
from scheduler.tracing.scope import this_thread


def call_directly(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """As in a run, the outermost function works on copies of the caller's arrays."""
    if this_thread.is_direct:
        return function(*args, **kwargs)
    theirs = trees.flatten((tuple(args), dict(kwargs)))[0]
    args, kwargs = copied = trees.map_leaves(_copy, (tuple(args), dict(kwargs)))
    ours, containers = trees.flatten(copied)[0], Snapshot(containers_in((*args, *kwargs.values())))
    this_thread.is_direct = True
    try:
        returned = function(*args, **kwargs)
    finally:
        this_thread.is_direct = False
    kept = set(map(id, trees.flatten(returned)[0]))
    copies = (pair for pair in zip(ours, theirs, strict=True) if isinstance(pair[0], np.ndarray))
    if any(id(copy) not in kept and not have_same_contents(copy, own) for copy, own in copies):
        raise lost_write("An argument", None)
    containers.refuse_lost_writes(returned, None)
    return returned


def by_value(tree: Any) -> Any:
    """What a branch or a loop's body gets, and gives: copies, and scalars for 0-d arrays."""
    return trees.map_leaves(lambda x: x.copy("K")[()] if isinstance(x, np.ndarray) else x, tree)


def _copy(leaf: Any) -> Any:
    return leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf
