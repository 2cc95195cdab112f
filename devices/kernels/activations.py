"""Activation functions, and the ops that the gradients of elementwise functions are made of."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from devices.dtypes import FLOAT32, FLOAT64, FLOATS, HALVES, INEXACT, REALS, DType
from devices.kernels import T, Tensor, Trait, kernel
from devices.kernels.numerics import Binary, constant, halves_in_float32, widened
from devices.kernels.operands import check_same_shape
from devices.kernels.unary import sigmoid

DEFAULT_SLOPE = float(np.float32(0.2))  # Attrs have single precision.
SELU_SCALE = 1.0507009873554804934
SELU_SCALED_ALPHA = 1.7580993408473768599

# `clip` starts slower than `maximum` with a scalar, and then runs three times as fast.
_CLIP_FROM_SIZE = 2048
_CLIP_DTYPES = frozenset({FLOAT32, FLOAT64})


@kernel("Relu", outputs="activations", elementwise=True, T=REALS, gpu=REALS)
def relu(features: Tensor[T], /, out: Any = None) -> Tensor[T]:
    dtype = features.dtype
    if features.size >= _CLIP_FROM_SIZE and dtype in _CLIP_DTYPES:
        return features.clip(constant(0, dtype), constant(math.inf, dtype), out)
    return np.maximum(features, constant(0, dtype), out=out)


@kernel("Relu6", outputs="activations", elementwise=True, T=REALS, gpu=REALS)
def relu6(features: Tensor[T], /, out: Any = None) -> Tensor[T]:
    if (dtype := features.dtype) in HALVES:
        return relu6(widened(features)).astype(dtype)
    return features.clip(constant(0, dtype), constant(6, dtype), out)


@kernel("LeakyRelu", outputs="activations", elementwise=True, T=REALS, gpu=FLOATS)
def leaky_relu(features: Tensor[T], /, *, alpha: float = DEFAULT_SLOPE) -> Tensor[T]:
    slope = constant(alpha, features.dtype)
    if 0 < float(slope) <= 1:  # Only then is the larger the right one. It is far quicker.
        return np.maximum(features, features * slope)
    return np.where(features > 0, features, features * slope)


@kernel("Elu", outputs="activations", elementwise=True, T=FLOATS, gpu=FLOATS)
@halves_in_float32
def elu(features: Tensor[T], /) -> Tensor[T]:
    return relu(features) + _exponential_part(features)


@kernel("Selu", outputs="activations", elementwise=True, T=FLOATS, gpu=FLOATS)
@halves_in_float32
def selu(features: Tensor[T], /) -> Tensor[T]:
    return SELU_SCALE * relu(features) + SELU_SCALED_ALPHA * _exponential_part(features)


def _exponential_part(x: Any) -> Any:
    return np.exp(np.minimum(x, constant(0, x.dtype))) - constant(1, x.dtype)


@kernel("Softplus", outputs="activations", elementwise=True, T=FLOATS, gpu=FLOATS)
@halves_in_float32
def softplus(features: Tensor[T], /) -> Tensor[T]:
    return relu(features) + np.log1p(np.exp(-abs(features)))


@kernel("Softsign", outputs="activations", elementwise=True, T=FLOATS, gpu=FLOATS)
@halves_in_float32
def softsign(features: Tensor[T], /) -> Tensor[T]:
    return features / (abs(features) + constant(1, features.dtype))


@kernel("LeakyReluGrad", outputs="backprops", elementwise=True, T=REALS)
def leaky_relu_grad(
    gradients: Tensor[T], features: Tensor[T], /, *, alpha: float = DEFAULT_SLOPE
) -> Tensor[T]:
    check_same_shape(gradients, features)
    return np.where(features > 0, gradients, gradients * constant(alpha, gradients.dtype))


# These three differ in the names and the order of their inputs.


def _declare_by_features(name: str, function: Binary, dtypes: Iterable[DType]) -> None:
    compute = halves_in_float32(function)

    @kernel(name, Trait.BROADCASTS, outputs="backprops", elementwise=True, T=dtypes)
    def gradient(gradients: Tensor[T], features: Tensor[T], /) -> Tensor[T]:
        check_same_shape(gradients, features)
        return compute(gradients, features)


def _declare_by_outputs(name: str, function: Binary) -> None:
    compute = halves_in_float32(function)

    @kernel(name, outputs="backprops", elementwise=True, T=FLOATS)
    def gradient(gradients: Tensor[T], outputs: Tensor[T], /) -> Tensor[T]:
        check_same_shape(gradients, outputs)
        return compute(gradients, outputs)


def _declare_by_y(name: str, function: Binary, *traits: Trait) -> None:
    compute = halves_in_float32(function)

    @kernel(name, *traits, outputs="z", elementwise=True, T=INEXACT)
    def gradient(y: Tensor[T], dy: Tensor[T], /) -> Tensor[T]:
        if y.shape != dy.shape:  # TensorFlow asks only for as many elements.
            dy = dy.reshape(y.shape)
        return compute(y, dy)


def _steep(gradient: Binary) -> Binary:
    """The gradient of a function with a pole, where a `dy` of zero must still give zero."""
    return lambda y, dy: np.where(dy == 0, dy, gradient(y.conj(), dy))


_declare_by_features("ReluGrad", lambda dy, x: dy * (x > 0), REALS)
_declare_by_features("Relu6Grad", lambda dy, x: dy * ((x > 0) & (x < 6)), REALS)
_declare_by_features("SoftplusGrad", lambda dy, x: dy * sigmoid(x), FLOATS)
_declare_by_features("SoftsignGrad", lambda dy, x: dy / np.square(abs(x) + 1), FLOATS)

_declare_by_outputs("EluGrad", lambda dy, y: np.where(y < 0, dy * (y + 1), dy))
_declare_by_outputs(
    "SeluGrad", lambda dy, y: dy * np.where(y >= 0, SELU_SCALE, y + SELU_SCALED_ALPHA)
)

_declare_by_y("SigmoidGrad", lambda y, dy: dy * y * (1 - y), Trait.BROADCASTS)
_declare_by_y("TanhGrad", lambda y, dy: dy * (1 - y * y), Trait.BROADCASTS)
_declare_by_y("SqrtGrad", _steep(lambda y, dy: 0.5 * dy / y))
_declare_by_y("RsqrtGrad", _steep(lambda y, dy: -0.5 * (dy * y) * (y * y)))
_declare_by_y("ReciprocalGrad", _steep(lambda y, dy: -dy * y * y))
_declare_by_y("InvGrad", _steep(lambda y, dy: -dy * y * y))
