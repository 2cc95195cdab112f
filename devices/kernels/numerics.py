"""What the arithmetic families share: constants and working precision."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

import ml_dtypes
import numpy as np

from devices.dtypes import (
    FLOAT8S,
    FLOAT32,
    HALVES,
    INEXACT,
    DType,
)

F = TypeVar("F", bound=Callable[..., Any])
Binary = Callable[[Any, Any], Any]

MANTISSA_BITS = {dtype: ml_dtypes.finfo(dtype).nmant for dtype in INEXACT | FLOAT8S}  # type: ignore[no-untyped-call]


@lru_cache(maxsize=1024)
def constant(value: float, dtype: DType) -> Any:
    """A read-only 0-d array. It promotes nothing, and a ufunc takes it quicker than a number."""
    array = np.array(value).astype(dtype)
    array.flags.writeable = False
    return array


def finite_range(dtype: DType) -> tuple[Any, Any]:
    describe: Any = np.iinfo if dtype.kind in "iu" else ml_dtypes.finfo
    limits = describe(dtype)
    return limits.min, limits.max


def working_dtype(dtype: DType) -> DType:
    """The dtype in which to add up many values of `dtype`."""
    return FLOAT32 if dtype in HALVES else dtype


def widened(x: Any) -> Any:
    """A half as float32; anything else as it is."""
    return x.astype(FLOAT32) if x.dtype in HALVES else x


def halves_in_float32(function: F) -> F:
    """Have a function of tensors of one dtype work on halves in float32, and round once."""

    @wraps(function)
    def compute(*tensors: Any) -> Any:
        if (dtype := tensors[0].dtype) in HALVES:
            return function(*map(widened, tensors)).astype(dtype)
        return function(*tensors)

    return cast(F, compute)


def rounded_away(x: Any) -> Any:
    """Round to whole numbers, with halves going away from zero, as in C."""
    whole = np.trunc(x)
    return whole + np.copysign(abs(x - whole) >= 0.5, x)
