"""A fast path gives exactly what its kernel gives, or declines. It leaks no reference."""

import sys
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import scheduler
from devices.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, STRING
from devices.errors import Code, Error
from devices.kernels.text import fast_sentencepiece
from devices.shapes import max_tensor_bytes
from scheduler.compiler.native.fast_paths import fast_path_of, registry, tokenizers
from scheduler.graph.nodes import Output
from scheduler.graph.structure import make_node
from tests.graphs import Graph
from tests.kernels.test_tokenizers import MODELS, NO, PARTS, YES, texts

WORDS = [b"a word", b"another", b"a third"]
DECLINED = object()


class Draw:
    """Inputs that are mostly valid. `spoiled` then makes a small change to one."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def number(self, low, high):
        return int(self.rng.integers(low, max(high, low + 1)))

    def shape(self, least=0, most=3):
        return [self.one_of(0, 1, 1, 2, 2, 2, 3, 3, 4) for _ in range(self.number(least, most + 1))]

    def ints(self, values, dtype=None):
        return np.array(values, dtype or self.one_of(INT32, INT64))

    def below(self, limit, shape):
        return self.rng.integers(0, np.maximum(limit, 1), shape)

    def tensor(self, shape=None, dtype=None):
        shape = self.shape() if shape is None else shape
        dtype = self.one_of(BOOL, INT32, INT64, FLOAT32, STRING) if dtype is None else dtype
        if dtype == STRING:
            return np.array(WORDS, STRING)[self.below(3, shape), ...]
        values = self.rng.normal(0, 4, shape)
        if dtype.kind == "f" and self.rng.random() < 0.2:
            values = np.where(values > 4, self.one_of(np.nan, np.inf, 3e9), values)
        return np.array(values > 0 if dtype == BOOL else values).astype(dtype)

    def broadcastable(self, *dtypes):
        shape = self.shape()
        shapes = ([self.one_of(1, n, n) for n in shape[self.number(0, 2) :]] for _ in dtypes)
        return list(map(self.tensor, shapes, dtypes))

    def axis(self, rank):
        return self.number(-rank, rank)

    def splits(self, rows, dtype):
        return self.ints([0, *self.below(4, rows).cumsum()], dtype)

    def points(self, shape):
        return np.argwhere(self.rng.random(shape) < 0.5).astype(INT64)

    def spoiled(self, inputs):
        inputs, which = list(inputs), self.number(0, len(inputs))
        x = np.array(inputs[which])
        if x.size and x.dtype.kind == "i" and self.rng.random() < 0.6:
            extremes = np.iinfo(x.dtype)
            x.flat[self.number(0, x.size)] = self.one_of(-2, -1, 0, 5, extremes.min, extremes.max)
        else:
            x = self.one_of(x[None], x.ravel(), x[..., 1:] if x.ndim else x, x.T)
        inputs[which] = x
        return inputs


def binary(*dtypes):
    return lambda d: (d.broadcastable(*[d.one_of(*dtypes)] * 2), {})


def unary(*dtypes):
    return lambda d: ([d.tensor(dtype=d.one_of(*dtypes))], {})


def reduction(*dtypes):
    def case(d):
        x = d.tensor(dtype=d.one_of(*dtypes))
        axes = [n - x.ndim * d.number(0, 2) for n in range(x.ndim) if d.number(0, 2)]
        return [x, d.ints(axes)], {"keep_dims": d.one_of(False, True)}

    return case


def unsorted_segments(d):
    x = d.tensor(dtype=d.one_of(INT32, INT64))
    return [x, d.ints(d.below(4, x.shape[: d.number(0, 3)]) - 1), d.ints(3)], {}


def sparse_segments(d):
    x, count = d.tensor(d.shape(1), d.one_of(FLOAT32, FLOAT64)), d.number(0, 9)
    return [x, d.ints(d.below(len(x), count)), d.ints(np.sort(d.below(4, count)))], {}


def select(d):
    x = d.tensor()
    return [d.tensor(x.shape, BOOL), x, d.tensor(x.shape, x.dtype)], {}


def bincount(rank, dtype=None, **attrs):
    def case(d):
        values = d.ints(d.below(6, d.shape(1, rank)), dtype)
        weights = d.tensor([0], d.one_of(INT32, FLOAT32))
        chosen = {name: d.one_of(*options) for name, options in attrs.items()}
        return [values, d.ints(4, values.dtype), weights], chosen

    return case


def reshape(d):
    x = d.tensor()
    sizes = [*d.rng.permutation([*x.shape, 1])]
    sizes[0] = d.one_of(sizes[0], -1)
    return [x, d.ints(sizes)], {}


def squeeze(d):
    x = d.tensor()
    return [x], {"squeeze_dims": d.one_of((), (0,), (-1,))}


def slice_(d):
    x = d.tensor()
    begin = d.ints([d.number(0, n + 1) for n in x.shape])
    sizes = [d.number(-1, n - start + 1) for n, start in zip(x.shape, begin, strict=True)]
    return [x, begin, d.ints(sizes, begin.dtype)], {}


def broadcast_to(d):
    x, y = d.broadcastable(d.one_of(INT32, STRING), BOOL)
    return [x, d.ints(np.broadcast_shapes(x.shape, y.shape))], {}


def pack(d):
    x = d.tensor()
    others = [d.tensor(x.shape, x.dtype) for _ in range(d.number(0, 3))]
    return [x, *others], {"axis": d.one_of(0, 1, -1)}


def concat(d):
    x = d.tensor(d.shape(1))
    axis, parts = d.axis(x.ndim), [x]
    for _ in range(d.number(1, 3)):
        shape = list(x.shape)
        shape[axis] = d.number(0, 3)
        parts.append(d.tensor(shape, x.dtype))
    return [*parts, d.ints(axis)], {}


def gather(d):
    x = d.tensor(d.shape(1))
    axis = d.axis(x.ndim)
    return [x, d.ints(d.below(x.shape[axis], d.shape(0, 2))), d.ints(axis)], {}


def gather_nd(d):
    x = d.tensor(d.shape(1))
    depth = d.number(1, x.ndim + 1)
    return [x, d.ints(d.below(x.shape[:depth], [*d.shape(1, 2), depth]))], {}


def scatter(d):
    (x, points), _ = gather_nd(d)
    return [x, points, d.tensor(points.shape[:-1] + x.shape[points.shape[-1] :], x.dtype)], {}


def sparse_to_dense(d):
    points = d.points(shape := d.shape(1))
    values = d.tensor(d.one_of([], [len(points)]))
    inputs = [points, d.ints(shape, INT64), values, d.tensor([], values.dtype)]
    return inputs, {"validate_indices": d.one_of(False, True)}


def sparse_reshape(d):
    (x, sizes), _ = reshape(d)
    return [d.points(x.shape), d.ints(x.shape, INT64), sizes.astype(INT64)], {}


def fill_empty_rows(d):
    points = d.points(shape := d.shape(1))
    values = d.tensor([len(points)])
    return [points, values, d.ints(shape, INT64), d.tensor([], values.dtype)], {}


def ragged_range(d):
    rows, dtype = d.number(0, 4), d.one_of(INT32, INT64)
    bounds = (d.below(limit, d.one_of([], [rows])) + 1 for limit in (4, 9, 3))
    return [d.ints(x, dtype) for x in bounds], {"Tsplits": d.one_of(INT32, INT64)}


def nested_splits(d):
    nested, dtype = [], d.one_of(INT32, INT64)
    for _ in range(d.number(1, 3)):
        nested.append(d.splits(nested[-1][-1] if nested else d.number(0, 4), dtype))
    return nested, d.tensor([nested[-1][-1], *d.shape(0, 1)])


def ragged_gather(d):
    nested, values = nested_splits(d)
    indices = d.ints(d.below(len(nested[0]) - 1, d.shape(1, 1)))
    ranks = dict.fromkeys(["PARAMS_RAGGED_RANK", "OUTPUT_RAGGED_RANK"], len(nested))
    return [*nested, values, indices], ranks


def ragged_to_dense(d):
    nested, values = nested_splits(d)
    sizes = [*(d.number(-1, 4) for _ in range(len(nested) + 1)), *values.shape[1:]]
    kinds = ("ROW_SPLITS",) * len(nested)
    if d.number(0, 2):
        ids = [np.arange(len(s) - 1, dtype=s.dtype).repeat(np.diff(s)) for s in nested]
        kinds = ("FIRST_DIM_SIZE", *["VALUE_ROWIDS"] * len(nested))
        nested = [d.ints(len(nested[0]) - 1, nested[0].dtype), *ids]
    inputs = [d.ints(d.one_of(-1, sizes)), values, d.tensor([], values.dtype), *nested]
    return inputs, {"row_partition_types": kinds}


def with_tensor(others):
    return lambda d: ([x := d.tensor(), *others(d, x)], {})


def named(names, case):
    return dict.fromkeys(names.split(), case)


CASES = {
    **named("Add AddV2 Sub Mul Less LessEqual", binary(INT32, FLOAT32)),
    **named("Greater GreaterEqual Equal NotEqual", binary(INT64, FLOAT64)),
    **named("Maximum Minimum FloorDiv FloorMod", binary(INT32, INT64)),
    **named("LogicalAnd LogicalOr", binary(BOOL)),
    **named("Neg Abs ZerosLike", unary(INT32, FLOAT32)),
    **named("Shape Size", unary(BOOL, STRING)),
    **named("Sum Prod Max Min", reduction(INT32, INT64)),
    **named("All Any", reduction(BOOL)),
    **{f"UnsortedSegment{kind}": unsorted_segments for kind in ("Sum", "Prod", "Max", "Min")},
    **{f"SparseSegment{kind}": sparse_segments for kind in ("Sum", "Mean", "SqrtN")},
    "RealDiv": binary(FLOAT32),
    "LogicalNot": unary(BOOL),
    "Where": unary(BOOL, INT32, FLOAT32),
    "Cast": lambda d: (
        [d.tensor(dtype=d.one_of(BOOL, INT64, FLOAT32))],
        {"DstT": d.one_of(BOOL, INT32, FLOAT32)},
    ),
    "Select": select,
    "SelectV2": lambda d: (d.broadcastable(BOOL, *[d.one_of(INT32, STRING)] * 2), {}),
    "Cumsum": lambda d: (
        [d.tensor(d.shape(1, 1), d.one_of(INT32, INT64)), d.ints(d.axis(1))],
        {"exclusive": d.one_of(False, True)},
    ),
    "Bincount": bincount(1, INT32),
    "DenseBincount": bincount(2, binary_output=(False, True)),
    "Reshape": reshape,
    "ExpandDims": with_tensor(lambda d, x: [d.ints(d.axis(x.ndim + 1))]),
    "Squeeze": squeeze,
    "Transpose": with_tensor(lambda d, x: [d.ints(d.rng.permutation(x.ndim))]),
    "Slice": slice_,
    "BroadcastTo": broadcast_to,
    "Tile": with_tensor(lambda d, x: [d.ints(d.below(3, x.ndim))]),
    "Fill": lambda d: ([d.ints(d.shape()), d.tensor([])], {}),
    "Range": lambda d: (list(d.ints([d.number(-5, 3), d.number(0, 9), d.number(1, 4)])), {}),
    "Pack": pack,
    "ConcatV2": concat,
    "GatherV2": gather,
    "GatherNd": gather_nd,
    "TensorScatterUpdate": scatter,
    "Unique": lambda d: ([d.ints(d.below(d.one_of(5, 1 << 30), d.number(0, 40)) - 2)], {}),
    "SparseToDense": sparse_to_dense,
    "SparseReshape": sparse_reshape,
    "SparseFillEmptyRows": fill_empty_rows,
    "RaggedRange": ragged_range,
    "RaggedGather": ragged_gather,
    "RaggedTensorToTensor": ragged_to_dense,
}
WORDPIECE, SENTENCEPIECE = "FastWordpieceTokenizeWithOffsets", "TFText>FastSentencepieceTokenize"


def node_for(op, inputs, **attrs):
    values = [Output(f"x{n}") for n in range(len(inputs))]
    return make_node("node", op, values, [x.dtype for x in inputs], **attrs)


def fast_alone(node):
    with patch.object(registry, "_flat_kernel", lambda *_: lambda *_: DECLINED):
        return fast_path_of(node)


def is_taken(node, fast, inputs):
    """Compare the fast path with the kernel, if it takes these inputs."""
    if (outputs := fast(*inputs)) is DECLINED:
        return False
    with np.errstate(all="ignore"):
        expected = node.schema.evaluate(inputs, node.attrs)
    for got, wanted in zip(outputs if expected[1:] else [outputs], expected, strict=True):
        np.testing.assert_array_equal(got, wanted, f"{inputs}, {node.attrs}", strict=True)
    return True


def test_every_fast_path_has_cases():
    assert {*CASES, WORDPIECE, SENTENCEPIECE} == set(registry.FAST_PATHS)


@pytest.mark.parametrize("op", CASES)
def test_it_agrees_with_the_kernel_or_declines(op):
    draw, taken = Draw([*op.encode()]), Counter()

    def attempt():
        inputs, attrs = CASES[op](draw)
        fast = fast_alone(node := node_for(op, inputs, **attrs))
        taken["plain"] += is_taken(node, fast, inputs)
        for _ in range(4):
            is_taken(node, fast, draw.spoiled(inputs))

    references = [*map(sys.getrefcount, WORDS)]
    for _ in range(80):
        attempt()
    assert taken["plain"] >= 24
    assert [*map(sys.getrefcount, WORDS)] == references


def test_it_takes_scalars_and_views_and_holds_neither():
    x = np.arange(12).reshape(3, 4)
    inputs = [x.T[::2], np.int32(1), np.int32(-1)]
    fast = fast_alone(node := node_for("GatherV2", inputs))
    before = [*map(sys.getrefcount, inputs)], sys.getrefcount(INT64)
    assert all(is_taken(node, fast, inputs) for _ in range(100))
    assert ([*map(sys.getrefcount, inputs)], sys.getrefcount(INT64)) == before


@pytest.mark.parametrize(
    "other", [np.ones(3, INT32), np.ones(3, ">i8"), np.ones(3), np.ma.ones(3, INT64), [1, 1, 1], 1]
)
def test_it_declines_what_is_no_plain_array_of_its_dtype(other):
    x = np.ones(3, INT64)
    assert fast_alone(node_for("AddV2", [x, x]))(x, other) is DECLINED


def test_large_tensors_and_errors_are_left_to_the_kernel():
    inputs = [np.int64([3]), np.float32(2)]
    node = node_for("Fill", inputs)
    assert fast_alone(node)(np.int64([10**6]), inputs[1]) is DECLINED
    assert fast_path_of(node)(np.int64([10**6]), inputs[1]).sum() == 2e6
    limit = max_tensor_bytes.set(100)
    with pytest.raises(Error) as caught:
        fast_path_of(node)(np.int64([26]), inputs[1])
    max_tensor_bytes.reset(limit)
    assert caught.value.code == Code.RESOURCE_EXHAUSTED


PIECES = [*PARTS, *map(str.encode, "un aff able ## cat hat ﬁne zz ini".split()), b" ", b"a" * 60]
sentences = st.lists(st.lists(st.sampled_from(PIECES), max_size=12).map(b"".join), max_size=5)


@given(sentences, st.sampled_from([1, 3000]), st.sampled_from([NO, YES]))
def test_the_tokenizers_agree_with_their_kernels(items, copies, flag):
    x, options = texts(*items * copies), (np.int32(0), np.float32(0), flag, flag, flag)
    cases = [(WORDPIECE, [x, MODELS[name]]) for name in ("wordpiece", "words")]
    for op, inputs in [*cases, (SENTENCEPIECE, [MODELS["encoder"], x, *options])]:
        node = node_for(op, inputs)
        assert is_taken(node, fast_path_of(node), inputs)


@given(sentences)
def test_a_tie_is_broken_as_the_kernel_breaks_it(items):
    unigram = fast_sentencepiece._encoder(MODELS["encoder"]).unigram
    valid = [item.decode(errors="replace").replace(" ", "▁").encode() for item in items]
    with patch.object(fast_sentencepiece, "untied", None):  # So that it can't decline.
        (untied,) = tokenizers._sentencepiece().args
        found = [untied(unigram, item) for item in valid]
    assert found == [fast_sentencepiece.untied(unigram, item) for item in valid]


async def test_ragged_code_needs_no_program_and_its_errors_name_the_node(runtime):
    g = Graph()
    x, table = g.placeholder("x", INT64), np.arange(5, dtype=INT64)
    y = g.Reshape(g.GatherV2(x, g.Where(g.Greater(x, np.int64(0))), 0), np.int32([-1]))
    for _ in range(6):
        y = g.Sub(g.AddV2(y, y), y)
    call = await runtime.instantiate(g.subgraph([x], [g.GatherV2(table, y, 0, name="last")]))
    for size in range(8):
        values = np.arange(size) % 5
        assert (await call(values))[0].tolist() == [n for n in values if n]
    with pytest.raises(scheduler.Error, match=r"5 is not in \[0, 5\)") as caught:
        await call(np.int64([5]))
    assert caught.value.node == "last"
    (source,) = call.specialized_sources
    assert "Where" in source
