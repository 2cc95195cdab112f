"""The server on a cluster."""

import os
import signal

import scheduler
from scheduler.serving import App, Endpoint
from tests.cluster.helpers import A, pid_op
from tests.serving.servers import eventually, serving


def test_a_server_that_has_lost_updates_says_that_it_is_not_ready(ray):
    calls = scheduler.Variable(0)

    @scheduler.function
    def count(x):
        with scheduler.device(A):
            calls.assign(calls.read() + x)
            return {"calls": calls.read(), "pid": pid_op(x)}

    endpoint = Endpoint(count, x=scheduler.Spec("int64", ()))
    cluster = scheduler.RayCluster({"worker": 1}, timeout=120, start_timeout=120)
    with serving(App({"default": endpoint}, cluster=cluster)) as server:
        first, second = (server.call("", 2)[1]["outputs"] for _ in range(2))
        assert (first["calls"], second["calls"], server.rest("/readyz")[0]) == (2, 4, 200)
        os.kill(second["pid"], signal.SIGKILL)
        eventually(lambda: "start afresh" in server.call("", 2)[1].get("error", ""))
        assert server.rest("/readyz")[0] == 503
        [status] = server.ok("/v1/models/default")["model_version_status"]
        assert status["status"]["error_code"] == "DATA_LOSS"
