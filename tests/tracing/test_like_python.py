"""Programs that give the same answers traced as they do plain, call after call.

Each is a generator. It is given what to wrap its function in, and yields each call's result.
"""

import contextlib
import dataclasses
import enum
import functools
import json
import logging
import operator
import threading
from collections.abc import Hashable, Iterable
from types import MappingProxyType, SimpleNamespace
from typing import NamedTuple

import attrs
import numpy as np
import pytest

import scheduler
from tests.tracing.comparing import assert_same

X = np.array([1.0, 2.0])
IS_TRAINING = True
PROGRAMS = []
program = PROGRAMS.append


class Plain:
    pass


def as_rate_changes(call, set_rate):
    for rate in (1.0, 2.0, 3.0, 4.0, 5):
        set_rate(rate)
        yield call()


@program
def methods_of_values(wrap):
    settings = {}

    class Mode(enum.Enum):
        FAST = settings

        def apply(self, x):
            return x * self.value["rate"]

    class Pair(NamedTuple):
        first: float

        def apply(self, x):
            return x * self.first * settings["rate"]

    pair, set_rate = Pair(2.0), functools.partial(operator.setitem, settings, "rate")
    for function in (lambda x, mode: mode.apply(x), lambda x, mode: pair.apply(x)):
        yield from as_rate_changes(functools.partial(wrap(function), X, Mode.FAST), set_rate)


@program
def a_class_as_an_argument(wrap):
    class Settings:
        pass

    call = functools.partial(wrap(lambda x, settings: x * settings.rate), X, Settings)
    yield from as_rate_changes(call, functools.partial(setattr, Settings, "rate"))


@program
def attributes_that_c_code_reads(wrap):
    top, other = Plain(), SimpleNamespace(rate=2.0)
    top.inner = inner = Plain()
    twin, get = SimpleNamespace(), operator.attrgetter("inner.rate")

    def set_rate(rate):
        inner.rate = twin.rate = rate

    for function in (
        lambda x: x * get(top),
        lambda x: x * functools.reduce(getattr, ["in" + "ner", "etar"[::-1]], top),
        lambda x: x * float("{0.inner.rate}".format(top)),  # noqa: UP030, UP032
        lambda x: x * (twin == other),
    ):
        yield from as_rate_changes(functools.partial(wrap(function), X), set_rate)


@program
def functions_that_a_library_calls(wrap):
    rates = [0]

    @functools.singledispatch
    def scale(x):
        return None

    scale.register(np.ndarray, lambda x: x * rates[0])
    call = functools.partial(wrap(lambda x: scale(x)), X)
    yield from as_rate_changes(call, functools.partial(operator.setitem, rates, 0))


@program
def a_special_method_that_is_replaced(wrap):
    class Layer:
        def __call__(self, x):
            return x

    layer = Layer()
    call = wrap(lambda x: layer(x))
    yield call(X)
    Layer.__call__ = lambda self, x: -x
    yield call(X)


@program
def a_flag_that_is_set_for_a_while(wrap):
    state = {"is_training": True}

    @contextlib.contextmanager
    def evaluating():
        state["is_training"] = False
        yield
        state["is_training"] = True

    class Dropout:
        def __call__(self, x):
            return x * IS_TRAINING + state["is_training"]

    def in_a_block(x):
        with evaluating():
            return x * state["is_training"]

    def by_hand(x):
        global IS_TRAINING
        IS_TRAINING = state["is_training"] = False
        x = dropout(x)
        IS_TRAINING = state["is_training"] = True
        return x

    dropout = Dropout()
    yield from (wrap(function)(X) for function in (in_a_block, by_hand))


@program
def a_class_that_holds_arrays(wrap):
    class Base:
        def apply(self, x):
            return x * 2

    class Centred(Base):
        MEAN = np.ones(2)

        def apply(self, x):
            return super().apply(x) - self.MEAN + self.centre(x) * (type(self) is Centred)

        @classmethod
        def centre(cls, x):
            return x - cls.MEAN

    call = wrap(Centred().apply)
    for _ in range(2):
        Centred.MEAN += 1
        yield call(X)


@program
def a_cached_method(wrap):
    class Model:
        @functools.cache  # noqa: B019
        def positions(self, count):
            return np.arange(count)

        def apply(self, x):
            return x + self.positions(len(x))

    call = wrap(Model().apply)
    yield from (call(np.ones(count)) for count in (2, 3, 2))


@program
def unusual_containers(wrap):
    @dataclasses.dataclass(frozen=True)
    class Key:
        name: str

    @attrs.define
    class Settings:
        rate: float = 0.0

    by_key, viewed, settings, boxed = {}, {}, Settings(), np.empty(1, object)
    large, view, boxed[0] = dict.fromkeys(map(str, range(100))), MappingProxyType(viewed), X + 0
    numbers = [1] * 100

    def set_rate(rate):
        by_key[Key("a")] = viewed["a"] = settings.rate = boxed[0][:] = large["5"] = rate
        numbers[:] = [type(rate)(1)] * 100

    def matching(x):
        match large:
            case {"5": rate}:
                return x * rate

    for function in (
        lambda x: x * by_key[Key("a")] + view["a"] + attrs.asdict(settings)["rate"] + boxed[0],
        lambda x: x * len(repr(large)),
        lambda x: np.array(numbers) * x.astype(int)[0],
        matching,
    ):
        yield from as_rate_changes(functools.partial(wrap(function), X), set_rate)


@program
def identity(wrap):
    def relu(x):
        return np.maximum(x, 0)

    class Layer:
        @property
        def gain(self):
            return 2 if self.activation is relu else 1

    layer, weights = Layer(), [X + 1, X + 2]
    layer.activation, rates = relu, {id(weights[0]): 5}

    def function(x, count):
        facts = (weights[0] is weights[1], type(Layer) is type, (count > 0) is True)
        return x * layer.gain * rates.get(id(weights[0]), 1), facts

    call = wrap(function)
    yield call(X, 1)
    weights[1] = weights[0]
    yield call(X, 1)


@program
def duck_typing(wrap):
    settings = {}

    class Asking:
        def __call__(self, value, name):
            return hasattr(value, name)

    def function(x, count):
        values, names = (x, x.sum(), count, settings["rate"]), ("astype", "shape", "__len__")
        kinds = [isinstance(value, cls) for value in values for cls in (Iterable, Hashable)]
        return kinds, [hasattr(v, name) for v in values for name in names], ask(count, "dtype")

    ask = Asking()
    call = functools.partial(wrap(function), X, 3)
    yield from as_rate_changes(call, functools.partial(operator.setitem, settings, "rate"))


@program
def a_type_error_that_would_be_caught(wrap):
    def function(x, count, text):
        try:
            return x * len(json.dumps(count) + ",".join([text, text]))
        except TypeError:
            return x * 0

    call = wrap(function)
    yield from (call(X, 10**count, "a" * count) for count in range(4))


@program
def the_level_of_a_logger(wrap):
    log = logging.Logger("of its own")
    call = wrap(lambda x: x * log.isEnabledFor(logging.DEBUG))
    for level in (logging.INFO, logging.DEBUG):
        log.level = level
        log._cache.clear()
        yield call(X)


@program
def equal_keys_of_two_types(wrap):
    call = wrap(lambda arrays: [key * array for key, array in arrays.items()])
    yield from (call({key: np.ones(2, int)}) for key in (1, 1.0))


@pytest.mark.parametrize("program", PROGRAMS)
def test_it_gives_what_python_gives(program):
    with scheduler.open_blocking_runtime() as runtime:
        traced = program(lambda f: functools.partial(runtime.run, scheduler.function(f)))
        for ours, pythons in zip(traced, program(lambda f: f), strict=True):
            assert_same(ours, pythons)


async def test_printing_to_a_stream_that_is_written_in_python(runtime):
    class Stream:
        def write(self, text):
            with lock:
                lines.append(text)

    lock, lines = threading.Lock(), []
    with contextlib.redirect_stdout(Stream()):
        assert await runtime.run(scheduler.function(lambda x: print("seen") or x), 1) == 1
    assert lines == ["seen", "\n"]
