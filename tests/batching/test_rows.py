"""What is shown to treat rows apart is batched, and all else runs alone, with right answers."""

from types import SimpleNamespace

import numpy as np
import pytest

import scheduler
from devices.dtypes import BOOL, FLOAT32, INT32, STRING
from devices.shapes import Shape
from scheduler import Batching, Spec
from scheduler.tracing.trees import flatten
from tests.batching.calls import at_once, counting_runs, rows
from tests.graphs import Graph
from tests.simulation import simulated

W, INDEX = rows(6, 50)
COUNTS = (1, 3, 1, 2)  # Their sum is no probe's size.
PATIENT = Batching(max_batch_size=sum(COUNTS), batch_timeout_micros=10**6)


async def check(function, calls, why_not=None):
    """The answers must be those of calls made alone."""
    async with scheduler.open_runtime() as runtime:
        alone = await runtime.instantiate(function, jit=False)
        batched = await runtime.instantiate(function, jit=False, batching=PATIENT)
        wanted = await at_once(alone, calls)
        with counting_runs() as runs:
            outcomes = await at_once(batched, calls)
    for got, want in zip(flatten(outcomes)[0], flatten(wanted)[0], strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4, strict=True)
    assert len(runs) == (len(calls) if why_not else 1), batched.why_not_batched
    assert why_not in batched.why_not_batched if why_not else batched.why_not_batched is None


def softmax(x, axis):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def attention(x):
    h = x.reshape(x.shape[0], 3, 2)
    return (softmax(h @ h.transpose(0, 2, 1), -1) @ h).reshape(-1, 6)


def search(x):
    scores = x @ INDEX.T
    best = np.argsort(-scores, axis=1)[:, :3]
    return {"ids": best, "scores": np.take_along_axis(scores, best, 1)}


def recurrent(x):
    def step(state):
        return state[0] + 1, np.tanh(state[1] @ W + x)

    return scheduler.while_loop(lambda state: state[0] < 3, step, (0, np.zeros_like(x)))[1]


def with_a_column_set(x):
    y = x.copy()
    y[:, 0] = 1
    return y


APART = [
    attention,
    lambda x: np.sort(np.argpartition(x @ INDEX.T, -3)[:, -3:]),
    search,
    recurrent,
    with_a_column_set,
    lambda x: (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True),
    lambda x: ((x[:, None] - INDEX) ** 2).sum(-1).argmin(1),
    lambda x: INDEX[(abs(x) * 3).astype(int)].mean(1),
    lambda x: np.einsum("bi,ij->bj", np.where(x > 0, x, 0), W),
    lambda x: np.concatenate([np.cumsum(x, 1), np.pad(x, ((0, 0), (1, 1)))], 1),
    lambda x: np.searchsorted(np.arange(-3, 3), x),
    lambda x: (W @ x.T, x.ravel(), W.sum()),  # Rows on another axis, six for each, and none.
]


@pytest.mark.parametrize("code", APART)
@simulated
async def test_code_that_treats_rows_apart_is_batched(code):
    await check(scheduler.function(code), rows(*COUNTS))


MIXED = [
    (lambda x: x - x.mean(), "acts along the rows' axis"),
    (lambda x: softmax(x, 0), "acts along the rows' axis"),
    (lambda x: np.sort(x, axis=0), "op"),
    (lambda x: np.cumsum(x, 0), "acts along the rows' axis"),
    (lambda x: x[::-1], "acts along the rows' axis"),
    (lambda x: x[:5], "acts along the rows' axis"),  # The probes are too small to show this.
    (lambda x: x + x[0], "acts along the rows' axis"),
    (lambda x: x[(x[:, 0] > 9).astype(int)], "op"),
    (lambda x: x @ x.T, "pairs each row with other rows"),
    (lambda x: x.T.reshape(-1, 6), "op"),
    (lambda x: x.reshape(6, -1).T, "cuts across the rows"),
    (lambda x: np.concatenate([x, x]), "acts along the rows' axis"),
    (lambda x: x[x[:, 0] > 0], "op"),
    (lambda x: x * (x > -1).all(), "op"),
    (lambda x: x * x.shape[0], "number of rows"),
    (lambda x: (x, x.shape[0]), "number of rows"),
    (lambda x: x * (x.shape[0] > 4), "number of rows"),
    (lambda x: x * (x.shape[0] // 5), "number of rows"),
    (lambda x: x * np.minimum(x.shape[0], 2), "number of rows"),
    (lambda x: x / len(x), "number of rows left open"),
    (lambda x: x + np.arange(x.shape[0])[:, None], "number of rows left open"),
    (lambda x: x + np.cumsum(np.ones_like(x), 0), "acts along the rows' axis"),
    (lambda x: x.squeeze(), "number of rows left open"),
    (lambda x: scheduler.cond(x.sum() > 0, lambda: x, lambda: -x), "has a condition"),
    (lambda x: x + 0 * scheduler.random.random(), "has an effect"),
    (lambda x: W.sum(), "No result has a part for each row"),
]


@pytest.mark.parametrize(("code", "why"), MIXED)
@simulated
async def test_other_code_runs_alone_and_says_why(code, why):
    await check(scheduler.function(code), rows(*COUNTS), why)


def ints(*values):
    return np.array(values, INT32)


def convolution(g, x):
    image = g.Reshape(x, ints(-1, 2, 3, 1))
    made = g.Conv2D(image, W.reshape(2, 2, 1, 9), strides=(1, 1, 1, 1), padding=b"SAME")
    return g.MaxPool(made, ksize=(1, 2, 2, 1), strides=(1, 1, 1, 1), padding=b"VALID")


def normalized(is_training):
    def build(g, x):
        image, ones = g.Reshape(x, ints(-1, 1, 1, 6)), np.ones(6, FLOAT32)
        return g.FusedBatchNormV3(image, ones, ones, ones, ones, is_training=is_training)[0]

    return build


def checked(g, x):
    return g.Neg(x, after=[g.Assert(g.All(g.Less(x, 9.0), ints(0, 1)), "too large")])


def checked_together(g, x):
    return g.Neg(x, after=[g.Assert(g.Any(g.Less(x, 9.0), ints(0, 1)), "all too large")])


def guarded(is_an_assert):
    def build(g, x):
        @g.function(BOOL)
        def passes(f, holds):
            return f.Identity(holds)

        @g.function(BOOL)
        def fails(f, holds):
            return f.Identity(holds, after=[f.Assert(holds, "too large")] if is_an_assert else [])

        holds = g.All(g.Less(x, 9.0), ints(0, 1))
        return g.Neg(x, after=[g.if_(holds, passes, fails, holds)])

    return build


def length(g, x):
    return g.Slice(g.Shape(x), ints(0), ints(1))


def sliced(scale, shift):
    def build(g, x):
        end = g.AddV2(g.Mul(length(g, x), ints(*scale)), ints(*shift))
        return g.StridedSlice(x, ints(0, 0), end, ints(1, 1))

    return build


GRAPHS = [
    (sliced((1, 0), (0, 4)), None),
    (sliced((1, 3), (0, 0)), "may mix the rows"),  # For both probes, it takes all six columns.
    (convolution, None),
    (normalized(False), None),
    (checked, None),
    (guarded(True), None),
    (guarded(False), "has a condition"),
    (lambda g, x: g.Softmax(x), None),
    (lambda g, x: g.TopKV2(g.MatMul(x, INDEX, transpose_b=True), 3)[1], None),
    (lambda g, x: g.Fill(length(g, x), 1.0), None),
    (normalized(True), "statistics from the whole batch"),
    (checked_together, "acts along the rows' axis"),
    (lambda g, x: g.Softmax(g.Transpose(x, ints(1, 0))), "acts along the rows' axis"),
    (lambda g, x: g.Squeeze(x), "would drop the axis of a single row"),
    (lambda g, x: g.Range(0, g.Reshape(length(g, x), ints()), 1), "not known to treat rows apart"),
    (lambda g, x: g.Tile(x, ints(2, 1)), "may mix the rows"),
    (lambda g, x: g.Neg(x, after=[g.TestCall(1.0, action=id)]), "has an effect"),
]


@pytest.mark.parametrize(("build", "why_not"), GRAPHS)
@simulated
async def test_loaded_graphs(build, why_not):
    g = Graph()
    x = g.placeholder("x", shape=(None, 6))
    await check(g.subgraph([x], [build(g, x)]), rows(*COUNTS), why_not)


@simulated
async def test_examples_are_parsed_together():
    g, none = Graph(), np.array([], STRING)
    x = g.placeholder("x", STRING, (None,))
    sparse = {"num_sparse": 0, "sparse_types": (), "ragged_value_types": ()}
    keys, default = np.array([b"a"], STRING), np.zeros(1, FLOAT32)
    parsed = g.ParseExampleV2(
        *(x, none, none, keys, none, default),
        **sparse,
        ragged_split_types=(),
        dense_shapes=(Shape((1,)),),
    )
    calls = [scheduler.make_examples([{"a": float(a)} for a in xs[:, 0]]) for xs in rows(*COUNTS)]
    await check(g.subgraph([x], [parsed]), calls)


@simulated
async def test_a_scalar_argument_may_decide_a_shape():
    g = Graph()
    x, k = g.placeholder("x", shape=(None, 6)), g.placeholder("k", INT32, ())
    await check(g.subgraph([x, k], [*g.TopKV2(x, k)]), [(xs, 2) for xs in rows(*COUNTS)])


@simulated
async def test_weights_may_be_arguments_ahead_of_the_rows():
    dense = scheduler.function(lambda weights, x, y: x @ weights["w"] + weights["b"] + y)
    await check(dense, [({"w": W, "b": W[0]}, x, -x) for x in rows(*COUNTS)])


@pytest.mark.parametrize(
    ("returns", "is_rowwise", "why_not"),
    [
        (Spec("float32", (None, 6)), True, None),
        (Spec("float32"), True, None),
        (lambda x: x, True, None),
        (Spec("float32", (None, 6)), False, "rowwise=True"),
    ],
)
@simulated
async def test_an_op_says_that_it_treats_rows_apart(returns, is_rowwise, why_not):
    double = scheduler.op(returns=returns, rowwise=is_rowwise)(lambda x: 2 * x)
    await check(scheduler.function(lambda x: double(x + 1) + 1), rows(*COUNTS), why_not)


@simulated
async def test_a_rowwise_op_is_given_rows_only_on_its_first_axis():
    running_sum = scheduler.op(returns=lambda x: x, rowwise=True)(lambda x: x.cumsum(1))
    await check(scheduler.function(lambda x: running_sum(x.T)), rows(*COUNTS), "another axis")


@simulated
async def test_rowwise_stages_pass_a_batch_as_one_object_and_share_the_callers():
    to_lists = scheduler.op(rowwise=True)(lambda x: x.tolist())

    @scheduler.op(returns=Spec("float32", (None, 6)), rowwise=True)
    def scaled(lists, options):
        return np.float32(lists) * options.scale

    function = scheduler.function(lambda options, x: scaled(to_lists(x), options) @ W)
    twice, thrice = SimpleNamespace(scale=2), SimpleNamespace(scale=3)
    await check(function, [(twice, x) for x in rows(*COUNTS)])
    async with scheduler.open_runtime() as runtime:
        call, (x,) = await runtime.instantiate(function, batching=PATIENT), rows(1)
        outcomes = await at_once(call, [(twice, x), (thrice, x)])
        np.testing.assert_allclose(outcomes, [2 * x @ W, 3 * x @ W], atol=1e-4)
    await check(scheduler.function(lambda x: to_lists(x)), rows(*COUNTS), "not an array")
