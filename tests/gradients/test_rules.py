"""Each rule against finite differences, and against TensorFlow where those can't judge."""

import numpy as np
import pytest

from devices.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INEXACT, VARIANT
from devices.errors import Error
from devices.kernels import Trait
from devices.kernels.registry import all_ops
from scheduler.passes.gradients import gradient
from scheduler.passes.gradients.registry import declared_ops
from scheduler.passes.gradients.values import body_of, ops
from tests.gradients import core_cases, other_cases  # noqa: F401 (they add to CASES)
from tests.gradients.cases import CASES, real, single
from tests.gradients.checking import check_gradients, interpret


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_first_and_second_order(case):
    check_gradients(*case.body_and_args(constants=True), order=2)
    if any(value.dtype not in INEXACT for value in case.inputs):
        check_gradients(*case.body_and_args(constants=False), order=1)


@pytest.mark.parametrize(
    ("data", "ids"),
    [
        ([0, 0, 0.5, 0, 0.7, 0, 2, 0.3, -1.5], [2, 2, 0, 2, 2, -1, 2, 0, 2]),
        ([[0, 0.5], [0, 0]], [[1, 1], [1, 1]]),
        ([], []),
    ],
)
def test_a_segment_product_with_zeros_to_third_order(data, ids):
    def product(tape, x):
        return [ops.UnsortedSegmentProd(x, tape.literal(ids), 3)]

    check_gradients(body_of("product", [FLOAT64], product), [np.array(data, FLOAT64)], order=3)


_DILATION = {"strides": (1, 2, 1, 1), "rates": (1, 1, 2, 1), "padding": "SAME"}
_BOXES = np.float32([[0.1, 0.2, 0.8, 0.7], [0.9, 0.3, 0.4, 1.4]])
_MOTION = np.float32([[0.6, 1.5], [0.3, -1]])


@pytest.mark.parametrize(
    ("compute", "args"),
    [
        (lambda x, w: ops.Dilation2D(x, w, **_DILATION), [real(2, 4, 5, 2), real(2, 3, 2)]),
        (lambda x, at: ops.CropAndResize(x, at, [1, 0], [3, 2]), [single(2, 4, 5, 2), _BOXES]),
        (
            lambda x: ops.CropAndResize(
                x, x.tape.literal(_BOXES, FLOAT32), [0, 0], [3, 2], method="nearest"
            ),
            [real(1, 4, 5, 1)],
        ),
        (
            lambda x: ops.ScaleAndTranslate(
                x, [2, 7], *(x.tape.literal(m, FLOAT32) for m in _MOTION)
            ),
            [real(1, 4, 5, 2)],
        ),
    ],
)
def test_image_ops_to_first_order(compute, args):
    body = body_of("f", [arg.dtype for arg in args], lambda _, *xs: [compute(*xs)])
    check_gradients(body, args, order=1)


def test_a_scale_is_not_taken_for_a_constant():
    def zoom(scale):
        return ops.ScaleAndTranslate(scale.tape.literal(single(1, 2, 2, 1)), [2, 2], scale, scale)

    with pytest.raises(Error, match="Only the images"):
        gradients_of(zoom, [1, 1], dtype=FLOAT32)


def test_every_op_between_inexact_tensors_has_a_rule_or_is_declared_to_have_none():
    def may_be_inexact(op, args):
        def dtypes(arg):
            if arg.dtype is not None:
                return {arg.dtype}
            return op.allowed.get(arg.type_attr or arg.type_list_attr, INEXACT)

        return any(not {*INEXACT, VARIANT}.isdisjoint(dtypes(arg)) for arg in args)

    with_rule, without = declared_ops()
    needy = {
        name
        for name, op in all_ops().items()
        if may_be_inexact(op, op.inputs) and may_be_inexact(op, op.outputs)
        if not op.declaration.__module__.startswith("tests.") and Trait.FUSED not in op.traits
    }
    assert needy - with_rule - without == {"BatchFunction", "SymbolicGradient"}  # Made calls.
    assert not with_rule & without


def test_every_rule_has_a_case():
    graphs = [case.body_and_args(constants=False)[0].graph for case in CASES]
    covered = {node.op for graph in graphs for node in graph.nodes}
    elsewhere = """Call Case If PartitionedCall RemoteCall StatefulPartitionedCall StatelessCase
        StatelessIf StatelessWhile While ReadVariableOp ResourceGather ResourceGatherNd
        CropAndResize Dilation2D ScaleAndTranslate"""
    assert declared_ops()[0] - covered == set(elsewhere.split())


def gradients_of(compute, *args, dtype=FLOAT64):
    """Of the sum of `compute`'s result."""
    args = [np.array(arg, dtype) for arg in args]
    body = body_of("f", [dtype] * len(args), lambda _, *xs: [compute(*xs)])
    (result,) = interpret(body, args)
    derived = gradient(body, tuple(range(len(args))))
    return [dx.tolist() for dx in interpret(derived, [*args, np.ones_like(result)])]


_WINDOWS = {"ksize": (1, 1, 2, 1), "strides": (1, 1, 1, 1), "padding": "VALID"}


@pytest.mark.parametrize(
    ("compute", "args", "expected"),
    [
        (ops.Maximum, ([1, 2], [1, 3]), [[1, 0], [0, 1]]),
        (ops.Minimum, ([1, 2], [1, 1]), [[1, 0], [0, 1]]),
        (lambda x: ops.Max(x, 0), ([3, 1, 3],), [[0.5, 0, 0.5]]),
        (lambda x: ops.TopKV2(x, 1), ([1, 3, 3],), [[0, 1, 0]]),
        (lambda x: ops.MaxPool(x, **_WINDOWS), ([[[[1], [1]]]],), [[[[[1], [0]]]]]),
        (lambda x, y: ops.TensorScatterMax(x, [[0]], y), ([1, 2], [1]), [[0.5, 1], [0.5]]),
        (lambda x: ops.ClipByValue(x, 0.0, 1.0), ([-1, 0, 1, 2],), [[0, 1, 1, 0]]),
        (ops.Abs, ([0, -2],), [[0, -1]]),
        (ops.Relu, ([0, 2],), [[0, 1]]),
        (ops.Relu6, ([0, 6, 3],), [[0, 0, 1]]),
        (ops.DivNoNan, ([3], [0]), [[0], [0]]),
        (ops.Pow, ([0, -2], [2, 3]), [[0, 12], [0, 0]]),
        (lambda x: ops.Prod(x, 0), ([2, 0, 5],), [[0, 10, 0]]),
        (lambda x: x * ops.Floor(x) * ops.StopGradient(x), ([2.5],), [[5]]),
        (lambda x: x * x.astype(np.dtype(np.int32)).astype(x.dtype), ([2.5],), [[2]]),
    ],
)
def test_ties_and_edges_are_as_in_tensorflow(compute, args, expected):
    assert gradients_of(compute, *args) == expected


def test_an_untaken_side_stays_zero():
    assert gradients_of(lambda x: ops.SelectV2(x > 0, ops.Sqrt(x), x), [0, 4]) == [[1, 0.25]]
    # The gradient that reaches Maximum is infinite.
    assert gradients_of(lambda x: ops.Log(ops.Maximum(x, 0.0)), [-1, 2]) == [[0, 0.5]]


def test_a_polynomial_has_every_derivative_at_zero():
    zero, one = np.float64(0), np.float64(1)
    body = body_of("cube", [FLOAT64], lambda _, x: [x**3])
    derivatives = []
    for order in range(1, 6):
        body = gradient(body, (0,))
        derivatives += interpret(body, [zero, *[one] * order])
    assert derivatives == [0, 0, 6, 0, 0]


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16])
def test_a_mean_of_more_elements_than_a_half_can_count(dtype):
    (dx,) = gradients_of(lambda x: ops.Mean(x, 0), np.ones(2**17), dtype=dtype)
    assert set(dx) == {2**-17}


def test_no_sum_undoes_a_broadcast_that_cannot_have_happened():
    body = body_of("f", [FLOAT64], lambda _, x: [ops.Tanh(x * 2 + 1) * x])
    assert "Sum" not in {node.op for node in gradient(body, (0,)).graph.nodes}
