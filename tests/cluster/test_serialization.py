"""Values come out of a payload as they went in. Nothing here starts Ray."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import scheduler
from devices.dtypes import ARRAYS, STRING, name_of
from devices.kernels.variables import Variable
from rendezvous import DEAD
from scheduler.passes.check import UnknownOps
from tests.cluster.helpers import Refusal
from tests.simulation import bits

pytest.importorskip("ray")
from scheduler.cluster.serialization import LARGE, Serializer, serialize_items


def sent(value):
    return serialize_items([value], None).deserialize(None)[0]


@st.composite
def views(draw, sizes, steps):
    shape = draw(st.lists(sizes, min_size=1, max_size=3))
    array = np.random.default_rng(0).standard_normal(shape, np.float32)
    array = array[tuple(slice(None, None, draw(steps)) for _ in shape)]
    array = array.transpose(draw(st.permutations(range(len(shape)))))
    return np.broadcast_to(array, (3, *array.shape)) if draw(st.booleans()) else array


@given(views(st.integers(1, 9), st.sampled_from([1, 2, -1, -3])))
def test_a_view_keeps_its_strides(view):
    copy = sent(view)
    assert copy.strides == view.strides
    assert bits([copy]) == bits([view])
    assert not np.shares_memory(copy, view)


@given(views(st.integers(90, 130), st.sampled_from([1, 7, -1, -20])))
def test_a_sparse_view_is_sent_without_its_gaps_and_sums_to_the_same_bits(view):
    payload = Serializer().serialize(view)
    assert sum(map(len, payload.parts)) <= max(4 * view.nbytes, 1 << 16) + 1000
    copy = payload.deserialize(None)
    for axis in (None, *range(view.ndim)):
        assert bits([copy, copy.sum(axis)]) == bits([view, view.sum(axis)])


@pytest.mark.parametrize("dtype", sorted(ARRAYS - {STRING}, key=name_of), ids=name_of)
def test_every_dtype(dtype):
    matrix = np.arange(6).reshape(2, 3).astype(dtype)
    values = [matrix, matrix.T, matrix[:0], matrix[1, 1, ...], matrix[1, 1]]
    for copies in sent(values), [*map(sent, values)]:
        assert bits(copies) == bits(values)
        assert [*map(type, copies)] == [*map(type, values)]


def test_strings_and_dead_values():
    strings, dead = sent([np.array([b"a\0", b""], STRING), DEAD])
    assert strings.tolist() == [b"a\0", b""]
    assert dead is DEAD


def test_a_large_array_travels_beside_the_pickle_and_is_not_copied():
    array = np.zeros((LARGE, 2), np.uint8).T
    pickled, beside = Serializer().serialize([array, array]).parts
    assert len(pickled) < 1000
    assert np.shares_memory(beside, array)


def test_the_copy_of_a_variable_can_be_updated_in_place():
    variable = Variable()
    variable.adopt(np.zeros(3))
    copy = sent(variable)
    copy.writable(0)[0] = 1
    assert (copy.read().tolist(), variable.read().tolist()) == ([1, 0, 0], [0, 0, 0])


@pytest.mark.parametrize(
    "exception",
    [
        Refusal(reason="no", count=3),
        FileNotFoundError(2, "gone", "a.txt"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        scheduler.Error(scheduler.Code.ABORTED, "Stop.", node="n"),
        UnknownOps(["Strange"]),
    ],
)
def test_exceptions(exception):
    exception.add_note("A note.")
    copy = sent(exception)
    assert (type(copy), str(copy), vars(copy)) == (type(exception), str(exception), vars(exception))
