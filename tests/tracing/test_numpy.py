"""Each NumPy function that can be traced, against NumPy."""

import re

import numpy as np
import pytest

import scheduler
from scheduler.tracing import trees
from scheduler.tracing.lowering import dispatch, ufuncs
from tests.tracing import expressions
from tests.tracing.comparing import assert_same, check, check_gradient, nodes_of, plainly
from tests.tracing.expressions import EXPRESSIONS, as_function, awkward, inputs, smooth

DTYPES = "bool int8 uint8 int32 uint64 float16 float64 int64".split()

# Which of 0.0 and -0.0 comes first, or comes out of BLAS, NumPy leaves to the processor.
ANY_ZERO = re.compile("sort|max|min|unique|partition|clip|median|ntile|ptp|@|dot|ein|inner|co[nr]")
# At a single element, whose deviation is zero, the square root has no slope.
HAS_NO_GRADIENT = re.compile(r"std\(s\)")


@pytest.mark.parametrize("expression", EXPRESSIONS)
async def test_values_dtypes_and_shapes(runtime, expression):
    function, names = as_function(expression)
    number = EXPRESSIONS.index(expression)
    for dtype in ("float32", DTYPES[number % len(DTYPES)]):
        values = inputs(awkward(dtype), seed=len(expression))
        arguments = [values[name] for name in names]
        await check(runtime, function, *arguments, zero_signs=not ANY_ZERO.search(expression))


def weighted_total(function):
    def total(*args):
        leaves = [x for x in trees.flatten(function(*args))[0] if hasattr(x, "dtype")]
        leaves = [x.real + 2 * x.imag if x.dtype.kind == "c" else x for x in leaves]
        floats = [np.ravel(x) for x in leaves if x.dtype == np.float64]
        return sum((np.sin(x) * np.cumsum(np.ones_like(x))).sum() for x in floats)

    return total


@pytest.mark.parametrize("expression", [e for e in EXPRESSIONS if not HAS_NO_GRADIENT.search(e)])
async def test_gradients(runtime, expression):
    function, names = as_function(expression)
    total, values = weighted_total(function), inputs(smooth)
    arguments = [values[name] for name in names]
    floats = tuple(k for k, name in enumerate(names) if name not in "ijmn")
    try:
        value = plainly(total, *arguments)
    except (ValueError, TypeError, IndexError):
        return
    if floats and isinstance(value, float) and np.isfinite(value):
        await check_gradient(runtime, total, *arguments, argnums=floats)


def test_the_table_names_every_function():
    mentioned = set(re.findall(r"\w+", " ".join(EXPRESSIONS)))
    in_place = {"copyto", "fill_diagonal", "put_along_axis"}  # Which have tests of their own.
    declared = {function.__name__ for function in dispatch.LOWERINGS} | ufuncs.UFUNCS.keys()
    assert declared - mentioned == in_place


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8", "int64"])
@pytest.mark.parametrize("name", expressions.BINARY_UFUNCS)
async def test_every_pair_of_awkward_values(runtime, name, dtype):
    values = np.unique(awkward(dtype)(np.random.default_rng(0), 200))
    values = np.append(values, -values[values == 0])
    exponents = values[values >= 0] if name == "power" and dtype != "float32" else values
    ufunc = getattr(np, name)
    await check(runtime, ufunc, values[:, None], exponents, zero_signs=not ANY_ZERO.search(name))


@pytest.mark.parametrize(
    "expression",
    [
        "abs(a) + np.angle(a)",
        "np.rint(a) * a.conj() / (v + 4)",
        "np.log10(a + 4) + np.sign(a)",
        "a.var(0) + np.linalg.norm(a) + np.vdot(a, b)",
        "a.astype(bool) & np.isfinite(a)",
    ],
)
async def test_complex_numbers(runtime, expression):
    function, names = as_function(expression)
    values = inputs(awkward("complex64"))
    await check(runtime, function, *(values[name] for name in names))


async def test_signed_and_unsigned_integers_compare_exactly(runtime):
    signed, unsigned = np.array([-1, 2**63 - 1, 5]), np.array([2**64 - 1, 2**63, 5], np.uint64)
    await check(runtime, lambda x, y: (x < y, y <= x, x == y, y != x, y > -1), signed, unsigned)


async def test_logarithms_of_powers_are_whole(runtime):
    logs = scheduler.function(lambda k: (np.log10(10.0**k), np.log2(2.0**k)))
    for result in await runtime.run(logs, np.arange(-20, 40)):
        np.testing.assert_array_equal(result, np.arange(-20, 40))


async def test_a_filled_operand_is_never_made_and_keeps_its_gradient(runtime):
    def f(x, c):
        return (np.full_like(x, c) - x) * np.ones(x.shape) + np.full_like(x, 2) / np.full_like(x, 4)

    x, c = np.arange(6.0).reshape(2, 3), np.float64(5)
    await check(runtime, f, x, c)
    slope = scheduler.function(lambda x, c: scheduler.grad(lambda c: f(x, c).sum())(c))
    assert await runtime.run(slope, x, c) == 6
    call = await runtime.instantiate(scheduler.function(lambda x: x + np.zeros_like(x)))
    await call(np.ones(1 << 20))
    assert "Fill" not in call.source


async def test_cube_roots_are_numpys_to_the_bit(runtime):
    cubes = np.arange(-20, 40) ** 3  # NumPy's roots of these are whole only on some processors.
    roots = await runtime.run(scheduler.function(lambda x: np.cbrt(x)), cubes)
    np.testing.assert_array_equal(roots, np.cbrt(cubes))


async def test_a_stable_sort_of_many_ties(runtime):
    x = awkward("float64")(np.random.default_rng(0), (3, 400))
    await check(runtime, lambda x: (np.argsort(x, stable=True), x.argmax(1), x.argmin(0)), x)


async def test_strings_are_compared_joined_and_picked(runtime):
    @scheduler.function
    def greet(names, who):
        return ("hi " + names)[names != who]

    result = await runtime.run(greet, np.array(["ann", "bo"]), "ann")
    assert_same(result, np.array([b"hi bo"], object))


@pytest.mark.parametrize(
    ("expression", "op"),
    [
        ("a * 2", "Mul"),
        ("0.5 + a", "AddV2"),
        ("a ** 2", "Square"),
        ("np.maximum(a, 0)", "Maximum"),
        ("a < 1", "Less"),
        ("j // 2", "FloorDiv"),
        ("j << 1", "LeftShift"),
        ("a @ d", "MatMul"),
        ("a @ v", "Einsum"),
        ("c @ d", "BatchMatMulV2"),
        ("a.sum(1, keepdims=True)", "Sum"),
        ("a.mean()", "Mean"),
        ("a.max(0)", "Max"),
        ("a[1:, -1]", "StridedSlice"),
        ("a[[0, -1]]", "GatherV2"),
        ("a.T", "Transpose"),
        ("a.reshape(-1)", "Reshape"),
        ("np.where(m, a, 0)", "SelectV2"),
        ("np.concatenate([a, b])", "ConcatV2"),
        ("np.einsum('ij,kj->ik', a, b)", "Einsum"),
        ("a.astype('float32').copy().reshape(3, 4)[:] - 1", "Sub"),
    ],
)
def test_common_cases_are_one_node(expression, op):
    function, names = as_function(expression)
    values = inputs(awkward("float32"))
    assert [node.op for node in nodes_of(function, *(values[name] for name in names))] == [op]
