"""TLS, Unix sockets, IPv6 and CORS, with real clients."""

import socket
import ssl
from contextlib import closing

import grpc
import httpx
import numpy as np
import pytest
import trustme

from scheduler import Error
from scheduler.serving.tls import read_ssl_config
from tests.serving.certificates import Certificates
from tests.serving.models import predict_request
from tests.serving.servers import PATIENCE, PREDICT, Client, command, free_port

REQUEST = predict_request(x=np.float32([2]))


def predicts(channel):
    with closing(Client(0)) as client, channel:
        client.channel.close()
        client.channel = channel
        return client.grpc("Predict", REQUEST).outputs["y"].float_val == [4]


def secure_channel(port, certificates, own=None):
    pems = (own.private_key_pem, own.cert_chain_pems[0]) if own else ()
    pems = [pem.bytes() for pem in (certificates.authority.cert_pem, *pems)]
    credentials = grpc.ssl_channel_credentials(*pems)
    return grpc.secure_channel(f"127.0.0.1:{port}", credentials, [("grpc.enable_http_proxy", 0)])


def https(port, context):
    with httpx.Client(verify=context, trust_env=False, timeout=PATIENCE) as client:
        return client.post(f"https://127.0.0.1:{port}{PREDICT}", json={"inputs": [2] * 99_999})


def test_tls_carries_both_protocols_and_nothing_in_the_clear(everything, tmp_path):
    certificates = Certificates(tmp_path)
    with command(everything, f"--ssl_config_file={certificates.config()}") as server:
        assert predicts(secure_channel(server.port, certificates))
        assert https(server.port, certificates.context()).json() == {"outputs": [4] * 99_999}
        assert server.grpc_failure("Predict", REQUEST)[0] == "UNAVAILABLE"
        with pytest.raises(OSError):
            server.fetch("/healthz")


def test_clients_are_verified_and_a_rest_port_that_is_named_stays_plain(everything, tmp_path):
    certificates, rest_port = Certificates(tmp_path), free_port()
    flags = f"--ssl_config_file={certificates.config(True)}", f"--rest_api_port={rest_port}"
    with command(everything, *flags) as server, closing(Client(rest_port)) as plain:
        assert predicts(secure_channel(server.port, certificates, certificates.client))
        assert https(server.port, certificates.context(certificates.client)).status_code == 200
        for stranger in (None, trustme.CA().issue_cert("client.invalid")):
            with pytest.raises(grpc.RpcError):
                predicts(secure_channel(server.port, certificates, stranger))
            with pytest.raises((httpx.TransportError, ssl.SSLError)):
                https(server.port, certificates.context(stranger))
        assert plain.ok("/healthz") and plain.grpc_failure("Predict", REQUEST)[0] == "UNAVAILABLE"
        assert "REST alone, without TLS" in "".join(server.log)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"server_key": "key.pem"}, "the PEM text itself"),
        ({"custom_ca": ""}, "needs a custom_ca"),
        ({"server_cert": "-----BEGIN CERTIFICATE-----"}, "Cannot use the server_key and"),
        ({"password": "hunter2"}, "Its fields are server_key"),
    ],
)
def test_a_bad_ssl_config_names_its_cause_and_quotes_no_key(tmp_path, changes, cause):
    with pytest.raises(Error, match=cause) as caught:
        read_ssl_config(Certificates(tmp_path).config(True, **changes))
    assert "BEGIN" not in str(caught.value) and "hunter2" not in str(caught.value)


def test_a_unix_socket_replaces_a_stale_one_and_is_removed(everything, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind("socket")
    with command(everything, "--grpc_socket_path=socket"):
        assert predicts(grpc.insecure_channel("unix:socket"))
        with httpx.Client(transport=httpx.HTTPTransport(uds="socket")) as client:
            assert client.get("http://localhost/readyz").status_code == 200
    assert not (tmp_path / "socket").exists()


def test_ipv4_and_ipv6_share_a_port(everything):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("This machine has no IPv6.")
    with command(everything, "--host=127.0.0.1,::1") as server:
        for host in ("127.0.0.1", "[::1]"):
            options = [("grpc.enable_http_proxy", 0)]
            assert predicts(grpc.insecure_channel(f"{host}:{server.port}", options))


@pytest.mark.parametrize("flag", ["true", "false"])
def test_cors_headers_follow_their_flag(everything, flag):
    with (
        command(everything, f"--rest_api_enable_cors_support={flag}") as server,
        httpx.Client(base_url=f"http://127.0.0.1:{server.port}", trust_env=False) as client,
    ):
        replies = [
            client.options(PREDICT, headers={"Origin": "https://page.invalid"}),
            client.options(PREDICT),
            client.post(PREDICT, json={"inputs": 2}),
            client.post(PREDICT, json={}),
        ]
    assert [reply.status_code for reply in replies] == [200, 400, 200, 400]
    allowed = {reply.headers.get("access-control-allow-origin") for reply in replies}
    assert allowed == {"*" if flag == "true" else None}
