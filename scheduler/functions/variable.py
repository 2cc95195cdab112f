"""A model's variable, which traced code and a runtime's `read`, `assign` and `restore` all take."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from devices.errors import invalid
from scheduler.functions.function import outside_any_trace
from scheduler.functions.values import Spec

if TYPE_CHECKING:
    from scheduler.functions.model import Model

Variables: TypeAlias = "ModelVariable | Sequence[Variables] | Mapping[Any, Variables] | None"


class ModelVariable:
    """A loaded model's variable, with a `name`, a `dtype` and a `shape`. Runtimes hold its values.

    A `scheduler.Variable` is one too: the only variable of a model of its own.
    """

    # How a trace records or refuses a use. `scheduler.tracing` builds on this, and sets them.
    _read_in_trace: ClassVar[Any] = None
    _assign_in_trace: ClassVar[Any] = None
    _refusal: ClassVar[Any] = invalid

    def __init__(self, model: "Model", name: str) -> None:
        self.model, self.name = model, name
        self.handle = model.graph.variable_handles[name]
        self.spec = Spec(self.handle.attrs["dtype"], self.handle.attrs["shape"])
        self.dtype, self.shape = self.spec.dtype, self.spec.shape

    def __repr__(self) -> str:
        return f"<Variable {self.name!r}: {self.spec}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelVariable) and other.handle is self.handle

    def __hash__(self) -> int:
        return hash(self.handle)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        raise ModelVariable._refusal(
            "A Variable is not an array. Close over it, and write variable.read(), or outside a "
            "traced function runtime.read(variable)."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        raise invalid(
            f"The variable {self.name!r} is part of a loaded model, so it can't be pickled or "
            "copied. Use runtime.read() for its value, or runtime.save()."
        )

    def read(self) -> Any:
        """Read the value that it has at this point in a traced function."""
        if ModelVariable._read_in_trace is None:
            raise outside_any_trace("Reading a Variable")
        return self._read_in_trace()

    def assign(self, value: Any) -> None:
        """Give it a value of its shape, converted to its dtype as a model's input would be."""
        if ModelVariable._assign_in_trace is None:
            raise outside_any_trace("Assigning to a Variable")
        self._assign_in_trace(value)
