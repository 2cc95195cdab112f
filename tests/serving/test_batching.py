"""A batch here waits until it has four rows. "spin" tells each row its batch's size."""

import numpy as np
import pytest

from scheduler import Spec
from scheduler.serving import App, Batching
from scheduler.serving.batching import can_batch
from scheduler.serving.servable import Servable
from tests.serving.models import ENDLESS, predict_request
from tests.serving.servers import PATIENCE, eventually, post, serving

BATCHING = Batching(max_batch_size=4, batch_timeout_micros=10**12, max_enqueued_batches=2)


@pytest.fixture(scope="module")
def batching(everything):
    with serving(App({"default": everything}, batching=BATCHING, warm_up=False)) as client:
        yield client


@pytest.fixture
def server(batching):
    yield batching
    batching.wait_for_in_flight(0)


def answer(x, rows):
    return 200, {"outputs": {"y": x, "rows": [rows] * len(x)}}


def test_requests_of_the_same_trailing_shape_run_together_and_nothing_is_padded(server):
    before = server.metric("batch_rows_count")
    xs = [[[1]], [[2], [3]], [[4, 5]] * 3, [[6, 7]]]
    calls = [server.call_soon("spin", x) for x in xs]
    by_grpc = server.grpc("Predict", predict_request("spin", x=[[8]])).outputs
    assert (by_grpc["y"].int64_val, by_grpc["rows"].int_val) == ([8], [4])
    assert [call.result() for call in calls] == [answer(x, 4) for x in xs]
    assert server.metric("batch_rows_count") == before + 2


def test_a_bad_request_fails_alone(server):
    good = server.call_soon("spin", [[1], [2], [3]])
    assert server.call("spin", [[-1]])[0] == 400
    assert good.result() == answer([[1], [2], [3]], 3)


def test_a_request_that_leaves_before_its_batch_starts_is_left_out(server):
    first = server.call_soon("spin", [[1]])
    with server.connect(post({"signature_name": "spin", "inputs": [[ENDLESS]]})):
        server.wait_for_in_flight(2)
    server.wait_for_in_flight(1)
    assert server.call("spin", [[2]] * 3) == answer([[2]] * 3, 4)
    assert first.result() == answer([[1]], 4)


def test_an_endless_request_takes_its_rows_with_it_when_it_leaves(server):
    before = server.metric("batch_rows_count")
    good = server.call_soon("spin", [[1]] * 3)
    endless = server.stub("Predict").future(
        predict_request("spin", x=[[ENDLESS]]), timeout=PATIENCE
    )
    eventually(lambda: server.metric("batch_rows_count") > before)
    endless.cancel()
    assert good.result() == answer([[1]] * 3, 3)


def test_what_cannot_be_batched_runs_at_once(server):
    assert server.call("spin", [[1]] * 5) == answer([[1]] * 5, 5)
    assert server.call("int32", 7) == (200, {"outputs": 7})
    assert server.call("", [2, 4]) == (200, {"outputs": [4, 5]})  # Not of the declared shape.
    assert server.call("count", [[0, 0, 0]])[1]["outputs"]["n"] == 1
    uneven = {"tag": ["a", "b"], "signal": [[1] * 5], "sensor": [[[1, 2], [3, 4]]]}
    assert server.call("named", uneven) == (200, {"outputs": uneven})


def test_outputs_that_are_not_rows_are_not_split(server):
    calls = [server.call_soon("softmax", [[0, 0, 0]] * rows) for rows in (1, 3)]
    outputs = [call.result()[1]["outputs"] for call in calls]
    assert [(o["shape"], np.shape(o["y"])) for o in outputs] == [([1, 3], (1, 3)), ([3, 3], (3, 3))]


def test_the_queue_of_batches_is_bounded(server):
    with (
        server.connect(post({"signature_name": "spin", "inputs": [[1]]})),
        server.connect(post({"signature_name": "spin", "inputs": [[1, 2]]})),
    ):
        server.wait_for_in_flight(2)
        assert server.call("spin", [[1, 2, 3]])[0] == 503


@pytest.mark.parametrize(
    ("given", "made", "is_batched"),
    [
        (Spec("string", (None,)), (None, None), False),  # Words, padded to the longest row.
        (Spec("int64", (None, 2)), (None, None), False),
        (Spec("string", (None,)), (None, 8), True),
        (Spec("int64", (None, None)), (None, None, 8), True),
    ],
)
def test_a_signature_whose_width_may_depend_on_the_data_runs_alone(given, made, is_batched):
    servable = Servable({"x": given}, {"y": Spec("int64", made)}, function=None, has_effects=False)
    assert can_batch(servable) == is_batched
