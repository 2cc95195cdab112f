"""Connections: what HTTP allows, and clients that are slow, vanish, or speak something else."""

import gc
import json
import re
import select
import socket
from contextlib import closing, suppress
from http.client import HTTPConnection

import h2.connection
import h2.events
import h2.settings
import pytest

from scheduler.serving import App
from scheduler.serving.server.http1 import MAX_AHEAD_BYTES
from scheduler.serving.server.streams import Stream
from tests.serving.conftest import MAX_MESSAGE_BYTES
from tests.serving.models import ENDLESS, predict_request
from tests.serving.servers import PREDICT, eventually, post, read_to_end, serving

CLOSE = b"Connection: close\r\n"
SPIN = {"signature_name": "spin", "inputs": [[ENDLESS]]}


def answers(connection):
    return re.findall(rb"HTTP/1.1 (\d+).*?\r\n\r\n(\{.*?\})?", read_to_end(connection), re.DOTALL)


def test_a_connection_is_kept_through_errors(server):
    with closing(HTTPConnection(server.host, server.port)) as connection:
        connection.connect()
        first = connection.sock
        for method, path, status in [("GET", "/no", 404), ("HEAD", "/healthz", 200)] * 2:
            connection.request(method, path)
            response = connection.getresponse()
            assert response.status == status and bool(response.read()) == (method == "GET")
        assert connection.sock is first


def test_pipelined_requests_are_answered_in_order(server):
    data = post({"inputs": 2}) + post({"inputs": 4}) + post({"inputs": 6}, headers=CLOSE)
    expected = [(b"200", b'{"outputs":%d.0}' % y) for y in (4, 5, 6)]
    assert answers(server.connect(data)) == expected


def test_a_byte_at_a_time(server):
    connection = server.connect()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    for byte in post({"inputs": 2}, headers=CLOSE):
        connection.sendall(bytes([byte]))
    assert answers(connection) == [(b"200", b'{"outputs":4.0}')]


def test_http_1_0(server):
    data = post({"inputs": 2}).replace(b"HTTP/1.1", b"HTTP/1.0")
    assert answers(server.connect(data)) == [(b"200", b'{"outputs":4.0}')]


def test_chunks(server):
    assert server.ok(PREDICT, iter([b'{"inp', b'uts": 2}'])) == {"outputs": 4.0}
    assert server.rest(PREDICT, iter([b" " * MAX_MESSAGE_BYTES, b"{}"]))[0] == 413


def test_a_client_that_waits_to_continue(server):
    head, body = post({"inputs": 2}, headers=b"Expect: 100-continue\r\n" + CLOSE).split(b"\r\n\r\n")
    connection = server.connect(head + b"\r\n\r\n")
    assert connection.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(body)
    assert answers(connection) == [(b"200", b'{"outputs":4.0}')]


def test_an_offer_to_upgrade_is_declined(server):
    """Java's own client makes it by default."""
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"
    data = post({"inputs": 2}, headers=offer) + post({"inputs": 4}, headers=CLOSE)
    assert [body for _, body in answers(server.connect(data))] == [
        b'{"outputs":4.0}',
        b'{"outputs":5.0}',
    ]


@pytest.mark.parametrize(
    "data, status",
    [
        (b"\x16\x03\x01 a TLS hello", b"400"),
        (b"CONNECT a:1 HTTP/1.1\r\n\r\n", b"400"),
        (post({}, headers=b"Transfer-Encoding: chunked\r\n"), b"400"),
        (b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", b"400"),
        (b"GET / HTTP/1.1\r\nA: " + b"a" * 200_000, b"431"),
    ],
    ids=range(5),
)
def test_what_is_not_http_is_refused(server, data, status):
    [(got, body)] = answers(server.connect(data))
    assert got == status and json.loads(body)["error"]


def test_a_large_body_is_refused_before_it_is_sent(server):
    with server.connect(b"POST / HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n") as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 413 ")


def test_a_request_stops_when_its_client_goes(server):
    before = server.metric("requests_total", status="CANCELLED", protocol="REST")
    with server.connect(post(SPIN)):
        server.wait_for_in_flight(1)
    server.wait_for_in_flight(0)
    assert server.metric("requests_total", status="CANCELLED", protocol="REST") == before + 1


def http2_request(body, window=65535):
    client = h2.connection.H2Connection()
    client.initiate_connection()
    client.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: window})
    pseudo = {"method": "POST", "scheme": "http", "authority": "x", "path": PREDICT}
    client.send_headers(1, [(f":{name}", value) for name, value in pseudo.items()])
    client.send_data(1, json.dumps(body).encode(), end_stream=True)
    return client


def test_rest_over_http_2(server):
    client, events = http2_request({"inputs": 2}), []
    with server.connect(client.data_to_send()) as connection:
        while not any(isinstance(event, h2.events.StreamEnded) for event in events):
            events += client.receive_data(connection.recv(9999))
    assert b"".join(getattr(event, "data", b"") for event in events) == b'{"outputs":4.0}'


def test_a_call_that_is_cancelled_as_it_arrives_never_starts(server):
    def count():
        return server.call("count", [[0, 0, 0]])[1]["outputs"]["n"]

    before = count()
    client = http2_request({"signature_name": "count", "inputs": [[0, 0, 0]]})
    client.reset_stream(1)
    client.ping(bytes(8))
    events = []
    with server.connect(client.data_to_send()) as connection:
        while not any(isinstance(event, h2.events.PingAckReceived) for event in events):
            events += client.receive_data(connection.recv(9999))
        server.wait_for_in_flight(0)
    assert count() == before + 1


def test_broken_http_2_ends_only_its_connection(server):
    read_to_end(server.connect(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\1\4\0\0\0\0\0\0"))
    assert server.ok("/healthz")


@pytest.fixture(scope="module")
def impatient(everything):
    with serving(App({"default": everything}, client_timeout=0.1, warm_up=False)) as client:
        yield client


def test_stalled_and_idle_clients_are_dropped(impatient):
    whole = post({"inputs": 2})
    never_reads = http2_request({"inputs": 2}, window=0).data_to_send()
    starts = [b"", b"P", whole[:30], whole[:-1], whole, b"PRI * HTTP/2.0\r\n", never_reads]
    replies = [*map(read_to_end, [impatient.connect(start) for start in starts])]
    assert replies[:3] == [b""] * 3
    assert b"came too slowly" in replies[3] and replies[4].endswith(b'{"outputs":4.0}')


@pytest.mark.parametrize("start", [b"GET / HTTP/1.1\r\nA: ", post(" " * 999_999)[:99]])
def test_a_trickle_does_not_keep_a_connection(impatient, start):
    with impatient.connect(start) as connection, suppress(ConnectionError):
        for _ in range(6000):
            if select.select([connection], [], [], 0.01)[0]:
                return
            connection.sendall(b"a")
        pytest.fail("It is still open.")


def test_a_client_that_does_not_read_is_dropped(impatient):
    request = post({"signature_name": "fill", "inputs": [8_000_000]})
    with impatient.connect(request) as connection, pytest.raises(ConnectionError):
        eventually(lambda: connection.sendall(b"\r\n"))


def test_calls_leave_nothing_on_their_connection(everything):
    def buffers():
        gc.collect()
        return sum(type(o) is Stream for o in gc.get_objects())

    with serving(App({"default": everything}, warm_up=False)) as server:
        predict, spin = server.stub("Predict"), predict_request("spin", x=[[ENDLESS]])
        calls = [predict.future(spin) for _ in range(20)]
        server.wait_for_in_flight(20)
        assert buffers() >= 20 and all(call.cancel() for call in calls)
        assert {predict.future(predict_request()).code().name for _ in calls} == {
            "INVALID_ARGUMENT"
        }
        eventually(lambda: not buffers())


def test_large_bodies_in_memory_are_bounded_together(everything):
    limit = 1 << 17
    with serving(App({"default": everything}, max_message_bytes=limit, warm_up=False)) as server:
        large = '{"inputs": 2}'.ljust(limit)
        stalled = [server.connect(post(" " * (limit - 2))[:-1]) for _ in range(8)]
        eventually(lambda: server.rest(PREDICT, large)[0] == 503 or _any_refused(stalled))
        assert server.call("", 2) == (200, {"outputs": 4.0})
        for connection in stalled:
            connection.close()
        eventually(lambda: server.rest(PREDICT, large)[0] == 200)


def _any_refused(connections):
    readable = select.select(connections, [], [], 0)[0]
    return any(connection.recv(99).startswith(b"HTTP/1.1 503") for connection in readable)


@pytest.mark.parametrize("ahead", [SPIN, {"inputs": [1] * (MAX_AHEAD_BYTES // 2)}])
def test_a_client_that_sends_ahead_and_vanishes_holds_nothing(server, ahead):
    with server.connect(post(SPIN) + post(ahead)):
        server.wait_for_in_flight(1)
        before = server.metric("requests_total", status="CANCELLED")
    server.wait_for_in_flight(0)
    eventually(lambda: server.metric("requests_total", status="CANCELLED") == before + 1)


def test_one_long_header_is_refused(server):
    request = b"GET /healthz HTTP/1.1\r\nX: %b\r\n\r\n" % (b"x" * 100_000)
    assert [status for status, _ in answers(server.connect(request))] == [b"431"]


def test_a_request_may_name_its_host_in_its_target(server):
    request = b"GET http://x:1/healthz?a HTTP/1.1\r\n" + CLOSE + b"\r\n"
    assert [status for status, _ in answers(server.connect(request))] == [b"200"]


def test_a_number_too_large_for_any_float_is_not_infinity(server):
    status, answer = server.rest(PREDICT, '{"inputs": [1e999]}')
    assert status == 400 and "too large" in answer["error"]
