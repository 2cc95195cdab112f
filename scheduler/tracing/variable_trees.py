"""The trees of variables that a runtime reads, assigns, saves and restores, and their names."""

from collections.abc import Iterable, Mapping, Sequence
from types import NoneType
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from devices.errors import invalid
from scheduler.functions.variable import ModelVariable
from scheduler.graph.names import Namer
from scheduler.tracing import trees
from scheduler.tracing.constant_arrays import have_same_contents


@frozen
class VariableTree:
    """Variables in nested tuples, lists and mappings. A tied weight may be there twice."""

    leaves: Sequence[ModelVariable]
    structure: trees.Structure

    @staticmethod
    def of(given: Any, method: str, also: str = "") -> "VariableTree":
        leaves, structure = trees.flatten(_with_dicts(given))
        for leaf, path in zip(leaves, trees.paths(structure), strict=True):
            if not isinstance(leaf, ModelVariable):
                raise invalid(
                    f"{method}() takes {also}a Variable, or tuples, lists and dicts of them such "
                    f"as model.variables, but got a {type(leaf).__name__}{trees.at(path)}."
                )
        return VariableTree(leaves, structure)

    def filled_with(self, values: Iterable[Any]) -> Any:
        return trees.unflatten(self.structure, values)

    def accept(self, values: Any) -> dict[ModelVariable, NDArray[Any]]:
        """Convert a tree of values to each variable's dtype, and check their shapes."""
        if (given := trees.leaves_like(self.structure, values)) is None:
            raise invalid(
                "The values must have the structure of the variables, but "
                f"{_difference(self.structure, values, ())}."
            )
        accepted: dict[ModelVariable, NDArray[Any]] = {}
        paths = trees.paths(self.structure)
        for variable, value, path in zip(self.leaves, given, paths, strict=True):
            label = f"The value{trees.at(path)} for {variable.name!r}"
            if isinstance(value, ModelVariable):
                raise invalid(f"{label} is a Variable. Give runtime.read() of it.")
            array = variable.spec.accept(value, label)
            first = accepted.setdefault(variable, array)
            if first is not array and not are_equal(first, array):
                raise invalid(f"{label} differs from an earlier one for the same variable.")
        return accepted

    def by_key(self) -> dict[str, ModelVariable]:
        """The variables that strings lead to, by keys such as `layers/0/kernel`."""
        found: dict[str, ModelVariable] = {}
        for variable, path in zip(self.leaves, trees.paths(self.structure), strict=True):
            key, has_key = "/".join(map(str, path)), any(p for p in path if isinstance(p, str))
            if has_key and found.setdefault(key, variable) != variable:
                raise invalid(f"Two variables have the key {key!r}. Rename one.")
        return found


def names_in_a_save(
    variables: Iterable[ModelVariable], keys: Mapping[ModelVariable, str]
) -> dict[ModelVariable, str]:
    """Give each variable its key, or else its name. Equal names are numbered, the oldest first."""
    namer = Namer(keys.values())
    by_age = sorted(dict.fromkeys(variables), key=lambda v: (v.model.age, v.name))
    return {variable: keys.get(variable) or namer.fresh(variable.name) for variable in by_age}


def are_equal(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Whether two values of one variable are the same strings, or the same numbers to the bit."""
    compare = np.array_equal if first.dtype.hasobject else have_same_contents
    return first.shape == second.shape and compare(first, second)


def _with_dicts(tree: Any) -> Any:
    """Turn each other kind of mapping, such as `model.variables`, into a dict."""
    return trees.map_leaves(lambda x: _with_dicts(dict(x)) if isinstance(x, Mapping) else x, tree)


def _difference(structure: trees.Structure, values: Any, path: tuple[Any, ...]) -> str:
    """Say where values that lack a structure first depart from it."""
    kind, keys, parts = structure
    is_dict = issubclass(kind, dict)
    if kind is NoneType or not isinstance(values, Mapping if is_dict else tuple | list):
        return f"there is a {type(values).__name__} in place of a {kind.__name__}{trees.at(path)}"
    if not is_dict and len(values) != len(keys := range(len(parts))):
        return f"there are {len(values)} items in place of {len(parts)}{trees.at(path)}"
    for key, part in zip(keys, parts, strict=True):
        if is_dict and key not in values:
            return f"there is no value{trees.at((*path, key))}"
        if trees.leaves_like(part, values[key]) is None:
            return _difference(part, values[key], (*path, key))
    return f"there is no variable{trees.at((*path, next(k for k in values if k not in keys)))}"
