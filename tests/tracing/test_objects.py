"""Python stages: ops with no `returns`, and the objects that pass between them."""

import asyncio
import contextlib
import datetime
import gc
import sys
import time
import weakref
from dataclasses import dataclass, field

import numpy as np
import pytest
import scipy.sparse
import trio
import trio.testing

import devices
import scheduler
from scheduler import OBJECT, Spec

X = np.arange(3.0)


@dataclass
class Doc:
    text: str
    tags: list = field(default_factory=list)

    def tagged(self):
        self.tags.append("seen")
        return self


@scheduler.op
def same(value):
    return value


@scheduler.op()
async def same_later(value):
    return value


@scheduler.op
def parse(text):
    return Doc(text) if text else None


@scheduler.op
def appended(items, item):
    items.append(item)
    return items


@scheduler.op(returns=Spec("float64", ()))
def length(doc):
    return len(doc.text)


@scheduler.op(returns=Spec("bool", ()))
def is_none(value):
    return value is None


@scheduler.function
def relay(value):
    with scheduler.device("CPU:0"):
        value = same(value)
    with scheduler.device("CPU:1"):
        return same_later(value=value)


@pytest.fixture(params=["plain", "threaded"])
async def anywhere(request):
    cpus = [devices.Cpu(name, threaded=request.param == "threaded") for name in ("CPU:0", "CPU:1")]
    async with scheduler.open_runtime(cpus) as runtime:
        yield runtime


OBJECTS = [
    *(Doc("a"), None, [1, "two", X], [], {"a": {"b": [2**70]}}, (1, 2), {1}, print, object()),
    *(scipy.sparse.eye(3).tocsr(), np.ma.masked_array(X), datetime.date(2020, 1, 2), [0] * 10_000),
]


async def test_an_object_passes_untouched(anywhere):
    for value in OBJECTS * 2:
        assert await anywhere.run(relay, value) is value
        assert await anywhere.run(relay, value=value) is value


def test_objects_pass_under_asyncio_and_blocking_code():
    async def main():
        async with scheduler.open_runtime(["CPU:0", "CPU:1"]) as runtime:
            return [await runtime.run(relay, value) for value in OBJECTS]

    with scheduler.open_blocking_runtime(["CPU:0", "CPU:1"]) as runtime:
        blocking = [runtime.run(relay, value) for value in OBJECTS]
    assert [*map(id, asyncio.run(main()))] == [*map(id, blocking)] == [*map(id, OBJECTS)]


@pytest.mark.parametrize("value", [X, 3, "text", [X], {"a": 1}, None])
async def test_what_a_stage_returns_is_not_converted(runtime, value):
    give = scheduler.op(lambda: value)
    assert await runtime.run(scheduler.function(lambda: same(give()))) is value


@pytest.mark.parametrize(
    "make",
    [
        Doc,
        lambda n: [str(i) for i in range(n)],
        lambda n: {n: Doc("a")},
        lambda n: datetime.date(2020, 1, n + 1),
    ],
)
async def test_new_objects_need_no_new_traces(runtime, traces, make):
    function = scheduler.function(lambda value, x: (same(value), x + 1))
    for n in range(12):
        assert (await runtime.run(function, value := make(n), X))[0] is value
    assert len(traces) <= 3


async def test_a_container_that_the_function_looks_into_stays_a_tree(runtime):
    function = scheduler.function(lambda request, log: (request["x"] * 2, same(request), same(log)))
    for x in (1.0, 2.0):
        doubled, request, log = await runtime.run(function, {"x": x}, given := [x])
        assert (doubled, request) == (2 * x, {"x": x}) and log is given


async def test_a_date_that_the_function_looks_into_selects_a_trace(runtime):
    function = scheduler.function(lambda day: day.day * np.ones(1))
    for day in range(1, 6):
        assert await runtime.run(function, datetime.date(2020, 1, day)) == day


async def test_returns_makes_arrays_of_objects_and_may_mix_them(runtime):
    @scheduler.op(returns=(OBJECT, Spec("int64", ())))
    def split(docs):
        return [doc.text for doc in docs], len(docs)

    @scheduler.function
    def function(text, doc):
        texts, count = split([parse(text), doc, Doc("c")])
        return {"texts": texts, "size": count * length(doc)}

    expected = {"texts": ["a", "bb", "c"], "size": 6}
    assert await runtime.run(function, "a", Doc("bb")) == function("a", Doc("bb")) == expected


async def test_an_instance_takes_any_object_for_its_example(runtime, traces):
    function = scheduler.function(lambda value: same(value))
    call = await runtime.instantiate(function, OBJECT)
    for value in (*OBJECTS, X, 1):
        assert await call(value) is value
    assert len(traces) == 1
    call = await runtime.instantiate(function, Doc("a"))
    assert await call(OBJECTS[2]) is OBJECTS[2]
    with pytest.raises(scheduler.Error, match=r"scheduler\.OBJECT"):
        await call(None)


async def test_each_call_gets_its_own_copy_of_what_the_function_makes(runtime):
    shared = Doc("shared")
    function = scheduler.function(lambda x, doc: Doc(same(doc), [x * 2, {1}, shared]))
    first, second = [await runtime.run(function, X + n, shared) for n in range(2)]
    assert first.text is first.tags[2] is shared and first.tags[1] is not second.tags[1]
    assert (first.tags[0].tolist(), second.tags[0].tolist()) == ([0, 2, 4], [2, 4, 6])
    assert first.tags[0].flags.writeable


async def test_a_stage_may_change_what_is_made_for_it(runtime):
    tagged = scheduler.op(Doc.tagged)

    @scheduler.function
    def function(text):
        items = []
        for n in range(2):
            items = appended([*range(n)], items)
        return tagged(Doc(same(text))), items

    for _ in range(2):
        assert await runtime.run(function, "a") == (Doc("a", ["seen"]), [0, [[]]])


async def test_a_change_that_the_function_would_miss_is_refused(runtime):
    @scheduler.function
    def function():
        items = []
        return appended(items, 1), len(items)

    with pytest.raises(scheduler.Error, match="would read unchanged"):
        await runtime.run(function)


async def test_a_stage_gets_a_captured_list_itself(runtime):
    log = []
    function = scheduler.function(lambda item: appended(log, item))
    assert all([await runtime.run(function, n) is log for n in range(3)]) and log == [0, 1, 2]


async def test_a_list_may_hold_itself(runtime):
    (items := []).append(items)
    assert await runtime.run(scheduler.function(lambda x: same(x)), items) is items


async def test_c_code_that_rejects_an_object_gives_the_line(runtime):
    with pytest.raises(scheduler.Error, match=r"in a @scheduler\.op") as caught:
        await runtime.run(scheduler.function(lambda doc: doc in "text"), Doc("a"))
    assert caught.value.source.startswith(__file__)


def test_an_endpoint_takes_and_gives_no_objects():
    pytest.importorskip("prometheus_client")
    endpoint = scheduler.serving.Endpoint(scheduler.function(lambda x: same(x)), x=Spec("int32"))
    with pytest.raises(scheduler.Error, match="no request or answer can hold"):
        endpoint.servable()


async def test_objects_go_through_cond(anywhere):
    @scheduler.function
    def function(text, fallback):
        doc = parse(text)
        with scheduler.device("CPU:1"):
            return scheduler.cond(
                is_none(doc), lambda: (fallback, None), lambda: ([1, "a"], same(doc))
            )

    fallback = Doc("none")
    assert await anywhere.run(function, "a", fallback) == ([1, "a"], Doc("a"))
    doc, nothing = await anywhere.run(function, "", fallback)
    assert doc is fallback and nothing is None


async def test_objects_go_through_while_loop(anywhere):
    @scheduler.function
    def function(count, doc):
        def body(state):
            n, items, _ = state
            with scheduler.device("CPU:1"):
                return n + 1, appended(items, n), same(doc)

        return scheduler.while_loop(lambda state: state[0] < count, body, (0, [], None))[1:]

    doc = Doc("a")
    for count in (3, 0, 2):
        items, last = await anywhere.run(function, count, doc)
        assert (items, last) == function(count, doc) and items == [*range(count)]
        assert last is (doc if count else None)


def tag(doc):
    doc.tags.append("seen")


def by_item(doc):
    tags = doc.tags
    tags[:] = ["seen"]


def by_attribute(doc):
    doc.tags = ["seen"]


def by_helper(doc):
    return tag(doc)


def by_method(doc):
    return doc.tagged()


@pytest.mark.parametrize("change", [tag, by_item, by_attribute, by_helper, by_method])
@pytest.mark.parametrize("is_in_a_branch", [False, True])
async def test_an_op_that_changes_an_object_keeps_its_place(anywhere, change, is_in_a_branch):
    change = scheduler.op(change)

    @scheduler.op
    async def count_later(doc, delay):
        await trio.sleep(delay)
        return len(doc.tags)

    @scheduler.function
    def function(doc, flag):
        alias = same(doc)
        before = count_later(alias, 0.005)
        with scheduler.device("CPU:1"):
            done = scheduler.cond(flag, change, same, doc) if is_in_a_branch else change(doc)
        return before, count_later(doc, 0), count_later(alias, 0), done

    assert (await anywhere.run(function, Doc("a"), np.True_))[:3] == (0, 1, 1)


async def test_ops_overlap_unless_one_changes_what_the_other_has(runtime, autojump_clock):
    @scheduler.op
    async def fetch(doc):
        found = []
        await trio.sleep(len(doc.text.split()))
        found.append(Doc(doc.text))
        return found[0]

    @scheduler.op
    async def enrich(doc):
        await trio.sleep(1)
        doc.tags.append("rich")
        return doc

    function = scheduler.function(lambda doc: [enrich(fetch(doc)) for _ in range(3)])
    call = await runtime.instantiate(function, OBJECT)
    start = trio.current_time()
    assert await call(Doc("a")) == [Doc("a", ["rich"])] * 3
    assert trio.current_time() - start == 2


def sequence_or_not(doc):
    match doc:
        case [_, _]:
            return 1
    return 0


def mapping_or_not(doc):
    match doc:
        case {"a": _}:
            return 1
    return 0


MISUSES = [
    (lambda doc: doc + 1, "as an array.*returns="),
    (lambda doc: X * doc, "as an array"),
    (lambda doc: length(doc) * doc, "as an array"),
    (lambda doc: np.sum(doc), "as an array"),
    (lambda doc: np.asarray(doc), "as an array"),
    (lambda doc: np.stack([length(doc), doc]), "as an array"),
    (lambda doc: float(doc), "as an array"),
    (lambda doc: 1 if doc else 0, "tested by `if`.*scheduler.cond"),
    (lambda doc: scheduler.cond(doc, lambda: 1, lambda: 0), "tested by `if`"),
    (lambda doc: 1 if doc is None else 0, "tested by `is`"),
    (lambda doc: same(doc) is not None, "tested by `is`"),
    (lambda doc: {"a": doc}.get("a") is None, "tested by `is`"),
    (lambda doc: doc is X, "tested by `is`"),
    (lambda doc: doc == 1, "compared"),
    (lambda doc: doc.text, "its `text`.*scheduler.op"),
    (lambda doc: doc.shape, "its `shape`"),
    (lambda doc: getattr(doc, "text", 0), "its `text`"),
    (lambda doc: hasattr(doc, "text"), "its `text`"),
    (lambda doc: setattr(doc, "text", ""), "changed"),
    (lambda doc: [*doc], "looped over"),
    (lambda doc: doc[0], "indexed"),
    (lambda doc: doc(), "called"),
    (lambda doc: f"{doc}", "in a string"),
    (lambda doc: str(doc), "in a string"),
    (lambda doc: isinstance(doc, Doc), "its type"),
    (lambda doc: type(doc) is Doc, "its type"),
    (lambda doc: callable(doc), "its type"),
    (lambda doc: scheduler.grad(length)(doc), "as an array"),
    (lambda doc: COUNT.assign(doc), "as an array"),
]
COUNT = scheduler.Variable(0)


@pytest.mark.parametrize(("misuse", "message"), MISUSES)
async def test_an_object_where_an_array_is_needed(runtime, misuse, message):
    hook = sys.gettrace()
    with pytest.raises(scheduler.Error, match=f"result of the op.*{message}") as caught:
        await runtime.run(scheduler.function(lambda text: misuse(parse(text))), "a")
    assert caught.value.source == f"{__file__}:{misuse.__code__.co_firstlineno}"
    assert sys.gettrace() is hook


@pytest.mark.parametrize("misuse", [sequence_or_not, mapping_or_not])
async def test_an_object_cannot_be_matched(runtime, misuse):
    with pytest.raises(scheduler.Error, match=r"argument 'doc'.*`match`"):
        await runtime.run(scheduler.function(misuse), Doc("a"))


async def test_identity_tests_of_other_values_stand(runtime, capsys):
    @scheduler.function
    def function(doc=None, scale=None):
        print(doc)
        result = parse("four") if doc is None else same(doc)
        return length(result) * (1 if scale is None else scale) * sequence_or_not([result, 1])

    assert await runtime.run(function) == 4
    assert await runtime.run(function, Doc("ab"), 3) == 6
    assert "<traced object>" in capsys.readouterr().out


async def test_an_object_cannot_be_left_behind(runtime):
    kept = []
    with pytest.raises(scheduler.Error, match="left in `kept"):
        await runtime.run(scheduler.function(lambda doc: kept.append(doc)), Doc("a"))


async def test_gradients_pass_beside_objects_and_not_through_them(runtime):
    beside = scheduler.grad(lambda x, doc: np.sum(x * x) * length(same(doc)))
    assert (await runtime.run(beside, X, Doc("ab"))).tolist() == [0, 4, 8]
    unbox = scheduler.op(returns=Spec("float64", ()))(float)
    with pytest.raises(scheduler.Error, match="gradient") as caught:
        await runtime.run(scheduler.grad(lambda x: unbox(same(x))), 1.0)
    assert caught.value.source.startswith(__file__)


@pytest.mark.parametrize(
    ("function", "example"),
    [(lambda x: x, Doc("a")), (lambda x: x, OBJECT), (lambda x: same(x), X), (lambda x: Doc(x), X)],
)
async def test_objects_cannot_be_saved(runtime, tmp_path, function, example):
    with pytest.raises(scheduler.Error, match="a file can't") as caught:
        await runtime.save(scheduler.function(function), tmp_path / "model", example)
    assert caught.value.source == f"{__file__}:{function.__code__.co_firstlineno}"


@pytest.mark.parametrize("ending", ["returns", "raises", "is cancelled"])
async def test_no_object_outlives_its_call(anywhere, ending):
    alive = weakref.WeakSet()

    class Thing:
        def __init__(self, *parts):
            alive.add(self)

    @scheduler.op
    async def end(*things):
        if ending == "raises":
            raise KeyError
        if ending == "is cancelled":
            scope.cancel()
            await trio.sleep_forever()
        return Thing()

    make = scheduler.op(lambda *things: Thing())

    @scheduler.function
    def function(thing, things):
        made = make(thing, things)
        with scheduler.device("CPU:1"):
            return end(made, thing), made

    gc.disable()
    try:
        for _ in range(2):
            with trio.CancelScope() as scope, contextlib.suppress(KeyError):
                await anywhere.run(function, Thing(), [Thing()])
            await trio.testing.wait_all_tasks_blocked(0.01)
            assert not alive
    finally:
        gc.enable()


@pytest.mark.parametrize("caller", ["asyncio", "blocking code"])
@pytest.mark.parametrize(
    "stage", [same_later, length, lambda docs: (same(docs), len(docs)), lambda docs: docs[0].text]
)
def test_no_object_outlives_a_call_from_another_thread(caller, stage):
    function, docs = scheduler.function(lambda docs: stage(docs)), [Doc("a")]
    doc = weakref.ref(docs[0])

    def is_freed():
        deadline = time.monotonic() + 5  # The runtime's thread may still be leaving the call.
        while doc() and time.monotonic() < deadline:
            time.sleep(0.001)
        return doc() is None

    async def main():
        async with scheduler.open_runtime() as runtime:
            with contextlib.suppress(AttributeError, scheduler.Error):
                await runtime.run(function, [docs.pop()])
            await asyncio.sleep(0)
            assert is_freed()

    gc.disable()
    try:
        if caller == "asyncio":
            return asyncio.run(main())
        with scheduler.open_blocking_runtime() as runtime:
            with contextlib.suppress(AttributeError, scheduler.Error):
                runtime.run(function, [docs.pop()])
            assert is_freed()
    finally:
        gc.enable()


@pytest.mark.parametrize("hold", [lambda items: items, lambda items: {"inner": items}])
async def test_a_change_through_an_earlier_result_to_a_list_read_later_is_refused(runtime, hold):
    @scheduler.op
    def add(held, is_changed):
        if is_changed:
            (held["inner"] if isinstance(held, dict) else held).append(1)

    @scheduler.function
    def count(is_changed):
        items = []
        add(scheduler.op(hold)(items), is_changed)
        return len(items)

    assert await runtime.run(count, False) == 0
    with pytest.raises(scheduler.Error, match=r"'add' changed a list .* would read unchanged"):
        await runtime.run(count, True)
