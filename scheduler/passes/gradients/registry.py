"""Each op's rule, or the reason why it has none."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from attrs import frozen

from devices.dtypes import FLOAT32, NUMBERS, OPAQUE, RESOURCE, DType
from devices.errors import Code, Error, invalid
from scheduler.graph.nodes import Node
from scheduler.passes.gradients.values import Expr, Tape, ops, sum_to

DIFFERENTIABLE = NUMBERS | OPAQUE

# One for each input, in order. None stands for zeros, and those at the end may be left out.
Gradients: TypeAlias = Expr | Sequence[Expr | None]
Rule: TypeAlias = Callable[..., Gradients]
R = TypeVar("R", bound=Rule)


@frozen(eq=False)
class Step:
    """One node's part in the backward pass. Its rule gets this, and then the node's inputs."""

    tape: Tape
    node: Node
    given: Sequence[Expr | None]  # The gradient of each output. Not all are None.
    wanted: Sequence[bool]  # For each input, whether it depends on what is being varied.

    @property
    def inputs(self) -> list[Expr]:
        return self.tape.values(self.node.inputs)

    @property
    def outputs(self) -> list[Expr]:
        return self.tape.values(self.node.outputs)

    @property
    def attrs(self) -> Mapping[str, Any]:
        """The attrs that the kernel takes, without those that the inputs imply."""
        return {name: self.node.attrs[name] for name in self.node.schema.attrs}

    @property
    def y(self) -> Expr:
        return self.outputs[0]

    @property
    def dy(self) -> Expr:
        return self.given[0] or zero_gradient(self.y)

    @property
    def dys(self) -> list[Expr]:
        return [dy or zero_gradient(y) for y, dy in zip(self.outputs, self.given, strict=True)]

    def unbroadcast(self, *gradients: Expr | None) -> Gradients:
        """Sum gradients of the output's shape down to the shapes of a broadcasting op's inputs."""
        may_enlarge = self.tape.broadcasts.may_enlarge
        return [
            sum_to(dx, x.shape) if dx and wanted and may_enlarge(x.output, self.node.inputs) else dx
            for x, dx, wanted in zip(self.inputs, gradients, self.wanted, strict=True)
        ]


def gradient_dtype(dtype: DType) -> DType:
    """The dtype of a gradient. As in TensorFlow, a handle's variable is taken to be float32."""
    return FLOAT32 if dtype == RESOURCE else dtype


def zero_gradient(value: Expr) -> Expr:
    if value.dtype == RESOURCE:
        return ops.Fill(ops.VariableShape(value), value.tape.literal(0, FLOAT32))
    return ops.ZerosLike(value)


_rules: dict[str, Rule] = {}
_flat: set[str] = set()
_refusals: dict[str, str] = {}


def rule(*names: str) -> Callable[[R], R]:
    """Declare the decorated function, `(step, *inputs) -> gradients`, as these ops' rule."""

    def declare(function: R) -> R:
        assert _rules.keys().isdisjoint(names), names
        _rules.update(dict.fromkeys(names, function))
        return function

    return declare


def declare_flat(names: str) -> None:
    """Declare that these ops pass nothing back: their outputs count as constants."""
    _flat.update(names.split())


def refuse(names: str, advice: str) -> None:
    """Declare that a gradient through these ops is an error, which gives this advice."""
    _refusals.update(dict.fromkeys(names.split(), advice))


def is_flat(op: str) -> bool:
    return op in _flat


def declared_ops() -> tuple[set[str], set[str]]:
    """The ops that have a rule, and those that are declared to have none."""
    return {*_rules}, {*_flat, *_refusals}


def require_rule(node: Node) -> Rule:
    op = node.schema.name
    if op in _flat:
        raise node.blamed_for(invalid(f"{op} is declared to have no gradient. Use zeros."))
    if op not in _rules:
        advice = _refusals.get(op, "Compute its inputs outside the differentiated function.")
        name = f"The op {node.attrs['code'].name!r}" if "code" in node.attrs else op
        raise node.blamed_for(Error(Code.NOT_FOUND, f"{name} has no gradient. {advice}"))
    return _rules[op]
