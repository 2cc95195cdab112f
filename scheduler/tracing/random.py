"""`scheduler.random`: NumPy's `Generator`, with fresh draws at each call of a traced function.

Each draw takes a new seed when it runs. The common distributions are then TensorFlow's stateless
ops, so they can be placed and saved. The others are NumPy's own, in an op.
"""

import math
import operator
from collections.abc import Callable
from functools import wraps
from typing import Any, cast

import numpy as np

from devices.dtypes import FLOAT64, INT64
from devices.errors import invalid
from scheduler.functions.function import P
from scheduler.functions.model import Model
from scheduler.functions.values import Spec
from scheduler.graph.definitions import ModelDef
from scheduler.tracing.op import op
from scheduler.tracing.scope import refusal, this_thread
from scheduler.tracing.tensors import as_tracer, constant, emit
from scheduler.tracing.tracer import Tracer, lowering
from scheduler.tracing.variable import Variable

_SEEDS = Model(ModelDef("random", ()))  # The streams of seeds are this model's state.
_MAX_SEED = 2**63 - 1
_COUNTS = "binomial geometric hypergeometric logseries negative_binomial poisson zipf".split()
_REALS = """chisquare f noncentral_chisquare noncentral_f pareto power rayleigh standard_cauchy
standard_t triangular vonmises wald weibull""".split()


def _traced(method: Callable[P, Any]) -> Callable[P, Any]:
    """Use a method in a trace, and outside any, NumPy's method of the same name."""

    @wraps(method)
    def draw(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if this_thread.scope is None:
            return getattr(self._plain(), method.__name__)(*args, **kwargs)
        return method(self, *args, **kwargs)

    draw.__doc__ = f"Draw as `np.random.Generator.{method.__name__}` does."
    return cast(Callable[P, Any], draw)


class Generator:
    """A random generator with NumPy's methods, whose draws are fresh at each call of a function.

    With a seed, each runtime gives the same sequence of draws, which are not NumPy's numbers.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._seed = None if seed is None else operator.index(seed) % _MAX_SEED
        self.position = None if seed is None else Variable(np.int64(0), name="random_position")
        """With a seed, the Variable that counts its draws. Restore it to resume them."""
        self._numpy = None if seed is None else np.random.default_rng(seed)

    def default_rng(self, seed: int | None = None) -> "Generator":
        """Make another generator. One that has a seed must be made outside the traced function."""
        if seed is not None and this_thread.scope is not None:
            raise refusal(
                "A generator with a seed would start afresh at each call. Make it outside the "
                "traced function, or for the same draws each time write np.random.default_rng."
            )
        return Generator(seed)

    def _plain(self) -> np.random.Generator:
        return self._numpy or np.random.default_rng()  # A forked child must not repeat its parent.

    def _next_seed(self) -> Any:
        if self.position is not None:
            self.position.assign((count := self.position.read()) + 1)
            return np.stack([np.int64(self._seed or 0), count])
        inputs = [constant(np.array(x, INT64)) for x in ([2], 0, _MAX_SEED)]
        return emit("RandomUniformInt", *inputs, dims=(2,), model=_SEEDS)

    def _draw(self, op: str, size: Any, like: Any, *inputs: Any, **attrs: Any) -> Any:
        """Add a stateless random op. With no `size`, it has the shape of the parameters `like`."""
        if size is None:
            size = _common_size(*like)
        shape, dims = lowering.as_shape(size)
        return emit(op, shape, self._next_seed(), *inputs, dims=dims, **attrs)

    def _open_fractions(self, size: Any, *like: Any) -> Any:
        """Uniform draws that are never 0 or 1, so that their logarithms are finite."""
        return self._draw("StatelessRandomUniform", size, like, dtype=FLOAT64) + 2.0**-53

    @_traced
    def random(self, size: Any = None, dtype: Any = FLOAT64) -> Any:
        return self._draw("StatelessRandomUniform", size, (), dtype=np.dtype(dtype))

    @_traced
    def standard_normal(self, size: Any = None, dtype: Any = FLOAT64) -> Any:
        return self._draw("StatelessRandomNormal", size, (), dtype=np.dtype(dtype))

    @_traced
    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return low + (high - low) * self._open_fractions(size, low, high)

    @_traced
    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        draws = self._draw("StatelessRandomNormal", size, (loc, scale), dtype=FLOAT64)
        return loc + _not_negative(scale, "scale") * draws

    @_traced
    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
        return np.exp(self.normal(mean, sigma, size))

    @_traced
    def standard_exponential(self, size: Any = None, dtype: Any = FLOAT64) -> Any:
        return self.exponential(1.0, size).astype(dtype)

    @_traced
    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        return _not_negative(scale, "scale") * -np.log(self._open_fractions(size, scale))

    @_traced
    def gumbel(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        u = self._open_fractions(size, loc, scale)
        return loc - _not_negative(scale, "scale") * np.log(-np.log(u))

    @_traced
    def logistic(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        u = self._open_fractions(size, loc, scale)
        return loc + _not_negative(scale, "scale") * np.log(u / (1 - u))

    @_traced
    def laplace(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        u = self._open_fractions(size, loc, scale) - 0.5
        return loc - _not_negative(scale, "scale") * np.sign(u) * np.log1p(-2 * np.abs(u))

    @_traced
    def standard_gamma(self, shape: Any, size: Any = None, dtype: Any = FLOAT64) -> Any:
        return self.gamma(shape, 1.0, size).astype(dtype)

    @_traced
    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
        size = _common_size(shape, scale) if size is None else size
        alpha = np.broadcast_to(_not_negative(shape, "shape").astype(FLOAT64), size)
        return _not_negative(scale, "scale") * self._draw("StatelessRandomGammaV2", size, (), alpha)

    @_traced
    def beta(self, a: Any, b: Any, size: Any = None) -> Any:
        a, b = np.broadcast_arrays(as_tracer(a), b)
        x = self.gamma(a, 1.0, size)
        return x / (x + self.gamma(b, 1.0, size))

    @_traced
    def dirichlet(self, alpha: Any, size: Any = None) -> Any:
        alpha = as_tracer(alpha)
        x = self.gamma(alpha, 1.0, (*_sizes(size), *alpha.sizes()))
        return x / x.sum(-1, keepdims=True)

    @_traced
    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Any = None,
        dtype: Any = INT64,
        endpoint: bool = False,
    ) -> Any:
        low, high = (
            as_tracer(x).astype(INT64) for x in ((0, low) if high is None else (low, high))
        )
        span = _required(high + int(endpoint) > low, "low must be less than high.", high)
        span = (span + int(endpoint) - low).astype(np.uint64)
        words = self._draw("StatelessRandomUniformFullInt", size, (low, high))
        return (low + (words % span).astype(INT64)).astype(dtype)

    @_traced
    def permutation(self, x: Any, axis: int = 0) -> Any:
        x = _population(x)
        return np.take(x, np.argsort(self.random(x.sizes()[axis])), axis)

    @_traced
    def permuted(self, x: Any, *, axis: int | None = None) -> Any:
        x = as_tracer(x)
        if axis is None:
            return self.permutation(x.ravel()).reshape(x.sizes())
        return np.take_along_axis(x, np.argsort(self.random(x.sizes()), axis), axis)

    @_traced
    def multinomial(self, n: Any, pvals: Any, size: Any = None) -> Any:
        pvals = as_tracer(pvals)
        shape = _common_size(n, pvals[..., 0]) if size is None else _sizes(size)
        zeros = np.broadcast_to(as_tracer(False), (*shape, pvals.sizes()[-1]))
        return _numpy_op("multinomial", INT64, 1)(self._next_seed(), zeros, (n, pvals), {})

    @_traced
    def multivariate_normal(self, mean: Any, cov: Any, size: Any = None) -> Any:
        zeros = np.broadcast_to(as_tracer(False), (*_sizes(size), *as_tracer(mean).sizes()))
        return _numpy_op("multivariate_normal", FLOAT64, 1)(
            self._next_seed(), zeros, (mean, cov), {}
        )

    @_traced
    def shuffle(self, x: Any, axis: int = 0) -> None:
        x[...] = self.permutation(x, axis)

    @_traced
    def choice(
        self, a: Any, size: Any = None, replace: bool = True, p: Any = None, axis: int = 0
    ) -> Any:
        a = _population(a)
        count = a.sizes()[axis]
        if p is not None:
            p = _not_negative(p, "p").astype(FLOAT64)
            is_whole = (np.abs(p.sum() - 1) < 1e-3) & (p.sizes()[0] == count)
            p = _required(is_whole, "p must have a value for each item, and add up to 1.", p)
        if not replace:  # The largest keys, with Gumbel noise, are a sample without replacement.
            wanted = math.prod(_sizes(size))
            is_enough = wanted <= (count if p is None else np.count_nonzero(p))
            keys = self.gumbel(size=count) + (0 if p is None else np.log(p))
            keys = _required(is_enough, "There are too few items to choose from.", keys)
            places = np.argsort(-keys)[:wanted].reshape(_sizes(size))
        elif p is None:
            places = self.integers(count, size=size)
        else:
            bounds = np.cumsum(p)
            places = np.searchsorted(bounds, self.random(size) * bounds[-1], side="right")
        return np.take(a, places, axis)


def _numpy_op(name: str, dtype: Any, event_axes: int = 0) -> Any:
    """An op that draws with NumPy, in the shape of `zeros`. One draw has `event_axes` axes."""

    def draw(seed: Any, zeros: Any, args: Any, kwargs: Any) -> Any:
        size = zeros.shape[: zeros.ndim - event_axes]
        return getattr(np.random.default_rng(seed), name)(*args, **kwargs, size=size)

    draw.__name__ = name
    return op(returns=lambda seed, zeros, args, kwargs: Spec(dtype, zeros.shape))(draw)


def _declare_op(name: str, dtype: Any) -> None:
    def method(self: Generator, /, *args: Any, size: Any = None, **kwargs: Any) -> Any:
        if len(args) > _PARAMETERS.get(name, 1):
            *args, size = args  # type: ignore[assignment]
        if size is None:
            size = _common_size(*args, *kwargs.values())
        zeros = np.broadcast_to(as_tracer(False), size)
        return _numpy_op(name, dtype)(self._next_seed(), zeros, args, kwargs)

    method.__name__ = name
    setattr(Generator, name, _traced(method))


# How many parameters come before `size`, where that is not one.
_PARAMETERS = {"standard_cauchy": 0, "hypergeometric": 3, "noncentral_f": 3, "triangular": 3}
_PARAMETERS |= dict.fromkeys(
    ("binomial", "f", "negative_binomial", "noncentral_chisquare", "vonmises", "wald"), 2
)
for _name in (*_COUNTS, *_REALS):
    _declare_op(_name, INT64 if _name in _COUNTS else FLOAT64)


def _sizes(size: Any) -> tuple[Any, ...]:
    return () if size is None else tuple(size) if isinstance(size, tuple | list) else (size,)


def _common_size(*values: Any) -> tuple[Any, ...]:
    first: Any = np.broadcast_arrays(as_tracer(0), *map(as_tracer, values))[0]
    return tuple(first.sizes())


def _population(x: Any) -> Any:
    x = as_tracer(x)
    if x.ndim:
        return x
    if x.dtype.kind not in "iu":
        raise invalid(f"Items are an array or their number, not {x.spec}.")
    known = lowering.known_value(x)
    return np.arange(x) if known is None else as_tracer(np.arange(known))


def _not_negative(value: Any, name: str) -> Any:
    if type(value) in (int, float) and value >= 0:
        return as_tracer(value)
    return _required(~((x := as_tracer(value)) < np.int8(0)), f"{name} can't be negative.", x)


def _required(condition: Any, message: str, x: Tracer) -> Any:
    return lowering.required(as_tracer(condition), message, x)


random = Generator()
