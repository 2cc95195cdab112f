"""Generated graphs, and what is left to NumPy."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.native.lowered import TARGETS, check, counted, floats

shapes = st.lists(st.sampled_from([1, 2, 3, 5, 8, 19, 0]), max_size=4).map(tuple)


def grow(draw, g, values, *, only_native=False):
    """Add a node that reads earlier values. Each is a tensor and its shape."""
    x, shape = draw(st.sampled_from(values[::-1]))
    axis = draw(st.integers(0, len(shape) - 1)) if shape else None
    kinds = ["unary", "binary", "binary", "reshape", "unary" if only_native else "numpy"]
    kinds += ["transpose", "slice", "reduce", "concat", "pad", "softmax", "product"] * bool(shape)

    def resized(size):
        return (*shape[:axis], size, *shape[axis + 1 :])

    match draw(st.sampled_from(kinds)):
        case "unary":
            return g.op(draw(st.sampled_from(["Tanh", "Relu", "Neg", "Sigmoid"])), x), shape
        case "numpy":
            return g.Atan(x), shape
        case "binary":
            y, other = draw(st.sampled_from([v for v in values[::-1] if _fits(v[1], shape)]))
            op = draw(st.sampled_from(["AddV2", "Sub", "Maximum", "Mul"]))
            return g.op(op, x, g.Tanh(y) if op == "Mul" else y), np.broadcast_shapes(shape, other)
        case "reshape":
            new = draw(st.sampled_from([shape[::-1], (math.prod(shape),), (*shape, 1)]))
            return g.Reshape(x, np.array(new, np.int32)), new
        case "transpose":
            order = draw(st.permutations(range(len(shape))))
            return g.Transpose(x, order), tuple(shape[n] for n in order)
        case "slice":
            step, zeros = draw(st.sampled_from([2, -1])), [0] * (axis + 1)
            y = g.StridedSlice(x, zeros, zeros, [1] * axis + [step], begin_mask=255, end_mask=255)
            return y, resized(len(range(shape[axis])[::step]))
        case "reduce":
            op = draw(st.sampled_from(["Sum", "Max"])) if shape[axis] else "Sum"
            return g.op(op, x, [axis], keep_dims=True), resized(1)
        case "concat":
            y, _ = draw(st.sampled_from([v for v in values if v[1] == shape]))
            return g.ConcatV2(x, y, axis), resized(2 * shape[axis])
        case "pad":
            widths = [[1, 2] if n == axis else [0, 0] for n in range(len(shape))]
            return g.Pad(x, widths), resized(shape[axis] + 3)
        case "softmax":
            return g.Softmax(x), shape
        case "product":
            columns = draw(st.sampled_from([shape[-1], 1, 17]))
            weights = floats(shape[-1], columns) / np.float32(shape[-1] + 1)
            y = g.Einsum(x, weights, equation="...i,ij->...j")
            return y, (*shape[:-1], columns)


def _fits(a, b):
    return all(m == n or 1 in (m, n) for m, n in zip(a[::-1], b[::-1], strict=False))


@settings(max_examples=3 * settings().max_examples)
@given(st.data(), shapes, st.sampled_from(TARGETS))
def test_generated_graphs(data, shape, target):
    def build(g, x, row):
        values = [(row, shape[-1:]), (x, shape)]
        for _ in range(data.draw(st.integers(3, 12))):
            values.append(grow(data.draw, g, values))
        return values[-1][0], data.draw(st.sampled_from(values))[0]

    arguments = floats(*shape), floats(*shape[-1:], seed=1)
    check(build, *arguments, steady=1, target=target, tolerance=1e-4, may_fall_back=True)


@given(st.data(), shapes.filter(all), st.sampled_from(TARGETS))
def test_generated_loops(data, shape, target):
    def body(f, i, *state):
        values = [(f.Cast(i, DstT=np.dtype(np.float32)), ()), *((x, shape) for x in state)]
        for _ in range(data.draw(st.integers(1, 8))):
            values.append(grow(data.draw, f, values, only_native=True))
        fitting = st.sampled_from([x for x, own in values[::-1] if own == shape])
        return [data.draw(fitting) for _ in state]

    arguments = np.array(3, np.int32), *(floats(*shape, seed=seed) for seed in range(3))
    check(lambda g, n, *xs: counted(g, body, n, *xs)(g), *arguments, target=target, tolerance=1e-4)


def test_programs_run_on_both_sides_of_what_falls_back():
    def build(g, x):
        wide = g.Cast(g.Exp(x), DstT=np.dtype(np.int16), name="wide")
        return g.AddV2(g.Atan(g.Tanh(x), name="angle"), g.Neg(x)), wide

    lowered = check(build, floats(5), may_fall_back=True)
    assert len(lowered.programs) == 2
    assert set(lowered.fallbacks) == {
        ("angle", "Atan", "The op has no native code."),
        ("wide", "Cast", "It has no native code for int16."),
    }


def test_a_little_work_is_left_to_numpy():
    options = {"however_small": False, "may_fall_back": True}

    def build(g, x):
        return g.Sin(g.Neg(g.Tanh(x)))

    assert [f.op for f in check(build, floats(16), **options).fallbacks] == ["Tanh", "Neg", "Sin"]
    assert not check(build, floats(100_000), **options).fallbacks


def test_a_node_that_would_fail_fails_in_its_own_kernel():
    lowered = check(lambda g, x: g.BiasAdd(g.Tanh(x), [1.0]), floats(2, 3))
    assert [fallback.op for fallback in lowered.fallbacks] == ["BiasAdd"]
