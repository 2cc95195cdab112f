"""Small requests that would take much memory, and answers that wait for their readers."""

import contextlib

import numpy as np

import scheduler
from scheduler import Spec
from scheduler.formats.wire import varints
from scheduler.serving import App, Endpoint
from tests.serving.conftest import MAX_MESSAGE_BYTES
from tests.serving.models import predict_request
from tests.serving.servers import PREDICT, eventually, post, serving


def test_a_broadcast_past_the_limit_is_refused_in_each_protocol():
    opaque = scheduler.op(returns=lambda x: x)(lambda x: x)
    pairs = scheduler.function(lambda x: opaque(x[:, None] - x[None]).min(0))
    app = App({"default": Endpoint(pairs, x=Spec("float32", (None,)))}, max_tensor_bytes=1 << 24)
    with serving(app) as server:
        status, answer = server.call("", [0] * 20_000)
        assert status == 429 and "max_tensor_bytes, 16 MiB" in answer["error"]
        request = predict_request(x=np.zeros(20_000, np.float32))
        assert server.grpc_failure("Predict", request)[0] == "RESOURCE_EXHAUSTED"
        assert server.call("", [1, 3]) == (200, {"outputs": [0, -2]})


def test_answers_that_wait_for_their_readers_are_bounded_together(everything):
    body = {"signature_name": "fill", "inputs": [1 << 22]}  # It is more than sockets hold.
    with serving(App({"default": everything}, max_message_bytes=1 << 24)) as server:
        with contextlib.ExitStack() as readers:
            statuses = [
                readers.enter_context(server.connect(post(body))).recv(12) for _ in range(9)
            ]
            assert statuses[0] == b"HTTP/1.1 200" and statuses[-1] == b"HTTP/1.1 503"
            assert server.call("", 2) == (200, {"outputs": 4})
        eventually(lambda: server.fetch(PREDICT, body)[0] == 200)


def test_an_answer_whose_json_is_vast_is_refused(server):
    status, answer = server.call("fill", [MAX_MESSAGE_BYTES // 4, *[1] * 40])
    assert status == 429 and "bytes of memory" in answer["error"]


def test_what_is_far_larger_in_memory_than_as_sent_is_refused(server):
    many = MAX_MESSAGE_BYTES // 8
    assert server.call("string", [""] * many)[0] == 413
    assert server.rest("/v1/models/default:regress", {"examples": [{}] * many})[0] == 413
    request = predict_request("string")
    request.inputs["x"].string_val.extend([b""] * many)
    assert "strings, examples and fields" in server.grpc_failure("Predict", request)[1]
    request = predict_request("int64")
    request.inputs["x"].int64_val.extend([0] * 2 * many)
    assert server.grpc_failure("Predict", request)[0] == "RESOURCE_EXHAUSTED"
    assert server.grpc_failure("Predict", varints(18, 1 << 30) + bytes(many))[0] == "INTERNAL"


def test_a_photograph_fits_in_json():
    mean = scheduler.function(lambda x: x.astype(np.float32).mean((1, 2)))
    row = b"[%b]" % b",".join([b"[0,2,4]"] * 2048)
    with serving(
        App({"default": Endpoint(mean, x=Spec("uint8", (None, None, None, 3)))})
    ) as server:
        answer = server.ok(PREDICT, b'{"instances": [[%b]]}' % b",".join([row] * 1536))
    np.testing.assert_allclose(answer["predictions"], [[0, 2, 4]], rtol=0.01)
