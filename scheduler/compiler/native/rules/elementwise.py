"""Ops whose every result comes from the same place in their inputs."""

import math
from functools import partial, reduce
from typing import Any

from devices.dtypes import BOOL, FLOAT32, FLOAT64, HALVES, INT32
from scheduler.compiler.native.builder import StepBuilder
from scheduler.compiler.native.codegen.operations import FLOATS, OPERATIONS
from scheduler.compiler.native.rules.registry import require, rule, same_shapes
from scheduler.compiler.native.symbols import all_equal
from scheduler.compiler.native.views import View
from scheduler.graph.nodes import Node

_MAX_EXPONENT = 4
_MAX_SHIFT = 100


@rule(" ".join(name for name in OPERATIONS if name[0].isupper()))
def operation(builder: StepBuilder, node: Node, *operands: View) -> View:
    return builder.apply(node.schema.name, *operands, dtype=node.dtypes[0])


@rule("Erfc")
def erfc(builder: StepBuilder, node: Node, x: View) -> View:
    return builder.apply("rough_erfc" if _is_rounded(builder, x) else "Erfc", x)


@rule("Add AddV2")
def add(builder: StepBuilder, node: Node, x: View, y: View) -> View:
    for one, other in (x, y), (y, x):
        op, operands = builder.made_by.get(other, ("", ()))
        if op == "Erf" and _scalar(one) == 1 and _is_rounded(builder, operands[0]):
            return builder.apply("rough_erfc", builder.apply("Neg", operands[0]))
    return builder.apply(node.schema.name, x, y)


def _is_rounded(builder: StepBuilder, x: View) -> bool:
    """Whether it is a float32 that a product or a quotient has rounded, as in GELU."""
    op, _ = builder.made_by.get(x, ("", ()))
    return x.dtype == FLOAT32 and op in ("Mul", "Div", "RealDiv")


def _scalar(view: View) -> Any:
    return None if view.rank else view.constant


@rule("RealDiv")
def divide(builder: StepBuilder, node: Node, x: View, y: View) -> View:
    if y.dtype in FLOATS and (divisor := _scalar(y)) is not None:
        mantissa, exponent = math.frexp(divisor)
        if mantissa == 0.5 and abs(exponent) < _MAX_SHIFT:  # Then its reciprocal is exact.
            return builder.apply("Mul", x, View.of(1 / divisor))
    return builder.apply("RealDiv", x, y)


@rule("Cast")
def cast(builder: StepBuilder, node: Node, x: View) -> View:
    is_direct = node.attrs["Truncate"] or x.dtype == FLOAT64
    require(not (is_direct and node.dtypes[0] in HALVES), "It does not round as a float32 would.")
    return builder.cast(x, node.dtypes[0])


@rule("ZerosLike OnesLike", computes=False)
def like(builder: StepBuilder, node: Node, x: View) -> View:
    return builder.filled(x.shape, node.schema.name == "OnesLike", x.dtype)


@rule("AddN")
def add_n(builder: StepBuilder, node: Node, *addends: View) -> View:
    same_shapes(*addends)
    builder.computing += max(len(addends) - 2, 0)  # NumPy makes a call for each addition.
    return reduce(partial(builder.apply, "Add"), addends)


@rule("BiasAdd BiasAddV1")
def bias_add(builder: StepBuilder, node: Node, value: View, bias: View) -> View:
    require(value.rank >= 2)
    return builder.apply("Add", value, _per_channel(bias, value, node))


def _per_channel(vector: View, x: View, node: Node) -> View:
    axis = x.rank - 1 if node.attrs.get("data_format", "NHWC")[-1] == "C" else 1
    require(all_equal(vector.shape, [x.shape[axis]]))
    rest = x.rank - axis - 1
    return vector.restrided(vector.shape + (1,) * rest, vector.strides + (0,) * rest)


@rule("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def batch_norm(builder: StepBuilder, node: Node, x: View, *parameters: View) -> list[View]:
    require(not node.attrs["is_training"], "It is in training mode.")
    require(x.size, "Its input is empty.")
    require(x.rank == len(node.attrs["data_format"]), "Its input is not of its format's rank.")
    scale, offset, mean, variance = (_per_channel(vector, x, node) for vector in parameters)
    apply = builder.apply
    factor = apply("Div", scale, apply("Sqrt", apply("Add", variance, node.attrs["epsilon"])))
    y = apply("Add", apply("Mul", apply("Sub", x, mean), factor), offset)
    return [y, *parameters[2:], *parameters[2:], builder.filled((), 0, FLOAT32)][: len(node.dtypes)]


@rule("LeakyRelu")
def leaky_relu(builder: StepBuilder, node: Node, x: View) -> View:
    return builder.apply("leaky_relu", node.attrs["alpha"], x)


@rule("ReluGrad Relu6Grad SigmoidGrad TanhGrad")
def gradient(builder: StepBuilder, node: Node, *operands: View) -> View:
    same_shapes(*operands)
    return builder.apply(node.schema.name.lower().replace("grad", "_grad"), *operands)


@rule("ClipByValue")
def clip_by_value(builder: StepBuilder, node: Node, x: View, low: View, high: View) -> View:
    same_shapes(x, *(bound for bound in (low, high) if bound.rank))
    return builder.apply("Maximum", builder.apply("Minimum", x, high), low)


@rule("Select")
def select(
    builder: StepBuilder, node: Node, condition: View, if_true: View, if_false: View
) -> View:
    same_shapes(if_true, if_false)
    require(condition.rank in (0, 1, if_true.rank))
    require(all_equal(condition.shape, if_true.shape[: condition.rank]))
    shape = condition.shape + (1,) * (if_true.rank - condition.rank)
    return builder.apply("SelectV2", builder.reshape(condition, shape), if_true, if_false)


@rule("Pow")
def power(builder: StepBuilder, node: Node, x: View, y: View) -> View:
    exponent = y.constant
    if exponent is None or y.rank or exponent not in range(1, _MAX_EXPONENT + 1):
        return builder.apply("power", x, y)
    return reduce(partial(builder.apply, "Mul"), [x] * int(exponent))


@rule("FloorDiv FloorMod")
def floor_division(builder: StepBuilder, node: Node, x: View, y: View) -> View:
    is_quotient = node.schema.name == "FloorDiv"
    if is_quotient and x.dtype in FLOATS:
        return builder.apply("Floor", builder.apply("Div", x, y))
    result = builder.apply("floor_div" if is_quotient else "floor_mod", x, y)
    if y.constant is None or not y.constant.all():
        builder.check(builder.cast(builder.apply("Equal", y, 0, dtype=BOOL), INT32), 1)
    return result
