"""The object graph of a TensorFlow 2 SavedModel, as the functions that its objects have."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from attrs import evolve, frozen

from devices.errors import Code, Error
from scheduler.formats import messages
from scheduler.formats.captures import Captures, Objects
from scheduler.formats.files import parsing
from scheduler.formats.nests import decode_nest
from scheduler.formats.tensors import PaddingBudget
from scheduler.formats.wire import Malformed
from scheduler.graph.definitions import ModelDef
from scheduler.graph.saved_functions import (
    Parameters,
    SavedFunctionDef,
    TraceDef,
    is_tensor_type,
    leaves,
)

_MAX_DEPTH_LISTED = 32
# The fields of a FullArgSpec that are read, each with what stands for None.
_FIELDS: dict[str, Any] = {"args": [], "varargs": "", "defaults": [], "kwonlydefaults": {}}
# What TensorFlow and Keras add for their own use can be looked up, but is not listed.
_INTERNAL = re.compile(
    r"_(?!_call__\Z).*|signatures|keras_api|call_and_return_all_conditional_losses"
    r"|layer(_with_weights)?-\d+",
    re.DOTALL,
)


@frozen(eq=False, repr=False)
class SavedFunctions(Mapping[str, SavedFunctionDef]):
    """Functions by their paths from the root, such as "head.embed". Nothing is parsed till used."""

    _encoded: bytes
    _model: ModelDef
    _assets: Sequence[Any]  # The path of each, as a tensor.
    _label: str

    @cached_property
    def _objects(self) -> Objects:
        with parsing(f"The object graph of {self._label}"):
            return Objects(messages.SavedObjectGraph.FromString(self._encoded))

    @cached_property
    def _captures(self) -> Captures:
        return Captures(self._objects, self._model, self._assets)

    @cached_property
    def _listed(self) -> dict[str, int]:
        """Each public function, under its shortest path."""
        objects, found, seen = self._objects, {}, {0}
        visits: list[tuple[int, tuple[str, ...]]] = [(0, ())]
        for number, path in visits:  # The list grows as it is read.
            if self._trace_names(number):
                found[".".join(path)] = number
            elif len(path) < _MAX_DEPTH_LISTED:
                for name, child in objects.children(number).items():
                    is_new = child not in seen or (not path and self._trace_names(child))
                    if is_new and not _INTERNAL.fullmatch(name):
                        seen.add(child)
                        visits.append((child, (*path, name)))
        return found

    def _find(self, name: object) -> int | None:
        if not isinstance(name, str):
            return None
        number = self._listed.get(name) or self._objects.at(name.split("."))
        return number if number is not None and self._trace_names(number) else None

    def _trace_names(self, number: int) -> Sequence[str]:
        node = self._objects.nodes[number]
        bare = node.bare_concrete_function.concrete_function_name
        return [bare] if bare else list(node.function.concrete_functions)

    def __contains__(self, name: object) -> bool:
        return self._find(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed)

    def __len__(self) -> int:
        return len(self._listed)

    def __getitem__(self, name: str) -> SavedFunctionDef:
        if (number := self._find(name)) is None:
            raise KeyError(name)
        node, budget = self._objects.nodes[number], PaddingBudget()
        is_bare = node.HasField("bare_concrete_function")
        saved = node.bare_concrete_function if is_bare else node.function
        with parsing(f"The function {name!r:.200} of {self._label}"):
            if is_bare and not saved.HasField("function_spec"):
                return self._flat(saved, budget)
            parameters = _parameters(saved.function_spec, budget)
            traces = tuple(self._trace(f, parameters, budget) for f in self._trace_names(number))
        if is_bare:  # Its constants were bound when it was traced, and need not be given again.
            constants = {
                key: nest
                for key, nest in traces[0].arguments.items()
                if not any(is_tensor_type(leaf) for _, leaf in leaves(nest))
            }
            parameters = evolve(parameters, defaults={**parameters.defaults, **constants})
        return SavedFunctionDef(parameters, traces)

    def _flat(self, bare: Any, budget: PaddingBudget) -> SavedFunctionDef:
        """A concrete function that knows only a keyword for each tensor."""
        parameters = Parameters(rest="args")  # One from `wrap_function` has not even keywords.
        trace = self._trace(bare.concrete_function_name, parameters, budget)
        keywords = tuple(bare.argument_keywords)
        types = [leaf for _, leaf in leaves(trace.arguments) if is_tensor_type(leaf)]
        if len(types) == len(keywords):
            trace = evolve(trace, arguments=dict(zip(keywords, types, strict=True)))
            parameters = Parameters(keywords[: bare.allowed_positional_arguments])
        return SavedFunctionDef(parameters, (trace,))

    def _trace(self, function: str, parameters: Parameters, budget: PaddingBudget) -> TraceDef:
        if function not in self._objects.traces or function not in self._model.functions:
            raise Malformed(f"its trace {function!r:.200} is missing")
        saved, trace = self._objects.traces[function], TraceDef(function)
        try:
            match decode_nest(saved.canonicalized_input_signature, budget):
                case ([*args], dict(kwargs)):
                    parameters = evolve(parameters, rest=parameters.rest or "args")
                    trace = evolve(trace, arguments=parameters.bind(function, args, kwargs))
                case _:
                    raise Malformed("a trace has no arguments")
            trace = evolve(trace, results=decode_nest(saved.output_signature, budget))
            return evolve(trace, captures=tuple(map(self._captures.find, saved.bound_inputs)))
        except Error as error:
            if error.code is not Code.UNIMPLEMENTED:
                raise
            return evolve(trace, refusal=error.message)


def _parameters(spec: Any, budget: PaddingBudget) -> Parameters:
    """Read the saved result of Python's `getfullargspec`, without annotations, which may be odd."""
    fields = {
        pair.key: decode_nest(pair.value, budget)
        for pair in spec.fullargspec.named_tuple_value.values
        if pair.key != "annotations"
    }
    match [fields.get(key) or empty for key, empty in _FIELDS.items()]:
        case [[*names], str(rest), [*values], dict(keywords)] if all(type(n) is str for n in names):
            defaults = dict(zip(reversed(names), reversed(values), strict=False)) | keywords
            is_method = spec.is_method or names[:1] == ["self"]
            return Parameters(tuple(names[is_method:]), rest or None, defaults)
    raise Malformed("its parameters make no sense")
