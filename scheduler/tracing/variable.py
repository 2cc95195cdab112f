"""`scheduler.Variable`: state that lasts between calls, with a value in each runtime."""

from typing import Any

from devices.errors import Code, Error
from scheduler.functions.model import Model
from scheduler.functions.values import Spec
from scheduler.functions.variable import ModelVariable
from scheduler.graph.definitions import ModelDef, SetupStep
from scheduler.graph.nodes import Node, Output
from scheduler.tracing.scope import TraceScope, at_users_line, current_scope, refusal, this_thread
from scheduler.tracing.tensors import as_tensor, as_tracer, has_tracer, tracers_of
from scheduler.tracing.variable_trees import are_equal
from scheduler.tracing.views import output_of


class Variable(ModelVariable):
    """An array that traced functions read and assign, in the order in which they are written.

    Each runtime starts from `initial`, and keeps its value on the device that first uses it.
    Its `dtype` and `shape` are those of `initial`, and a save knows it by its `name`. A pickle or a
    copy is a new Variable, which starts from the value that this one has been given in a runtime.
    """

    shape: tuple[int, ...]

    def __init__(self, initial: Any, name: str = "variable") -> None:
        if this_thread.scope is not None:
            raise refusal(
                "A Variable made in a traced function would start afresh with each trace. "
                "Make it outside, and close over it."
            )
        if not isinstance(name, str) or not name or not name.isprintable():
            raise refusal(f"A Variable's name is some text, such as 'kernel', not {name!r:.80}.")
        self._initial = value = as_tensor(initial, "A Variable's initial value").copy()
        value.flags.writeable = False
        typed = {"dtype": value.dtype, "shape": Spec(value.dtype, value.shape).partial_shape}
        nodes = (
            Node("handle", "VarHandleOp", attrs={"shared_name": name.encode(), **typed}),
            Node("initial", "Placeholder", attrs=typed),
            Node("assign", "AssignVariableOp", (Output("handle"), Output("initial"))),
        )
        setup = SetupStep("initialize", {Output("initial"): value}, ("assign",))
        model = Model(ModelDef(name, nodes, setup=(setup,)))
        model.writers = []
        super().__init__(model, name)

    def __reduce__(self) -> tuple[Any, ...]:
        # A subclass's own attributes come along, as they would for any object.
        others = {name: value for name, value in vars(self).items() if name not in _ATTRIBUTES}
        return _rebuild, (type(self), self._latest(), self.name, self.model.age), others

    def _latest(self) -> Any:
        """Its value in the open runtime that writes it, or else in the one that did."""
        writers = [*(self.model.writers or ())]
        writers = [writer for writer in writers if writer.is_open] or writers
        first, *others = [writer.value_of(self) for writer in writers] or [self._initial]
        if not all(are_equal(first, other) for other in others):
            raise Error(
                Code.FAILED_PRECONDITION,
                f"{self} has different values in {len(writers)} runtimes, so it can't be pickled "
                "or copied. Use runtime.read() or runtime.save() on the one that you mean, or "
                "unload it from the others.",
            )
        return first


_ATTRIBUTES = frozenset({"_initial", "dtype", "handle", "model", "name", "shape", "spec"})


def _rebuild(cls: type[Variable], value: Any, name: str, age: tuple[int, ...]) -> Variable:
    """Users' pickles name this function, so it must keep its module, name and parameters."""
    variable = object.__new__(cls)
    Variable.__init__(variable, value, name)
    variable.model.rank_with(age)
    return variable


def _read(variable: ModelVariable) -> Any:
    scope = current_scope("Reading a Variable")
    inputs = [_handle(variable, scope)]
    node = scope.add_in_order([variable.model], "ReadVariableOp", inputs, dtype=variable.dtype)
    return tracers_of(node, [variable.shape])[0]


def _assign(variable: ModelVariable, value: Any) -> None:
    scope = current_scope("Assigning to a Variable")
    scope.trace.ops.require_uncovered("An assignment to a Variable")
    with at_users_line():
        value = as_tracer(value) if has_tracer(value) else value
        accepted = variable.spec.accept(value, "The value assigned to a Variable")
    inputs = [_handle(variable, scope), output_of(as_tracer(accepted))]
    scope.targets.append(scope.add_in_order([variable.model], "AssignVariableOp", inputs).name)


def _handle(variable: ModelVariable, scope: TraceScope) -> Output:
    if variable not in scope.shared:
        # Its attrs have the device that identifies it, whichever device this use asks for.
        attrs = variable.handle.attrs
        node = scope.add("VarHandleOp", [], name=variable.name, model=variable.model, **attrs)
        scope.shared[variable] = node.outputs[0]
    return scope.shared[variable]


ModelVariable._read_in_trace, ModelVariable._assign_in_trace = _read, _assign
ModelVariable._refusal = refusal
