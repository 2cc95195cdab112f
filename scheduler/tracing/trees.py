"""Nested tuples, lists, dicts, namedtuples and None, taken apart and put together again."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

# LEAF, or (a container's type, its keys if it has any, its children's structures).
# Plain tuples, since one is built and hashed at every call.
Structure: TypeAlias = Any

LEAF = None
_NONE = (type(None), None, ())
_STRINGS = frozenset({str})


class _TypedKeys(tuple[Any, ...]):
    """A dict's keys, compared with their types, since code can tell 1, 1.0 and True apart."""

    __hash__ = tuple.__hash__

    def __eq__(self, other: Any) -> bool:
        return tuple.__eq__(self, other) is True and [*map(type, self)] == [*map(type, other)]


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves)


def _flatten(tree: Any, leaves: list[Any]) -> Structure:
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind, None, tuple([_flatten(child, leaves) for child in tree])
    if kind is dict or kind is OrderedDict:
        keys = tuple(tree)
        if not _STRINGS.issuperset(map(type, keys)):
            keys = _TypedKeys(keys)
        return kind, keys, tuple([_flatten(child, leaves) for child in tree.values()])
    if tree is None:
        return _NONE
    if isinstance(tree, tuple) and (fields := getattr(kind, "_fields", None)) is not None:
        return kind, fields, tuple([_flatten(child, leaves) for child in tree])
    leaves.append(tree)
    return LEAF


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _unflatten(structure, iter(leaves))


def _unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is LEAF:
        return next(leaves)
    kind, keys, parts = structure
    children = [_unflatten(part, leaves) for part in parts]
    if keys is None:
        return None if structure == _NONE else kind(children)
    return kind(zip(keys, children, strict=True)) if issubclass(kind, dict) else kind(*children)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, [function(leaf) for leaf in leaves])


def leaves_like(structure: Structure, tree: Any) -> list[Any] | None:
    """What `tree` has where `structure` has leaves, or None if it is of another form.

    The order of a dict's keys doesn't count, and one kind of sequence will do for another.
    """
    if structure is LEAF:
        return [tree]
    if structure == _NONE:
        return [] if tree is None else None
    kind, keys, parts = structure
    if issubclass(kind, dict):
        if not isinstance(tree, Mapping) or tree.keys() != set(keys):
            return None
        tree = [tree[key] for key in keys]
    if not isinstance(tree, tuple | list) or len(tree) != len(parts):
        return None
    leaves = []
    for part, child in zip(parts, tree, strict=True):
        if (found := leaves_like(part, child)) is None:
            return None
        leaves += found
    return leaves


def shared(first: Structure, second: Structure) -> Structure:
    """The first structure, with a leaf wherever the second has one."""
    if first is LEAF or second is LEAF:
        return LEAF
    kind, keys, parts = first
    others = second[2]
    if issubclass(kind, dict) and issubclass(second[0], dict):
        others = [*map(dict(zip(second[1], others, strict=True)).get, keys)]
    return (kind, keys, (*map(shared, parts, others),)) if len(parts) == len(others) else first


def paths(structure: Structure) -> Iterator[tuple[Any, ...]]:
    """For each leaf, the keys and positions that lead to it."""
    if structure is LEAF:
        yield ()
    else:
        _, keys, parts = structure
        for key, part in zip(keys or range(len(parts)), parts, strict=True):
            yield from ((key, *rest) for rest in paths(part))


def at(path: tuple[Any, ...]) -> str:
    """Describe a leaf's place for a message, as ` at ['layers'][0]`."""
    return f" at {''.join(f'[{key!r}]' for key in path)}" if path else ""


def outline(structure: Structure) -> str:
    """Describe a structure for a message, as `(array, {'loss': array})`."""
    return repr(unflatten(structure, [_Word() for _ in paths(structure)]))


class _Word:
    def __repr__(self) -> str:
        return "array"
