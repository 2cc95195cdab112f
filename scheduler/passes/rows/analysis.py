"""Walk a graph with abstract values, to find where its results have their rows."""

from collections.abc import Container, Hashable, Sequence
from functools import reduce

from attrs import frozen

from devices.dtypes import ARRAYS, DType
from devices.errors import Code, Error
from devices.kernels import Trait
from scheduler.background import checkpoint
from scheduler.graph.graph import Body, Graph, callees, nodes_called_by
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import ARG
from scheduler.ops.calls import WHILES, is_plain_call
from scheduler.ops.deadness import FRAME, MERGES, SWITCHES
from scheduler.ops.user import op_name
from scheduler.passes.fold import Folder
from scheduler.passes.inline import MAX_DEPTH
from scheduler.passes.rows.rules import ALWAYS, RULES, apply_rule
from scheduler.passes.rows.values import (
    DEAD,
    EVERY,
    PROBES,
    SHARED,
    SIZES,
    Layout,
    Mixed,
    Rows,
    Step,
    Unshown,
    Value,
    require,
)
from scheduler.passes.shapes.abstract_values import UNKNOWN, AbstractValue, AbstractValues
from scheduler.passes.shapes.inference import taken_branch
from scheduler.passes.shapes.rules import infer_outputs

_CONDITIONALS = frozenset({"Case", "If", "StatelessCase", "StatelessIf"})


@frozen
class Cut:
    """How to cut a batch's result into its members': along an axis, so much for each row."""

    axis: int
    per_row: int


def find_cuts(graph: Graph, arguments: AbstractValues, rows: Container[int]) -> list[Cut | None]:
    """A cut for each result, or None for one that all members share.

    The arguments are those of any one member, and `rows` has the positions of those to be joined.
    If the graph is not shown to treat their rows apart, raise an Error that names the node.
    """
    values = [_argument(known, n in rows) for n, known in enumerate(arguments)]
    results = _Analysis().run(graph, values)
    return [_cut(graph, *pair) for pair in zip(graph.results, results, strict=True)]


def _argument(known: AbstractValue, has_rows: bool) -> Value:
    if has_rows and known.shape:
        return Value(Rows(0), [AbstractValue((count, *known.shape[1:])) for count in PROBES])
    return Value(SHARED, [known] * len(PROBES))


def _cut(graph: Graph, result: Output, value: Value) -> Cut | None:
    layout = value.layout
    try:
        require(graph.dtype(result) in ARRAYS, "gives what is not an array")
        require(layout is not SIZES, "gives the number of rows")
        if isinstance(layout, Rows) and layout.outer == 1:
            # An op of the user's may leave its shape open. The run checks the count of rows.
            return Cut(layout.axis, 1 if value.probes[0].shape is None else value.per_row)
        require(layout is SHARED)
    except Unshown as why:
        mixed = layout if isinstance(layout, Mixed) else Mixed(graph[result.node], str(why))
        raise _refusal(mixed) from None
    return None


def _refusal(mixed: Mixed) -> Error:
    message = f"The op {op_name(mixed.node)!r} {mixed.why}."
    return mixed.node.blamed_for(Error(Code.FAILED_PRECONDITION, message))


def _unknown(layout: Layout, node: Node) -> list[Value]:
    return [Value(layout, [UNKNOWN] * len(PROBES))] * len(node.dtypes)


def _require_shared(choice: Value, node: Node) -> None:
    if choice.layout is not SHARED:
        raise _refusal(Mixed(node, "has a condition that depends on the rows, or on their number"))


class _Analysis:
    """A mixed value is an obstacle only once it reaches a result, a condition or a check."""

    def __init__(self) -> None:
        self._folder = Folder()
        self._callers: list[Body] = []
        # The arguments are kept, since a key is valid only while they live.
        self._calls: dict[Hashable, tuple[Sequence[Value], Sequence[Value]]] = {}

    def run(self, graph: Graph, arguments: Sequence[Value]) -> Sequence[Value]:
        values = dict(zip(map(Output, graph.parameters), arguments, strict=True))
        dead: set[str] = set()
        for node in (node for node in graph.nodes[:-1] if node.schema is not ARG):
            checkpoint()
            inputs = [values[output] for output in node.inputs]
            if _is_dead(node, inputs, dead):
                dead.add(node.name)
                outputs: Sequence[Value] = _unknown(DEAD, node)
            else:
                outputs = self._outputs(node, inputs, [*map(graph.dtype, node.inputs)])
            values.update(zip(node.outputs, outputs, strict=True))
        return [values[result] for result in graph.results]

    def _outputs(self, node: Node, inputs: list[Value], dtypes: list[DType]) -> Sequence[Value]:
        name = node.schema.name
        if is_plain_call(node):
            return self._call(node, node.attrs["f"], inputs)
        if name in WHILES:
            return self._while(node, inputs)
        if name in _CONDITIONALS:
            return self._conditional(node, inputs)
        if name in SWITCHES:
            return _switch(node, *inputs)
        if name in MERGES:
            return [_joined(node, inputs), Value(SHARED, [AbstractValue(())] * len(PROBES))]
        if node.has(Trait.FORWARDS):
            return inputs
        if RULES.get(name) not in ALWAYS:
            for inner in (node, *nodes_called_by(node)):
                if inner.schema.has_effects or (inner.schema.waits and not any(callees(inner))):
                    raise _refusal(Mixed(inner, "has an effect, which each call must have"))
        outputs = self._by_rule(node, inputs, dtypes)
        if isinstance(outputs, Mixed):
            if not node.schema.is_pure or node.has(Trait.MAY_FAIL):  # It matters even if unread.
                raise _refusal(outputs)
            return _unknown(outputs, node)
        return outputs

    def _by_rule(
        self, node: Node, inputs: list[Value], dtypes: list[DType]
    ) -> Sequence[Value] | Mixed:
        read = inputs[:1] if node.op == "Assert" else inputs  # The rest only make its message.
        if mixed := [value.layout for value in read if isinstance(value.layout, Mixed)]:
            return mixed[0]
        is_shared = all(value.layout is SHARED for value in inputs)
        probes = [
            infer_outputs(node, [value.probes[n] for value in inputs], dtypes, self._folder)
            for n in range(1 if is_shared else len(PROBES))
        ]
        probes *= len(PROBES) // len(probes)
        shaped = [Value(SHARED, known) for known in zip(*probes, strict=True)]
        if is_shared and RULES.get(node.schema.name) not in ALWAYS:
            return shaped
        try:
            found = apply_rule(Step(node, inputs, shaped, dtypes))
        except Unshown as why:
            return Mixed(node, str(why))
        except (LookupError, ValueError, TypeError, ZeroDivisionError):  # The run will say more.
            return Mixed(node, "has inputs that don't fit it")
        return found if isinstance(found, Sequence) else [Value(found, v.probes) for v in shaped]

    def _call(self, node: Node, body: Body, arguments: Sequence[Value]) -> Sequence[Value]:
        if body in self._callers or len(self._callers) >= MAX_DEPTH:
            raise _refusal(Mixed(node, "is recursive"))
        if (key := (body, *(value.key for value in arguments))) not in self._calls:
            self._callers.append(body)
            self._calls[key] = arguments, self.run(body.graph, arguments)
            self._callers.pop()
        return self._calls[key][1]

    def _conditional(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        choice, *arguments = inputs
        if choice.layout is EVERY and _guards_an_assert(node, choice, arguments):
            passed = Value(SHARED, choice.probes)
            arguments = [passed if value is choice else value for value in arguments]
            return self._call(node, node.attrs["then_branch"], arguments)
        _require_shared(choice, node)
        taken = taken_branch(node, choice.probes)
        branches = [self._call(node, b, arguments) for b in ([taken] if taken else callees(node))]
        return [_joined(node, outputs) for outputs in zip(*branches, strict=True)]

    def _while(self, node: Node, state: list[Value]) -> Sequence[Value]:
        while True:  # Each join can only lose knowledge, so this ends.
            after = self._call(node, node.attrs["body"], state)
            joined = [_joined(node, pair) for pair in zip(state, after, strict=True)]
            if [value.key for value in joined] == [value.key for value in state]:
                _require_shared(self._call(node, node.attrs["cond"], state)[0], node)
                return state
            state = joined


def _is_dead(node: Node, inputs: Sequence[Value], dead: set[str]) -> bool:
    are_dead = [value.layout is DEAD for value in inputs]
    if node.schema.name in MERGES:
        return all(are_dead)
    may_die = node.op != "ControlTrigger" and node.schema is not FRAME
    return may_die and (any(are_dead) or not dead.isdisjoint(node.control_inputs))


def _guards_an_assert(node: Node, choice: Value, arguments: Sequence[Value]) -> bool:
    """Whether an If fails when its condition is false, as the one that `tf.Assert` makes does."""
    if (otherwise := node.attrs.get("else_branch")) is None:
        return False
    graph: Graph = otherwise.graph
    pairs = zip(graph.parameters, arguments, strict=True)
    conditions = {Output(name) for name, value in pairs if value is choice}
    return any(inner.op == "Assert" and inner.inputs[0] in conditions for inner in graph.nodes)


def _joined(node: Node, values: Sequence[Value]) -> Value:
    return reduce(lambda one, other: one.join(other, node), values)


def _switch(node: Node, data: Value, choice: Value) -> Sequence[Value]:
    _require_shared(choice, node)
    if (known := choice.probes[0].value) is None or known.ndim:
        return [data, data]
    return [data if port == known else Value(DEAD, data.probes) for port in (False, True)]
