"""A function of a model's library, and the attrs that bind its placeholders."""

import numbers
import operator
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from devices.dtypes import STRING
from devices.errors import Error, invalid
from devices.kernels.schema import check_inputs
from scheduler.functions.function import Concrete, by_position
from scheduler.functions.model_function import ModelFunction
from scheduler.functions.requirements import needed_in
from scheduler.functions.values import Spec, as_dtype
from scheduler.graph.attributes import Attrs, FunctionRef
from scheduler.graph.nodes import Node

if TYPE_CHECKING:
    from scheduler.functions.model import Model


class LibraryFunction(ModelFunction):
    """A library's function. It takes tensors by position, lists flattened, and gives a tuple."""

    runs_at_target = True

    def __init__(self, model: "Model", name: str) -> None:
        super().__init__(model, name)
        self._definition = model.definition.functions[name]

    @property
    def identity(self) -> Hashable:
        return self.model, "library", self.name

    def checked_attrs(self, attrs: Attrs) -> Attrs:
        kinds = self._definition.attr_types
        if unknown := [name for name in attrs if name not in kinds]:
            raise invalid(f"{self.name!r} has no attr {unknown[0]!r}, only {list(kinds)}.")
        checked = dict(self._definition.attr_defaults)
        for name, value in attrs.items():
            try:
                checked[name] = self._attr(value, kinds[name])
            except (TypeError, ValueError):
                raise invalid(
                    f"Attr {name!r} of {self.name!r} must be a {kinds[name]}, not {value!r:.80}."
                ) from None
        return checked

    def _attr(self, value: Any, kind: str) -> Any:
        if kind.startswith("list("):
            return tuple(self._attr(item, kind[len("list(") : -1]) for item in value)
        match kind, value:
            case "type", _:
                return as_dtype(value)
            case "int", _:
                return operator.index(value)
            case "float", numbers.Real():
                return float(value)
            case "bool", bool() | np.bool_():
                return bool(value)
            case "string", str():
                return value.encode()
            case ("string", bytes()) | ("func", FunctionRef()):
                return value
            case "shape", _:
                return Spec(STRING, value).partial_shape
            case "tensor", _:
                return Spec(as_dtype(np.asarray(value).dtype)).accept(value, "The attr").copy()
            case "func", str():
                return FunctionRef(value)
            case "func", LibraryFunction() if value.model is self.model:
                return FunctionRef(value.name)
        raise TypeError(kind)

    def implied_attrs(self, args: Sequence[Any]) -> Attrs:
        attrs: dict[str, Any] = {}
        if self._definition.attr_types and all(hasattr(arg, "dtype") for arg in args):
            with suppress(Error):  # The call itself converts what it can, and reports the rest.
                check_inputs(self._definition.inputs, attrs, [as_dtype(arg.dtype) for arg in args])
        return attrs

    def concrete(self, attrs: Attrs) -> Concrete:
        body = self.model.bodies.body(FunctionRef(self.name, attrs), spans_devices=True)
        specs = [(a.name, Spec(d)) for a in self._definition.inputs for d in a.dtypes(attrs)]
        return Concrete(body, by_position(self.name, specs), tuple)

    def needed_nodes(self) -> list[Node]:
        return needed_in(self.name, True, self.model.bodies)
