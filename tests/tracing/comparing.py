"""Compare a traced function with NumPy itself, and its gradient with finite differences."""

import warnings
from unittest import mock

import numpy as np
import pytest

import scheduler
from scheduler.passes import composites, optimize
from scheduler.tracing import trees

TOLERANCES = {2: 2e-2, 4: 1e-4, 8: 1e-10}


def plainly(function, *args):
    """What NumPy gives, on copies of the arguments."""
    copies = trees.map_leaves(lambda x: x.copy() if isinstance(x, np.ndarray) else x, args)
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*copies)


def assert_same(actual, expected, *, zero_signs=True):
    """The same structure, dtypes and shapes. Floats may differ by rounding, but not in kind."""
    (ours, structure), (theirs, their_structure) = trees.flatten(actual), trees.flatten(expected)
    assert structure == their_structure
    for got, wanted in zip(ours, map(np.asarray, theirs), strict=True):
        assert type(got) is np.ndarray
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind not in "fc":
            np.testing.assert_array_equal(got, wanted)
            continue
        tolerance = TOLERANCES[wanted.real.dtype.itemsize]
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
        if zero_signs and wanted.dtype.kind == "f":
            zeros = (got == 0) & (wanted == 0)
            np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(wanted[zeros]))


async def check(runtime, function, *args, placement=None, zero_signs=True):
    """The traced function gives what NumPy gives, or fails where NumPy does.

    If a call of NumPy stood in for some ops, then so do those ops, which a file would hold.
    """
    with mock.patch.object(composites, "_call", wraps=composites._call) as replaced:
        await _check(runtime, function, args, placement, zero_signs)
    if replaced.called:
        with mock.patch.object(optimize, "call_numpy", lambda graph, **_: graph):
            await _check(runtime, function, args, placement, zero_signs)


async def _check(runtime, function, args, placement, zero_signs):
    call = await runtime.instantiate(scheduler.function(function), placement=placement, jit=False)
    before = plainly(lambda *copies: copies, *args)
    try:
        expected = plainly(function, *args)
    except (ValueError, TypeError, IndexError, ArithmeticError):
        with pytest.raises(scheduler.Error):
            await call(*args)
    else:
        assert_same(await call(*args), expected, zero_signs=zero_signs)
    np.testing.assert_equal(args, before)
    await call.release()


def finite_differences(function, args, position, step=1e-6):
    x = np.array(args[position], float)
    slopes = np.zeros_like(x)
    for place in np.ndindex(x.shape):
        nudge = np.zeros_like(x)
        nudge[place] = step
        high, low = (
            plainly(function, *args[:position], moved, *args[position + 1 :])
            for moved in (x + nudge, x - nudge)
        )
        slopes[place] = (high - low) / (2 * step)
    return slopes


async def check_gradient(runtime, function, *args, argnums=(0,), placement=None):
    call = await runtime.instantiate(scheduler.grad(function, argnums), placement=placement)
    for position, got in zip(argnums, await call(*args), strict=True):
        expected = finite_differences(function, args, position)
        assert got.shape == expected.shape
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)
    await call.release()


def nodes_of(function, *args):
    """The nodes that a function lowers to, but for its arguments, constants and return."""
    traced, _ = scheduler.function(function).select(args, {})
    nodes = traced.concrete({}).body.graph.nodes
    return [node for node in nodes if node.op not in ("Arg", "Const", "Return")]
