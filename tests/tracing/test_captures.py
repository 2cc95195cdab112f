"""What a function captures is current at each call, by whichever way it is reached."""

import copy
import dataclasses
import functools
import os
import sys
import threading
import weakref
from collections import ChainMap, OrderedDict, UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse

import scheduler
from tests.tracing.comparing import assert_same

W = np.ones(2)
RATE = 1.0
this_module = sys.modules[__name__]
Pair = namedtuple("Pair", "w b")


@dataclass(frozen=True, slots=True)
class Frozen:
    w: np.ndarray


class Layer:
    def __init__(self, w):
        self.w, self.me = w, self

    def __call__(self, x):
        return self.forward(x)

    def forward(self, x):
        return x * self.doubled / 2

    @property
    def doubled(self):
        return self.w * 2


def scaled_by_global(x):
    return x * W.T


class UsesGlobal:
    def __call__(self, x):
        return self.forward(x)

    def forward(self, x):
        return scaled_by_global(x)


class RealCode:
    """No copy can be made of these methods, so they run with the module's own globals."""

    def __call__(self, x):
        return x * self.value * RATE

    @property
    def value(self):
        return W + 0


class Attributes(dict):
    __getattr__ = dict.__getitem__


class Closing:
    def __init__(self, w):
        self.w = w

    def __del__(self):
        self.w[:] = np.nan


def through_methods(w):
    class Holder:
        weights = (w,)

        @staticmethod
        def static():
            return w + 0

        @classmethod
        def of_class(cls):
            return cls.weights[0] + 0

        @property
        def computed(self):
            return w + 0

        def __call__(self, x):
            ways = self.static(), self.of_class(), self.computed, type(self).weights[0] + 0
            return x * sum(ways) / 4 + 0 * Holder().computed

    return Holder()


def through_an_import(x):
    from tests.tracing.test_captures import W

    return x * (W + 0)


def weakly(w):
    layer = Layer(w)
    return held_in((weakref.ref(layer), layer), lambda held: held[0]().w)


def through_a_class(w):
    class Config:
        weights = w

    config = Config()
    return lambda x: x * Config.weights * config.weights * isinstance(config, Config)


def through_super(w):
    class Inner(Layer):
        def forward(self, x):
            return super().forward(x)

    return Inner(w)


def held_in(holder, read):
    return lambda x: x * (read(holder) + 0)


WAYS = {
    "cell": lambda w: lambda x: x * w,
    "derived": lambda w: lambda x: x * (w.T * 2 - w),
    "global": lambda w: lambda x: x * (W + 0),
    "helper": lambda w: lambda x: scaled_by_global(x),
    "method's global": lambda w: UsesGlobal(),
    "module": lambda w: lambda x: x * (this_module.W + 0),
    "comprehension": lambda w: lambda x: sum(x * (W + 0) for _ in range(1)),
    "default": lambda w: lambda x, v=w: x * (v + 0),
    "keyword default": lambda w: lambda x, *, v=w: x * (v + 0),
    "partial": lambda w: functools.partial(lambda x, v: x * (v + 0), v=w),
    "list": lambda w: held_in([0, [w]], lambda held: held[1][0]),
    "dict": lambda w: held_in({"a": OrderedDict(w=(w,))}, lambda held: held["a"]["w"][0]),
    "namedtuple": lambda w: held_in(Pair(w, 0), lambda held: held.w),
    "namespace": lambda w: held_in(SimpleNamespace(w=w), lambda held: held.w),
    "slots": lambda w: held_in(Frozen(w), lambda held: held.w),
    "callable": Layer,
    "bound method": lambda w: Layer(w).forward,
    "class": through_a_class,
    "super": through_super,
    "real code": lambda w: RealCode(),
    "methods": through_methods,
    "import": lambda w: through_an_import,
    "getattr": lambda w: held_in(Layer(w), lambda held: getattr(held, "".join("w"))),
    "vars": lambda w: held_in(SimpleNamespace(v=w), lambda held: sum(vars(held).values())),
    "replace": lambda w: held_in(Frozen(w), lambda held: dataclasses.astuple(copy.copy(held))[0]),
    "dict subclass": lambda w: held_in(Attributes(w=w), lambda held: held.w),
    "library's": lambda w: held_in(ChainMap({}, UserDict(w=deque([w]))), lambda c: c["w"][0]),
    "defaultdict": lambda w: held_in(defaultdict(list, w=[w]), lambda d: sum(d["w"] + d["no"])),
    "finalized": lambda w: held_in(Closing(w), lambda held: held.w),
    "key": lambda w: held_in({(key := Layer(w)): key}, lambda d: sum(d[k].w for k in d)),
    "bound builtin": lambda w: held_in({"w": w}.get, lambda get: get("w")),
    "cached": lambda w: held_in(functools.cache(lambda key: Layer(w)), lambda get: get(1).w),
    "weak": weakly,
    "large dict": lambda w: held_in({**dict.fromkeys(range(99)), "w": w}, lambda d: d.get("w")),
    "large list": lambda w: held_in([w / 1e99] * 99 + [w], lambda items: np.max(items, 0)),
    "needs the value": lambda w: lambda x: x * np.real_if_close(w),
    "read-only view": lambda w: held_in(np.broadcast_to(w, (2,)), lambda held: held),
    "nested": lambda w: held_in(scheduler.function(lambda: w + 0), lambda inner: inner()),
    "sparse": lambda w: held_in(
        scipy.sparse.csr_array((w, [0, 1], [0, 2]), copy=False), lambda a: a.toarray()[0]
    ),
}


@pytest.mark.parametrize("way", WAYS)
async def test_a_change_in_place_is_seen(runtime, monkeypatch, way):
    monkeypatch.setattr(this_module, "W", w := np.ones(2))
    function = scheduler.function(plain := WAYS[way](w))
    for shape in ((2,), (2,), (3, 2), (2,)):
        assert_same(await runtime.run(function, np.ones(shape)), plain(np.ones(shape)))
        w += 1
    assert w.flags.writeable and w.tolist() == [5, 5]


@pytest.mark.parametrize("way", ["cell", "method's global", "callable", "dict", "key"])
async def test_a_writeable_array_is_an_input(runtime, monkeypatch, traces, way):
    monkeypatch.setattr(this_module, "W", w := np.ones(2))
    function = scheduler.function(plain := WAYS[way](w))
    for _ in range(3):
        w += 1
        assert_same(await runtime.run(function, np.ones(2)), plain(np.ones(2)))
    assert len(traces) == 1


async def test_every_kind_of_change_is_seen(runtime, monkeypatch):
    class Base:
        gain = 1

        def activate(self, x):
            return x

    class Model(Base):
        pass

    w, model, params, layers, flags = np.ones(2), Model(), {"w": np.ones(2)}, [Layer(W)], set()
    model.mode, vocabulary = "sum", dict.fromkeys(range(1000), 1)

    def apply(x):
        for layer in layers:
            x = layer(x) * sum(params.values()) * w
        x = model.activate(x) * model.gain * getattr(model, "bias", 1) * RealCode()(1)
        x = x * float(os.environ.get("TRIOFLOW_TEST", "1")) * len(os.getenv("TRIOFLOW_OTHER", "a"))
        x = x * vocabulary[7] * len(vocabulary) + (-1 in vocabulary) + ("shift" in flags)
        return x.sum() if model.mode == "sum" else x

    def rebind():
        nonlocal w
        w = np.full((2, 2), 3, np.float32)

    function = scheduler.function(apply)
    for change in [
        rebind,
        lambda: layers.append(Layer(np.full(2, 2.0))),
        lambda: setattr(layers[0], "w", np.float64(5)),
        lambda: params.update(more=np.ones(2)),
        lambda: setattr(model, "mode", None),
        lambda: setattr(Base, "gain", 2),
        lambda: setattr(Model, "gain", 3),
        lambda: setattr(model, "gain", 3.0),
        lambda: setattr(model, "bias", 7),
        lambda: setattr(Base, "activate", lambda self, x: -x),
        lambda: monkeypatch.setattr(this_module, "RATE", 2.0),
        lambda: monkeypatch.setattr(this_module, "W", np.full(2, 9.0)),
        lambda: monkeypatch.setenv("TRIOFLOW_TEST", "4"),
        lambda: monkeypatch.setenv("TRIOFLOW_OTHER", "abc"),
        lambda: vocabulary.update({7: 2}),
        lambda: vocabulary.update({-1: vocabulary.pop(0)}),
        lambda: vocabulary.pop(1),
        lambda: flags.add("shift"),
    ]:
        assert_same(await runtime.run(function, np.ones(2)), apply(np.ones(2)))
        change()
        assert_same(await runtime.run(function, np.ones(2)), apply(np.ones(2)))


async def test_a_training_loop_is_traced_a_few_times(runtime, traces):
    class Model:
        def __init__(self):
            self.params, self.rate, self.steps = {"w": [np.zeros(2)]}, 0.5, 0

        @scheduler.function
        def descend(self, x):
            return self.params["w"][0] - self.rate * (self.params["w"][0] - x)

    model, expected = Model(), np.zeros(2)
    for _ in range(20):
        model.params = {"w": [await runtime.run(model.descend, np.ones(2))]}
        expected -= model.rate * (expected - 1)
        model.rate, model.steps = model.rate * 0.9, model.steps + 1
    assert_same(model.params["w"][0], expected)
    assert len(traces) == 3  # For the first two rates, and then for any.


async def test_a_read_only_array_is_a_constant_and_is_not_copied(runtime):
    layer = Layer(np.ones((50, 50)))
    layer.w.flags.writeable = False
    function = scheduler.function(lambda x: x @ layer.w)
    traced, tensors = function.select([np.ones(50)], {})
    values = [n.attrs["value"] for n in traced.concrete({}).body.graph.nodes if n.op == "Const"]
    assert len(tensors) == 1 and any(np.shares_memory(value, layer.w) for value in values)
    layer.w.flags.writeable = True
    layer.w += 1
    assert_same(await runtime.run(function, np.ones(50)), np.full(50, 100.0))


async def test_replaced_weights_are_freed(runtime, no_collector):
    layer = Layer(None)
    function, gone = scheduler.function(lambda x: x @ layer.w), []
    for step in range(5):
        layer.w = np.full((200, 200), step, float)
        layer.w.flags.writeable = False
        gone.append(weakref.ref(layer.w))
        assert_same(await runtime.run(function, np.ones(200)), np.full(200, 200.0 * step))
    assert [reference() is None for reference in gone] == [True] * 4 + [False]


async def test_examples_and_saves_have_the_current_values(runtime, tmp_path):
    layer = Layer(np.ones(2))
    function = scheduler.function(lambda x, mode: layer(x) if mode == "on" else x)
    call = await runtime.instantiate(function, scheduler.Spec(float, (None,)), "on")
    layer.w = layer.w * 3
    assert_same(await call([1, 2], "on"), np.array([3.0, 6.0]))
    assert_same(await call([1, 2], "off"), np.array([1.0, 2.0]))
    layer.w += 1
    await runtime.save(function, tmp_path / "model", np.ones(2), "on")
    layer.w += 1
    saved = scheduler.load(tmp_path / "model").signatures["serving_default"]
    assert_same(await runtime.run(saved, x=np.ones(2)), {"output_0": np.full(2, 4.0)})


async def test_what_the_first_call_sets_up_is_kept(runtime, tmp_path):
    np.save(tmp_path / "w.npy", np.full(2, 3.0))

    class Lazy:
        w = None

        def __init__(self):
            self.cache = {}

        @functools.cached_property
        def offset(self):
            return np.load(tmp_path / "w.npy")

        @scheduler.function
        def apply(self, x):
            if self.w is None:
                self.w, self.inner = np.ones(2), SimpleNamespace(owner=self)
            self.rank = x.ndim
            return x * self.w + self.cache.setdefault(x.ndim, x.ndim) + self.offset

    lazy = Lazy()
    assert_same(await runtime.run(lazy.apply, np.ones(2)), np.full(2, 5.0))
    assert lazy.inner.owner is lazy and (lazy.cache, lazy.rank) == ({1: 1}, 1)
    lazy.w += 1
    assert_same(await runtime.run(lazy.apply, np.ones(2)), np.full(2, 6.0))
    lazy.w = lazy.rank = None
    assert_same(await runtime.run(lazy.apply, np.ones(2)), np.full(2, 5.0))
    assert lazy.rank == 1


async def test_an_object_is_itself_to_code_that_could_not_be_copied(runtime):
    default = Layer(np.ones(2))

    class Model:
        layer = None

        def __call__(self, x):
            return x + (self.layer is default)

    model = Model()
    model.layer = default
    assert await runtime.run(scheduler.function(model), 1.0) == 2


async def test_an_op_that_the_trace_defines_uses_the_users_objects(runtime):
    rows, lock = [], threading.Lock()

    @scheduler.function
    def function(x):
        @scheduler.op(returns=None)
        def insert(value, *, guard):
            with guard:
                rows.append(value)

        insert(x, guard=lock)

    for x in (1, 2):
        await runtime.run(function, x)
    assert rows == [1, 2]


async def test_a_captured_array_takes_traced_indices(runtime):
    for is_writeable in (True, False):
        table = np.arange(8.0).reshape(4, 2).copy()
        table.flags.writeable = is_writeable

        def look_up(ids, table=table):
            by_index = table[ids], (table * 2).T[:, ids[0]], table[ids[0] :], np.take(table, ids, 0)
            return by_index, table.dot(ids), table[:, 0].searchsorted(ids), table.sum() + ids

        ids = np.array([2, -1])
        assert_same(await runtime.run(scheduler.function(look_up), ids), look_up(ids))


async def test_a_local_array_counts_as_it_is_at_each_use(runtime):
    def accumulate(x):
        step = np.zeros(100)
        for _ in range(3):
            step += 1
            x = x + step
        return x

    assert_same(await runtime.run(scheduler.function(accumulate), 0.0), np.full(100, 6.0))
