"""The server batches as `instantiate` does. A batch here waits until it has four rows."""

import numpy as np
import pytest

import scheduler
from scheduler import Spec
from scheduler.serving import App, Batching, Endpoint
from scheduler.serving.settings import read_batching
from tests.graphs import Graph
from tests.serving.models import predict_request, write_graph
from tests.serving.servers import PREDICT, post, serving

BATCHING = Batching(max_batch_size=4, batch_timeout_micros=10**12, max_enqueued_batches=2)
ROWS = Spec("int64", (None, None))


@scheduler.op(returns={"y": ROWS, "rows": Spec("int64", (None,))}, rowwise=True)
def tell(x):
    """It is not really rowwise: it tells each row its batch's size."""
    if x.min() < 0:
        raise scheduler.Error(scheduler.Code.INVALID_ARGUMENT, "It is negative.")
    return {"y": x, "rows": np.full(len(x), len(x))}


@pytest.fixture(scope="module")
def batching(everything):
    functions = {
        "tell": Endpoint(scheduler.function(lambda x: tell(x)), x=ROWS),
        "centre": Endpoint(scheduler.function(lambda x: x - x.mean()), x=ROWS),
    }
    app = App({"default": functions, "loaded": everything}, batching=BATCHING, warm_up=False)
    with serving(app) as client:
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
    calls = [server.call_soon("tell", x) for x in xs]
    by_grpc = server.grpc("Predict", predict_request("tell", x=[[8]])).outputs
    assert (by_grpc["y"].int64_val, by_grpc["rows"].int64_val) == ([8], [4])
    assert [call.result() for call in calls] == [answer(x, 4) for x in xs]
    assert server.metric("batch_rows_count") == before + 2


def test_a_loaded_signature_is_batched(server):
    before = server.metric("batch_rows_count", model="loaded")
    requests = [predict_request(name="loaded", x=np.float32(x)) for x in ([[2]], [[4]] * 3)]
    calls = [server.stub("Predict").future(request) for request in requests]
    assert [call.result().outputs["y"].float_val for call in calls] == [[4], [5] * 3]
    assert server.metric("batch_rows_count", model="loaded") == before + 1


def test_one_clients_rows_never_reach_anothers_answer(server):
    calls = [server.call_soon("centre", x) for x in ([[1], [3]], [[100], [300]])]
    assert [call.result()[1]["outputs"] for call in calls] == [[[-1], [1]], [[-100], [100]]]


def test_a_bad_request_fails_alone(server):
    good = server.call_soon("tell", [[1], [2], [3]])
    assert server.call("tell", [[-1]])[0] == 400
    assert good.result() == answer([[1], [2], [3]], 3)


def test_a_request_that_leaves_before_its_batch_starts_is_left_out(server):
    first = server.call_soon("tell", [[1]])
    with server.connect(post({"signature_name": "tell", "inputs": [[-1]]})):
        server.wait_for_in_flight(2)
    server.wait_for_in_flight(1)
    assert server.call("tell", [[2]] * 3) == answer([[2]] * 3, 4)
    assert first.result() == answer([[1]], 4)


def test_what_cannot_be_batched_runs_at_once(server):
    def outputs(signature, inputs):
        body = {"signature_name": signature, "inputs": inputs}
        return server.ok(PREDICT.replace("default", "loaded"), body)["outputs"]

    assert server.call("tell", [[1]] * 5) == answer([[1]] * 5, 5)
    assert outputs("int32", 7) == 7
    assert outputs("count", [[0, 0, 0]])["n"] == 1
    assert outputs("spin", [[2]]) == {"y": [[2]], "rows": [1]}
    assert outputs("softmax", [[0, 0, 0]])["shape"] == [1, 3]


def test_the_queue_of_batches_is_bounded(server):
    with (
        server.connect(post({"signature_name": "tell", "inputs": [[1]]})),
        server.connect(post({"signature_name": "tell", "inputs": [[1, 2]]})),
    ):
        server.wait_for_in_flight(2)
        assert server.call("tell", [[1, 2, 3]])[0] == 503


def test_a_batching_file_may_ask_for_padding_but_not_of_a_declared_size(tmp_path):
    (tmp_path / "batching").write_text(
        "max_batch_size { value: 2 } batch_timeout_micros { value: 1000000000 }\n"
        "pad_variable_length_inputs: true allowed_batch_sizes: 1 allowed_batch_sizes: 2"
    )
    g = Graph()
    for name, length in [("open", None), ("fixed", 2)]:
        x = g.placeholder(name, shape=(None, length))
        g.signature(name, {"x": x}, {"y": g.Neg(x)})
    batching = read_batching(tmp_path / "batching")
    assert batching.allowed_batch_sizes == (1, 2)
    app = App({"default": write_graph(tmp_path / "1", g)}, batching=batching, warm_up=False)
    with serving(app) as server:
        calls = [server.call_soon("open", x) for x in ([[0, 1]], [[2, 3, 4]])]
        assert [call.result()[1]["outputs"] for call in calls] == [[[0, -1, 0]], [[-2, -3, -4]]]
        assert server.metric("batch_rows_count") == 1
        calls = [server.call_soon("fixed", x) for x in ([[0, 1]], [[2, 3, 4]]) * 2]
        assert [call.result()[1]["outputs"] for call in calls] == [[[0, -1]], [[-2, -3, -4]]] * 2
