"""Restore a SavedModel's values into a runtime's variables."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from attrs import evolve
from numpy.typing import NDArray

from devices.errors import Code, Error, invalid
from scheduler.export.constants import STORED_CONSTANT
from scheduler.export.saving import turn_at_files
from scheduler.formats import read_model
from scheduler.formats.files import quoted
from scheduler.functions.model import Model
from scheduler.functions.values import Spec
from scheduler.functions.variable import ModelVariable, Variables
from scheduler.runtime.process import ProcessRuntime
from scheduler.runtime.visits import assign, look_at
from scheduler.text import abridged, listed
from scheduler.tracing.variable_trees import VariableTree, names_in_a_save

_MAX_MISMATCHES_SHOWN = 5
_NUMBERED = re.compile(r"(.*)_[0-9]+", re.DOTALL)


async def restore(
    runtime: ProcessRuntime, path: str | os.PathLike[str], variables: Variables, allow_extra: bool
) -> None:
    runtime.runs.require_open()
    if not isinstance(path, str | os.PathLike):
        raise invalid(f"restore() takes the path of a SavedModel first, not {path!r:.80}.")
    tree = VariableTree.of(variables, "restore")
    async with turn_at_files():
        saved = await _saved_values(runtime, path)
    try:
        values = _matched(tree, saved, allow_extra)
    except Error as error:
        message = f"Nothing was restored from {quoted(Path(path))}. {error.message}"
        raise Error(error.code, message) from None
    await assign(runtime, values)


async def _saved_values(
    runtime: ProcessRuntime, path: str | os.PathLike[str]
) -> dict[str, NDArray[Any]]:
    """Run a model's restore op, which alone knows how its checkpoint is laid out."""

    def load() -> tuple[Model, dict[str, ModelVariable]]:
        definition = read_model(path)
        restore_op = tuple(step for step in definition.setup if step.name == "restore")
        return (model := Model(evolve(definition, setup=restore_op))), dict(model.variables)

    def values(resources: Sequence[Any]) -> dict[str, NDArray[Any]]:
        pairs = zip(variables, resources, strict=True)
        return {name: resource.read() for name, resource in pairs if resource.is_initialized}

    loading = runtime.background.start(load)
    await loading.wait()
    model, variables = loading.result()
    try:
        return await look_at(runtime, [model], [v.handle for v in variables.values()], values)
    finally:
        runtime.builder.forget(model.definition)


def _matched(
    tree: VariableTree, saved: Mapping[str, NDArray[Any]], allow_extra: bool
) -> dict[ModelVariable, NDArray[Any]]:
    """Find each variable's value, or say all that is wrong."""
    by_key = tree.by_key()
    keys = {variable: key for key, variable in reversed(by_key.items()) if key in saved}
    names = names_in_a_save(tree.leaves, keys)
    labels = names | {variable: key for key, variable in reversed(by_key.items())}
    missing = [labels[variable] for variable, name in names.items() if name not in saved]
    taken = {*names.values()}
    extra = [name for name in saved if name not in taken and not STORED_CONSTANT.fullmatch(name)]
    faults = [f"It has no value for {listed(missing)}."] if missing else []
    if extra and (missing or not allow_extra):
        faults.append(f"No variable was given for its {listed(extra)}.")
    if missing:
        raise Error(Code.NOT_FOUND, " ".join(faults))
    if faults:
        raise invalid(f"{faults[0]} Give those too, or pass allow_extra=True.")
    _require_all_of_a_name([variable for variable in names if variable not in keys], extra)
    for variable, name in names.items():
        value = saved[name]
        if value.dtype != variable.dtype or not variable.spec.partial_shape.admits(value.shape):
            faults.append(
                f"{name!r} is {Spec(value.dtype, value.shape)}, but the variable "
                f"{labels[variable]!r} is {variable.spec}"
            )
    if faults:
        raise invalid(f"Its {'; '.join(abridged(faults, _MAX_MISMATCHES_SHOWN))}.")
    return {variable: saved[name] for variable, name in names.items()}


def _require_all_of_a_name(by_name: Iterable[ModelVariable], extra: Iterable[str]) -> None:
    """Variables of one name are told apart by their order, which needs every one of them."""
    stems = {match[1] for name in extra if (match := _NUMBERED.fullmatch(name))}
    if name := next((variable.name for variable in by_name if variable.name in stems), None):
        raise invalid(
            f"It has more variables called {name!r} than were given, so there is no telling which "
            "is which. Give them all, or key each by its name in scheduler.load(path).variables."
        )
