"""A `tf.function` of a SavedModel, which picks one of its saved traces for each call."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any

from attrs import evolve

from devices.errors import Code, Error, invalid
from scheduler.functions.composite_specs import CompositeSpec
from scheduler.functions.function import Function, Polymorphic
from scheduler.functions.saved_trace import Form, SavedTrace, by_key, describe
from scheduler.functions.trace_matching import Fit, fit, gather, is_same
from scheduler.functions.values import Spec
from scheduler.graph.saved_functions import leaves
from scheduler.text import abridged

if TYPE_CHECKING:
    from scheduler.functions.model import Model

Candidate = tuple[SavedTrace, list[Any]]  # A trace, with a value for each of its `inputs`.

_MAX_TRACES_SHOWN = 8


class SavedFunction(Polymorphic):
    """A function of the object graph. It takes and gives the nested values that it was saved with.

    A call runs the first of the `traces` that has its constants, such as `training=False`, and
    that fits its dtypes and shapes.
    """

    has_examples = True  # Its traces fix the types, so `instantiate` can compile the likeliest.

    def __init__(self, model: "Model", name: str, form: Form = Form.NESTED) -> None:
        self.model, self.models, self.name, self._form = model, (model,), name, form
        definition = model.definition.saved_functions[name]
        self._parameters = definition.parameters
        self.traces = [SavedTrace(model, name, trace, form) for trace in definition.traces]

    @property
    def identity(self) -> Hashable:
        return self.model, "function", self.name, self._form, *(t.identity for t in self.traces)

    @cached_property
    def _defaults_by_key(self) -> dict[str, Any]:
        return by_key(leaves(self._parameters.defaults))

    def _is_implied(self, key: str, constant: Any) -> bool:
        """Whether a constant is its parameter's default or, if there is none, False or the like.

        A default of None counts only if it was traced. Often `training=None` was not.
        """
        default = self._defaults_by_key.get(key)
        if default is not None or any(t.constants.get(key, 0) is None for t in self.traces):
            return is_same(constant, default)
        return isinstance(constant, int | str) and not constant

    @property
    def usual_traces(self) -> list[SavedTrace]:
        """The traces that need nothing but tensors."""
        traces = (trace for trace in self.traces if not trace.definition.refusal)
        return [t for t in traces if all(self._is_implied(*item) for item in t.constants.items())]

    def for_its_examples(self) -> SavedTrace:
        return (self.usual_traces or self.traces)[0]

    def choose(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        prepare: Callable[[Any], Any] | None = None,
    ) -> Candidate:
        """The trace for a call, and its flat tensors. Each value first goes through `prepare`."""
        given = self._bind(args, kwargs)
        candidates = [*self._candidates(given)]
        if prepare:
            candidates = [(trace, [*map(prepare, values)]) for trace, values in candidates]
        if len(candidates) == 1:  # Converting its values says best what is wrong with them.
            return candidates[0][0], self._accepted(*candidates[0])
        ranked = []
        for trace, values in candidates:
            rank = max(map(fit, trace.inputs.values(), values), default=Fit.EXACT)
            if rank is Fit.EXACT:
                return trace, self._accepted(trace, values)
            ranked += [] if rank is Fit.NONE else [(rank, trace, values)]
        for _, trace, values in sorted(ranked, key=lambda entry: entry[0]):
            try:
                return trace, self._accepted(trace, values)
            except Error:
                continue
        raise self._no_trace(given)

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        return self._parameters.bind(self.name, args, kwargs)

    def _candidates(self, given: Mapping[str, Any]) -> Iterator[Candidate]:
        """The traces that have the call's structure and constants."""
        defaults = self._parameters.defaults
        for trace in self.traces:
            saved, values = trace.definition.arguments, list[Any]()
            for name, nest in saved.items():
                source = given if name in given else defaults
                if name not in source or not gather(nest, source[name], values):
                    break
            else:  # A trace may leave out the parameters that kept their defaults.
                others = given.keys() - saved.keys()
                if all(n in defaults and gather(defaults[n], given[n], []) for n in others):
                    yield trace, values

    def _accepted(self, trace: SavedTrace, values: Sequence[Any]) -> list[Any]:
        tensors: list[Any] = []
        for (key, spec), value in zip(trace.inputs.items(), values, strict=True):
            label = f"Input {key!r} of {self.name!r}"
            if isinstance(value, Spec) and fit(spec, value) is not Fit.EXACT:
                raise invalid(f"{label} must be {spec}, not {value}.")
            if not isinstance(value, Spec):  # A Spec is an example, and is never run.
                value = spec.accept(value, label)
                tensors += value.parts if isinstance(spec, CompositeSpec) else [value]
        return tensors

    def _no_trace(self, given: Mapping[str, Any]) -> Error:
        call = ", ".join(f"{name}={describe(value)}" for name, value in given.items())
        saved = [trace.definition.refusal or str(trace) for trace in self.traces]
        return invalid(
            f"No saved trace of {self.name!r} takes ({call:.500}). "
            f"It has: {'; '.join(abridged(saved, _MAX_TRACES_SHOWN)).removesuffix('.')}."
        )

    def find(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], *, exact: bool = False
    ) -> Candidate:
        return self.choose(args, kwargs)

    select = find

    def fixed_to(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> SavedTrace:
        return self.choose(args, kwargs)[0] if args or kwargs else self.for_its_examples()

    def for_examples(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Polymorphic:
        fixed = copy(self)
        fixed.traces = [self.fixed_to(args, kwargs)]
        return fixed

    def with_open_rows(self, selected: Function, are_rows: Sequence[bool]) -> Polymorphic:
        message = f"The trace of {self.name!r} was saved for a fixed number of rows."
        raise Error(Code.FAILED_PRECONDITION, message)


class FunctionAsSignature(SavedFunction):
    """A saved function, called as a signature is: each tensor and constant has a key.

    Its `inputs` and `outputs` are those of the traces that have these `constants`. It keeps only
    the traces that agree with the first on their keys.
    """

    def __init__(
        self,
        model: "Model",
        name: str,
        form: Form = Form.NAMED,
        constants: Mapping[str, Any] | None = None,
        keys: Collection[str] | None = None,
    ) -> None:
        super().__init__(model, name, form)
        self.constants = constants = constants or {}
        traces = [trace for trace in self.traces if self._has_constants(trace, constants)]
        if not traces:
            raise self._no_trace(constants)
        first = next((t for t in traces if keys is not None and t.inputs.keys() == keys), traces[0])
        self.traces = [t for t in traces if _keys(t) == _keys(first)]
        self.inputs = _common([trace.inputs for trace in self.traces])
        self.outputs = _common([trace.outputs for trace in self.traces])
        self.defaults = {
            key: spec.accept(value, f"The default of {key!r}")
            for key, spec in self.inputs.items()
            if (value := self._defaults_by_key.get(key)) is not None
        }

    def _has_constants(self, trace: SavedTrace, given: Mapping[str, Any]) -> bool:
        if trace.definition.refusal or not given.keys() <= trace.constants.keys():
            return False
        return all(
            is_same(constant, given[key]) if key in given else self._is_implied(key, constant)
            for key, constant in trace.constants.items()
        )

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        if args:
            raise invalid(f"{self.name!r} takes its inputs by name.")
        return {**self.defaults, **kwargs}

    def _candidates(self, given: Mapping[str, Any]) -> Iterator[Candidate]:
        if given.keys() == self.inputs.keys():
            yield from ((trace, [given[key] for key in trace.inputs]) for trace in self.traces)


def default_function(names: Collection[str]) -> str | None:
    """The function that stands for a model that has no signatures."""
    return "__call__" if "__call__" in names else next(iter(names)) if len(names) == 1 else None


def _keys(trace: SavedTrace) -> tuple[set[str], set[str]]:
    return {*trace.inputs}, {*trace.outputs}


def _common(each: Sequence[Mapping[str, Spec]]) -> dict[str, Spec]:
    """The first trace's Specs, with the sizes on which the traces differ left open."""
    common = {}
    for key, first in each[0].items():
        shapes = [specs[key].shape for specs in each]
        known = [s for s in shapes if s is not None and len(s) == len(first.shape or ())]
        sizes = [axis[0] if len({*axis}) == 1 else None for axis in zip(*known, strict=True)]
        common[key] = evolve(first, shape=sizes if len(known) == len(shapes) else None)
    return common
