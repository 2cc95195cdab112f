"""The gradients of max pooling, which go to the input that won each window."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any, TypeVar

import numpy as np

from devices.dtypes import FLOATS, INTEGERS, REALS
from devices.kernels import T, Tensor, kernel, pooling
from devices.kernels.numerics import widened
from devices.kernels.operands import check_same_shape
from devices.kernels.pooling import MaxPool, Pool2D, Pool3D, lowest, moving_axes, pool_plan
from devices.kernels.windows import (
    Axis,
    Sliding,
    Windows,
    check_gradient,
    lines_along,
    reduce_windows,
)

TInput = TypeVar("TInput")


@kernel("MaxPoolGrad", shaped_by="", T=REALS)
def max_pool_grad(
    orig_input: Tensor[T], orig_output: Tensor[T], grad: Tensor[T], /, **attrs: MaxPool
) -> Tensor[T]:
    return _max_pool_grad(orig_input, orig_output, grad, *pooling.max_pool_2d(**attrs))


@kernel("MaxPoolGradV2", shaped_by="ksize strides", T=REALS)
def max_pool_grad_v2(
    orig_input: Tensor[T],
    orig_output: Tensor[T],
    grad: Tensor[T],
    ksize: Tensor[np.int32],
    strides: Tensor[np.int32],
    /,
    **attrs: Annotated[Any, pooling.pool_v2],
) -> Tensor[T]:
    return _max_pool_grad(orig_input, orig_output, grad, *pooling.pool_v2(ksize, strides, **attrs))


@kernel("MaxPoolGradGrad", shaped_by="", T=REALS)
def max_pool_grad_grad(
    orig_input: Tensor[T], orig_output: Tensor[T], grad: Tensor[T], /, **attrs: Pool2D
) -> Tensor[T]:
    return _max_pool_grad_grad(orig_input, orig_output, grad, *pooling.pool_2d(**attrs))


@kernel("MaxPoolGradGradV2", shaped_by="ksize strides", T=REALS)
def max_pool_grad_grad_v2(
    orig_input: Tensor[T],
    orig_output: Tensor[T],
    grad: Tensor[T],
    ksize: Tensor[np.int32],
    strides: Tensor[np.int32],
    /,
    **attrs: Annotated[Any, pooling.pool_v2],
) -> Tensor[T]:
    return _max_pool_grad_grad(
        orig_input, orig_output, grad, *pooling.pool_v2(ksize, strides, **attrs)
    )


@kernel("MaxPool3DGradGrad", shaped_by="", T=REALS)
def max_pool_3d_grad_grad(
    orig_input: Tensor[T], orig_output: Tensor[T], grad: Tensor[T], /, **attrs: Pool3D
) -> Tensor[T]:
    return _max_pool_grad_grad(orig_input, orig_output, grad, *pooling.pool_3d(**attrs))


def _max_pool_grad_grad(
    orig_input: Any, orig_output: Any, grad: Any, ksize: tuple[int, ...], sliding: Sliding
) -> Any:
    """For each window, `grad` at the first input that is its maximum."""
    windows, shape = pool_plan(orig_input.shape, ksize, sliding)
    check_gradient("orig_output", orig_output, shape)
    check_same_shape(orig_input, grad)
    if not orig_output.size:
        return orig_output
    picked, maxima = widened(grad), widened(orig_input)
    for dim, axis, x, maxima in _stages(orig_input, windows):
        source, picked = picked, np.zeros_like(maxima)
        for outputs, inputs, wins in _winners(dim, axis, x, maxima):
            _accumulate(picked[outputs], np.where(wins, source[inputs], 0), dim)
    return np.where(maxima == widened(orig_output), picked, 0).astype(grad.dtype, copy=False)


@kernel("MaxPool3DGrad", shaped_by="", T=FLOATS, TInput=FLOATS)
def max_pool_3d_grad(
    orig_input: Tensor[TInput], orig_output: Tensor[TInput], grad: Tensor[T], /, **attrs: Pool3D
) -> Tensor[T]:
    windows, shape = pool_plan(orig_input.shape, *pooling.pool_3d(**attrs))
    check_gradient("orig_output", orig_output, shape)
    check_gradient("grad", grad, shape)
    if not grad.size:
        return np.zeros_like(orig_input, grad.dtype)
    x, maxima, dy = widened(orig_input), widened(orig_output), widened(grad)
    dx = np.zeros_like(x, dy.dtype)
    for lines in itertools.product(*(axis.lines() for axis in windows)):
        outputs, inputs, _ = zip(*lines, strict=True)
        # Unlike in two dimensions, TensorFlow gives the whole gradient to each near tie.
        dx[inputs] += np.where(abs(x[inputs] - maxima[outputs]) < 1e-5, dy[outputs], 0)
    return dx.astype(grad.dtype, copy=False)


def _max_pool_grad(
    input: Any, output: Any, grad: Any, ksize: tuple[int, ...], sliding: Sliding
) -> Any:
    windows, shape = pool_plan(input.shape, ksize, sliding)
    check_gradient("orig_output", output, shape)
    check_gradient("grad", grad, shape)
    if not grad.size:
        return np.zeros_like(input)
    dx = widened(grad)
    for dim, axis, x, maxima in reversed(list(_stages(input, windows))):
        dy, dx = dx, np.zeros_like(x)
        for outputs, inputs, wins in _winners(dim, axis, x, maxima):
            _accumulate(dx[inputs], np.where(wins, dy[outputs], 0), dim)
    return dx.astype(grad.dtype, copy=False)


def _stages(input: Any, windows: Windows) -> Iterator[tuple[int, Axis, Any, Any]]:
    """Max pooling axis by axis, with each one's input and output.

    The last axis goes first, so that the first winner of each stage is the first of the window.
    """
    floor = lowest(input.dtype) if input.dtype in INTEGERS else -np.inf
    x = np.fmax(widened(input), floor)
    for dim, axis in reversed(moving_axes(windows)):
        maxima = reduce_windows(np.maximum, x, dim, axis, floor)
        yield dim, axis, x, maxima
        x = maxima


def _winners(dim: int, axis: Axis, x: Any, maxima: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each line, and where on it a window meets its maximum for the first time."""
    undecided = np.ones_like(maxima, bool)
    for outputs, inputs, is_one_window in lines_along(dim, axis):
        wins = x[inputs] == maxima[outputs]
        if is_one_window:
            wins &= wins.cumsum(dim) == 1
        else:
            wins &= undecided[outputs]
            undecided[outputs] ^= wins
        yield outputs, inputs, wins


def _accumulate(target: Any, part: Any, dim: int) -> None:
    """Add a line to another, or its sum to a single place."""
    target += part if part.shape == target.shape else part.sum(dim, part.dtype, keepdims=True)
