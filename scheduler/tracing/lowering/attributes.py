"""An array's attributes and methods, most of which are NumPy's functions of the same name."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from scheduler.tracing.tracer import Tracer, lowered
from scheduler.tracing.views import local_copy


def _like(function: Any) -> Callable[..., Any]:
    return lambda x, /, *args, **kwargs: lowered("call", function, (x, *args), kwargs)


def _spread(function: Any) -> Callable[..., Any]:
    """A method that takes `x.reshape(2, 3)` as well as `x.reshape((2, 3))`."""
    return lambda x, /, *a, **kwargs: lowered(
        "call", function, (x, *a) if len(a) < 2 else (x, a), kwargs
    )


def _conjugate(x: Tracer) -> Any:
    return np.conjugate(x) if x.dtype.kind == "c" else x


def _copy(x: Tracer, order: Any = "C") -> Any:
    return local_copy(x, x.form)


def _fill(x: Tracer, value: Any) -> None:
    x[...] = value


def _sort(x: Tracer, /, *args: Any, **kwargs: Any) -> None:
    x[...] = np.sort(x, *args, **kwargs)


_METHODS: dict[str, Callable[..., Any]] = {
    **{
        name: _like(getattr(np, name))
        for name in "all any argmax argmin argpartition argsort astype choose clip cumprod cumsum "
        "diagonal dot max mean min nonzero prod ravel repeat round searchsorted squeeze std sum "
        "swapaxes take trace var".split()
    },
    "reshape": _spread(np.reshape),
    "transpose": _spread(np.transpose),
    "compress": lambda x, condition, axis=None: np.compress(condition, x, axis),
    "flatten": lambda x, order="C": x.ravel(order).copy(),
    "conj": _conjugate,
    "conjugate": _conjugate,
    "copy": _copy,
    "fill": _fill,
    "sort": _sort,
}

ATTRIBUTES: dict[str, Callable[[Any], Any]] = {
    **{name: partial(partial, method) for name, method in _METHODS.items()},
    "T": np.transpose,
    "mT": np.matrix_transpose,
    "real": np.real,
    "imag": np.imag,
    "size": np.size,
    "itemsize": lambda x: x.dtype.itemsize,
    "nbytes": lambda x: x.size * x.dtype.itemsize,
    "device": lambda x: "cpu",
}
