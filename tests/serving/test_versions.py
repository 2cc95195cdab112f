"""New, broken and changing versions, under a server that keeps answering."""

import gc
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import trio

import scheduler
from scheduler.api.runtime import process_of
from scheduler.formats.bundle import Bundle
from scheduler.serving import App, ModelConfig, loading
from tests.graphs import Graph
from tests.serving.models import (
    ENDLESS,
    half_plus,
    predict_request,
    write_everything,
    write_graph,
    write_half_plus,
    write_warmup,
)
from tests.serving.servers import PATIENCE, eventually, post, serving


@pytest.fixture
def base(tmp_path):
    """Its version 1 answers 1 to 0, as each later one will answer its own number."""
    return write_half_plus(tmp_path / "model" / "1", 1).parent


@contextmanager
def watching(base, **settings):
    with serving(App({"default": base}, poll_interval=0.01, **settings)) as server:
        server.answer = lambda: server.call("", 0)[1].get("outputs")
        yield server


@contextmanager
def publishing(base, number):
    """A draft, which becomes the version all at once."""
    yield (draft := base / f"{number}.draft")
    draft.rename(base / str(number))


def publish(base, number):
    with publishing(base, number) as draft:
        write_half_plus(draft, number)


def failure_of(server, number):
    def find():
        statuses = server.rest(f"/v1/models/default/versions/{number}")[1]
        [status] = statuses.get("model_version_status", [{}])
        return status.get("state") == "END" and status["status"]["error_message"]

    return eventually(find)


def test_swaps_under_load_fail_no_request_and_free_the_old_versions(base):
    def rest():
        return server.answer()

    def grpc():
        return server.grpc("Predict", predict_request(x=np.float32(0))).outputs["y"].float_val[0]

    def keep_asking(ask):
        answers = []
        while not done.is_set():
            answers.append(ask())
        return [*answers, ask()]

    def models():
        return [o for o in gc.get_objects() if isinstance(o, scheduler.Model)]

    done = threading.Event()
    gc.collect()
    gc.freeze()  # Which leaves this test's objects alone to be collected and counted.
    try:
        with watching(base) as server, ThreadPoolExecutor() as pool:
            clients = [pool.submit(keep_asking, ask) for ask in (rest, grpc)]
            try:
                for number in range(2, 22):
                    publish(base, number)
                    eventually(lambda n=number: server.states()[n - 1] == "END")
            finally:
                done.set()
            for client in clients:
                assert (answers := client.result()) == sorted(answers) and answers[-1] == 21
            assert server.states() == {21: "AVAILABLE"} | dict.fromkeys(range(1, 21), "END")
            assert [model.definition.name for model in models()] == ["21"]
    finally:
        gc.unfreeze()


def test_an_old_version_drains(base):
    write_everything(base / "2")
    with watching(base) as server:
        with server.connect(post({"signature_name": "spin", "inputs": [[ENDLESS]]})):
            server.wait_for_in_flight(1)
            publish(base, 4)
            eventually(lambda: server.states() == {2: "UNLOADING", 4: "AVAILABLE"})
            assert server.answer() == 4
            assert server.metric("requests_total", method="Predict") == 1
        eventually(lambda: server.states()[2] == "END")


def test_a_slow_restore_holds_up_no_request(base, monkeypatch):
    is_restoring, may_finish, read = threading.Event(), threading.Event(), Bundle.read

    def read_slowly(*args):
        is_restoring.set()
        may_finish.wait(PATIENCE)
        return read(*args)

    with watching(base) as server:
        monkeypatch.setattr(Bundle, "read", read_slowly)
        publish(base, 2)
        assert is_restoring.wait(PATIENCE)
        assert (server.answer(), server.states()) == (1, {1: "AVAILABLE", 2: "LOADING"})
        may_finish.set()
        eventually(lambda: server.answer() == 2)


DATA = "variables/variables.data-00000-of-00001"


@pytest.mark.parametrize(
    "part, kept",
    [
        ("saved_model.pb", None),
        ("saved_model.pb", 40),
        ("variables", None),
        ("variables/variables.index", None),
        (DATA, None),
        (DATA, 2),
    ],
)
def test_a_half_copied_version_is_tried_again(base, tmp_path, part, kept):
    whole = write_half_plus(tmp_path / "whole", 2)
    with watching(base) as server:
        with publishing(base, 2) as draft:
            shutil.copytree(whole, draft)
            if kept is None:
                (draft / part).rename(tmp_path / "not yet")
            else:
                (draft / part).write_bytes((whole / part).read_bytes()[:kept])
        assert tmp_path.name not in failure_of(server, 2)
        assert server.answer() == 1 and server.ok("/readyz")
        shutil.copytree(whole, base / "2", dirs_exist_ok=True)
        eventually(lambda: server.states() == {1: "END", 2: "AVAILABLE"})
        assert server.answer() == 2


def test_a_passing_fault_is_tried_again_with_no_change_to_the_files(base, monkeypatch):
    def no_memory(*args, **kwargs):
        raise MemoryError

    with watching(base) as server:
        with monkeypatch.context() as patch:
            patch.setattr(loading, "load", no_memory)
            publish(base, 2)
            assert "MemoryError" in failure_of(server, 2)
        eventually(lambda: server.answer() == 2)


def test_rollbacks_changed_files_and_a_folder_that_vanishes(base, tmp_path, caplog):
    publish(base, 2)
    (base / "3").mkdir()
    (base / "4").touch()
    with watching(base) as server:
        assert server.answer() == 2
        (base / "2").rename(tmp_path / "withdrawn")
        eventually(lambda: server.answer() == 1)
        shutil.copytree(write_half_plus(tmp_path / "7", 7), base / "1", dirs_exist_ok=True)
        eventually(lambda: server.answer() == 7)
        base.rename(tmp_path / "gone")
        eventually(lambda: "Still watching" in caplog.text)
        assert server.answer() == 7


def test_a_model_that_is_added_later_is_not_ready_until_it_has_a_version(tmp_path):
    (config := tmp_path / "config").write_text("model_config_list {}")
    with serving(App(config, poll_interval=0.01, config_poll_interval=0.01)) as server:
        model = f"config {{ name: 'default' base_path: '{tmp_path}' }}"
        config.write_text(f"model_config_list {{ {model} }}")
        eventually(lambda: server.rest("/readyz")[0] == 503)
        assert server.ok("/healthz") and server.call("", 0)[0] == 404
        health = server.grpc("Check", b"")
        assert health.status == health.NOT_SERVING
        publish(tmp_path, 5)
        eventually(lambda: server.rest("/readyz")[0] == 200)


def test_the_latest_few(base):
    publish(base, 2)
    with watching(ModelConfig(base, latest=2)) as server:
        publish(base, 10)
        eventually(lambda: server.states() == {1: "END", 2: "AVAILABLE", 10: "AVAILABLE"})


def test_a_signature_that_cannot_run_fails_alone_unless_it_ran_before(base):
    def publish_with(number, op):
        half_plus(g := Graph())
        x = g.placeholder("other")
        g.signature("other", {"x": x}, {"y": g.op(op, x)})
        with publishing(base, number) as draft:
            write_graph(draft, g, b=np.float32(number))

    with watching(base) as server:
        publish_with(2, "Unheard")
        eventually(lambda: server.answer() == 2)
        status, answer = server.call("other", 1)
        assert status == 404 and "Unheard" in answer["error"]
        publish_with(3, "Neg")
        eventually(lambda: server.answer() == 3)
        publish_with(4, "Unheard")
        assert "Unheard" in failure_of(server, 4)
        assert server.call("other", 1) == (200, {"outputs": -1})


def test_warm_up_records_run_first_and_a_bad_one_stops_the_version(base):
    count = predict_request("count", name="any name", x=np.zeros((1, 3), np.float32))
    with watching(base) as server:
        with publishing(base, 2) as draft:
            write_warmup(write_everything(draft), count, count)
        eventually(lambda: server.states()[1] == "END")
        assert server.call("count", [])[1]["outputs"]["n"] == 3
        with publishing(base, 3) as draft:
            write_warmup(write_half_plus(draft, 3), predict_request(z=1))
        assert "Warm-up request 1 failed" in failure_of(server, 3)
        with publishing(base, 4) as draft:
            path = write_warmup(write_half_plus(draft, 4), predict_request(x=np.float32(1)))
            path.write_bytes(path.read_bytes()[:-1])
        assert "checksum" in failure_of(server, 4)
        assert server.states()[2] == "AVAILABLE"


@pytest.mark.parametrize("is_compiling", [False, True])
def test_an_endless_synthetic_call_is_tried_again_only_after_compiling(
    base, is_compiling, monkeypatch
):
    tries, compiled = [], threading.Event()

    async def endless(version):
        tries.append(version)
        background = process_of(version.runtime).background
        if is_compiling and len(tries) == 1:
            endless.job = background.start(compiled.wait)
        elif len(tries) == 2:
            compiled.set()
            with trio.CancelScope(shield=True):
                await endless.job.wait()
        await trio.sleep_forever()

    monkeypatch.setattr(loading, "SYNTHETIC_CALL_SECONDS", 0.01)
    monkeypatch.setattr(loading, "_call_with_zeros", endless)
    with watching(base) as server:
        assert server.answer() == 1
    assert len(tries) == (3 if is_compiling else 1)


def test_made_up_warm_up_calls_leave_state_alone(everything, monkeypatch):
    called, run = [], loading.Version.run
    monkeypatch.setattr(loading.Version, "run", lambda *args: called.append(args[1]) or run(*args))
    with watching(everything) as server:
        assert "serving_default" in called and "count" not in called
        assert server.call("count", [])[1]["outputs"]["n"] == 1
