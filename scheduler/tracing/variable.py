"""`scheduler.Variable`: state that lasts between calls, with a value in each runtime."""

import itertools
from typing import Any

from devices.names import ANYWHERE
from scheduler.functions.model import Model
from scheduler.functions.values import Spec
from scheduler.graph.definitions import ModelDef, SetupStep
from scheduler.graph.nodes import Node, Output
from scheduler.passes.colocate import REQUESTED
from scheduler.tracing.scope import TraceScope, at_users_line, current_scope, refusal, this_thread
from scheduler.tracing.tensors import as_tensor, as_tracer, has_tracer, tracers_of
from scheduler.tracing.views import output_of

_serial_numbers = itertools.count()


class Variable:
    """An array that traced functions read and assign, in the order in which they are written.

    Each runtime starts from `initial`, and keeps its value on the device that first uses it.
    Its `dtype` and `shape` are those of `initial`.
    """

    def __init__(self, initial: Any) -> None:
        if this_thread.scope is not None:
            raise refusal(
                "A Variable made in a traced function would start afresh with each trace. "
                "Make it outside, and close over it."
            )
        value = as_tensor(initial, "A Variable's initial value").copy()
        value.flags.writeable = False
        self.dtype, self.shape = value.dtype, value.shape
        self.spec = Spec(value.dtype, value.shape)
        self.name = f"variable_{next(_serial_numbers)}"
        typed = {"dtype": value.dtype, "shape": self.spec.partial_shape}
        self._handle_attrs: dict[str, Any] = {"shared_name": self.name, **typed}
        nodes = (
            Node("handle", "VarHandleOp", attrs=self._handle_attrs),
            Node("initial", "Placeholder", attrs=typed),
            Node("assign", "AssignVariableOp", (Output("handle"), Output("initial"))),
        )
        setup = SetupStep("initialize", {Output("initial"): value}, ("assign",))
        self.model = Model(ModelDef(self.name, nodes, setup=(setup,)))

    def __repr__(self) -> str:
        return f"<Variable {self.spec}>"

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        raise refusal("A Variable is not an array. Close over it, and write variable.read().")

    def read(self) -> Any:
        """Read the value that it has at this point in a traced function."""
        scope = current_scope("Reading a Variable")
        inputs = [self._handle(scope)]
        node = scope.add_in_order([self.model], "ReadVariableOp", inputs, dtype=self.dtype)
        return tracers_of(node, [self.shape])[0]

    def assign(self, value: Any) -> None:
        """Give it a value of its shape, converted to its dtype as a model's input would be."""
        scope = current_scope("Assigning to a Variable")
        scope.trace.ops.require_uncovered("An assignment to a Variable")
        with at_users_line():
            value = as_tracer(value) if has_tracer(value) else value
            accepted = self.spec.accept(value, "The value assigned to a Variable")
        inputs = [self._handle(scope), output_of(as_tracer(accepted))]
        scope.targets.append(scope.add_in_order([self.model], "AssignVariableOp", inputs).name)

    def _handle(self, scope: TraceScope) -> Output:
        if self not in scope.shared:
            # Whatever device a use asks for, it means this one variable.
            attrs = {**self._handle_attrs, REQUESTED: ANYWHERE}
            node = scope.add("VarHandleOp", [], name=self.name, model=self.model, **attrs)
            scope.shared[self] = node.outputs[0]
        return scope.shared[self]
