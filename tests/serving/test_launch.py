"""TensorFlow Serving's launch lines and flags, and when the ports open."""

import logging
import os
import socket
from contextlib import closing

import numpy as np
import pytest
import trio

import scheduler
from scheduler.cli.command import execute
from scheduler.formats.serving import messages
from scheduler.serving import App, Batching, manager
from tests.cli.models import finish, start_python
from tests.serving.models import (
    REGRESS,
    predict_request,
    write_everything,
    write_half_plus,
    write_warmup,
)
from tests.serving.servers import PATIENCE, Client, command, eventually, free_port, serving

LAUNCH_LINES = {
    "Docker": "--port={0} --rest_api_port={1} --model_name=model --model_base_path={base}",
    "KServe": """--model_name=model --port={0} --rest_api_port={1} --model_base_path={base}
        --rest_api_timeout_in_ms=60000""",
    "SageMaker": """--port={0} --rest_api_port={1} --model_config_file={base}/models.cfg
        --max_num_load_retries=0 --enable_batching=true
        --batching_parameters_file={base}/batching.cfg --tensorflow_intra_op_parallelism=2
        --tensorflow_inter_op_parallelism=2 --per_process_gpu_memory_fraction=0.8""",
}
# The rest of TensorFlow Serving's flags, each with its default there.
DEFAULTS = """rest_api_num_threads=8 enable_batching=false batching_parameters_file=
allow_version_labels_for_unavailable_models=false enable_per_model_batching_parameters=false
model_config_file= model_config_file_poll_wait_seconds=0 num_load_threads=0 num_unload_threads=0
max_num_load_retries=5 load_retry_interval_micros=60000000 file_system_poll_wait_seconds=1
flush_filesystem_caches=true tensorflow_session_parallelism=0 tensorflow_session_config_file=
tensorflow_intra_op_parallelism=0 tensorflow_inter_op_parallelism=0 use_alts_credentials=false
platform_config_file= per_process_gpu_memory_fraction=0.0 saved_model_tags=serve grpc_max_threads=8
enable_model_warmup=true num_request_iterations_for_warmup=0 monitoring_config_file=
remove_unused_fields_from_bundle_metagraph=true prefer_tflite_model=false num_tflite_pools=2
num_tflite_interpreters_per_pool=1 enable_signature_method_name_check=false enable_profiler=true
xla_cpu_compilation_enabled=false xla_gpu_compilation_enabled=false mixed_precision=
thread_pool_factory_config_file= skip_initialize_tpu=false enable_grpc_healthcheck_service=false
enable_serialization_as_tensor_content=false grpc_socket_path= ssl_config_file=
grpc_channel_arguments= rest_api_enable_cors_support=false""".split()


@pytest.mark.parametrize("line", LAUNCH_LINES)
def test_a_platforms_launch_line_needs_only_a_host(tmp_path, line):
    write_half_plus(tmp_path / "000123", 3)
    (tmp_path / "models.cfg").write_text(
        f"model_config_list: {{\n config: {{\n name: 'model'\n base_path: '{tmp_path}'\n"
        "model_platform: 'tensorflow'\n model_version_policy: { specific: { versions: 123 } } } }"
    )
    (tmp_path / "batching.cfg").write_text(
        "max_batch_size { value: 8 }\n batch_timeout_micros { value: 1000 }\n"
        "num_batch_threads { value: 2 }\n max_enqueued_batches { value: 100000000 }\n"
    )
    ports = free_port(), free_port()
    flags = LAUNCH_LINES[line].format(*ports, base=tmp_path).split()
    with command(*flags, "--host=127.0.0.1") as by_grpc, closing(Client(ports[1])) as by_rest:
        assert by_grpc.port == ports[0] and by_rest.states("model") == {123: "AVAILABLE"}
        answer = by_rest.ok("/v1/models/model:predict", {"instances": [1, 2, 5]})
        assert answer == {"predictions": [3.5, 4, 5.5]}
        request = predict_request(name="model", x=np.float32([[2]]))
        assert by_grpc.grpc("Predict", request).outputs["y"].float_val == [4]


@pytest.fixture
def settings_of(monkeypatch):
    """Gives the settings that a command line comes to, on a machine with four cores."""
    apps = []
    monkeypatch.setattr(App, "run", lambda app, *_, **__: apps.append(app))
    monkeypatch.setenv("TRIOFLOW_NUM_THREADS", "4")

    def parse(*flags):
        assert execute(["serve", "--model_base_path=anywhere", *flags]) == 0
        return apps.pop()._settings

    return parse


def test_every_flag_is_taken_at_its_default_and_the_log_names_the_idle_ones(settings_of, caplog):
    settings = settings_of(*(f"--{flag}" for flag in DEFAULTS))
    assert (settings.max_num_load_retries, settings.load_retry_interval) == (5, 60)
    assert (settings.batching, settings.warm_up_iterations) == (None, 1)
    assert list(settings.devices) == ["CPU:0"] and os.environ["TRIOFLOW_NUM_THREADS"] == "4"
    [line] = caplog.messages
    assert "--enable_profiler" in line and "--num_load_threads" in line
    assert "--platform_config_file" not in line and "retries" not in line
    assert settings_of("--saved_model_tags=", "--num_load_threads", "4", "--enable_profiler")


def test_flags_that_have_a_meaning_here_become_settings(settings_of):
    settings = settings_of(
        "--enable_serialization_as_tensor_content",
        "--enable_signature_method_name_check",
        "--enable_per_model_batching_parameters",
        "--num_request_iterations_for_warmup=3",
        "--load_retry_interval_micros=-1",
        "--access_log",
    )
    assert settings.tensor_content and settings.check_method_names and settings.per_model_batching
    assert (settings.warm_up_iterations, settings.load_retry_interval) == (3, 0)
    assert settings.access_log


@pytest.mark.parametrize(
    ("flags", "threads", "devices"),
    [
        ("--tensorflow_intra_op_parallelism=2", 2, 1),
        ("--tensorflow_inter_op_parallelism=3 --tensorflow_intra_op_parallelism=1", 1, 3),
        ("--tensorflow_session_parallelism=2", 2, 2),
        ("--tensorflow_session_parallelism=64", 4, 4),
        ("--tensorflow_inter_op_parallelism=-1", 4, 1),
        ("--tensorflow_inter_op_parallelism=3 --devices=CPU:0,CPU:1", 4, 2),
    ],
)
def test_thread_counts_become_native_threads_and_devices(settings_of, flags, threads, devices):
    assert len(settings_of(*flags.split()).devices) == devices
    assert os.environ["TRIOFLOW_NUM_THREADS"] == str(threads)


def test_the_version_is_printed_and_security_that_we_lack_is_refused(capfd):
    assert execute(["serve", "--version"]) == 0
    assert capfd.readouterr().out == f"trioflow {scheduler.__version__}\n"
    assert execute(["serve", "anywhere", "--use_alts_credentials"]) == 2
    assert "no ALTS" in capfd.readouterr().err


def test_tensor_content_method_names_and_warm_up_iterations(tmp_path):
    count = predict_request("count", x=np.zeros((1, 3), np.float32))
    write_warmup(write_everything(tmp_path / "1"), None, count)
    settings = {"tensor_content": True, "check_method_names": True, "warm_up_iterations": 3}
    with serving(App({"default": tmp_path}, **settings)) as server:
        assert server.call("count", [])[1]["outputs"]["n"] == 4
        y = server.grpc("Predict", predict_request("fill", size=np.int32([3]))).outputs["y"]
        assert y.tensor_content == np.ones(3, np.float32).tobytes() and not y.float_val
        body = {"signature_name": REGRESS, "examples": [{"x": 1.0}]}
        status, answer = server.rest("/v1/models/default:regress", body)
        assert status == 400 and answer["error"].endswith("Was: tensorflow/serving/predict")


def test_a_warm_up_record_of_a_type_that_cannot_be_replayed_is_an_error(tmp_path):
    log = messages.PredictionLog(session_run_log={})
    write_warmup(folder := write_half_plus(tmp_path / "model", 1), None, log)
    with pytest.raises(scheduler.Error, match=r"Record 2 of .* is a session_run_log"):
        trio.run(App({"default": folder}).serve, "127.0.0.1", [0])


def test_each_version_may_bring_its_own_batching(tmp_path):
    models = {name: write_half_plus(tmp_path / name, 1) for name in ("own", "none")}
    (models["own"] / "batching_params.pbtxt").write_text(
        "max_batch_size { value: 2 } batch_timeout_micros { value: 1000000000 }"
    )
    app = App(models, batching=Batching(), per_model_batching=True, warm_up=False)
    with serving(app) as server:
        requests = [predict_request(name=n, x=np.float32([[2]])) for n in ("own", "own", "none")]
        calls = [server.stub("Predict").future(each, timeout=PATIENCE) for each in requests]
        assert [call.result().outputs["y"].float_val for call in calls] == [[2]] * 3
        assert [server.metric("batch_rows_count", model=name) for name in models] == [1, 0]
        assert server.metric("batch_rows_sum") == 2


def test_an_empty_list_of_models_is_served_and_unloads_the_last(tmp_path, caplog):
    def configure(text):
        (tmp_path / "draft").write_text(text)
        (tmp_path / "draft").replace(tmp_path / "config")

    base = write_half_plus(tmp_path / "model", 3)
    configure("model_config_list {}")
    with serving(App(tmp_path / "config", config_poll_interval=0.01)) as server:
        assert server.ok("/readyz") and server.call("", 0)[0] == 404
        configure(f"model_config_list {{ config {{ name: 'default' base_path: '{base}' }} }}")
        eventually(lambda: server.call("", 0) == (200, {"outputs": 3}))
        configure("")
        eventually(lambda: "has no model_config_list" in caplog.text)
        assert server.call("", 0)[0] == 200
        configure("model_config_list {}")
        eventually(lambda: server.call("", 0)[0] == 404)


async def test_the_ports_stay_closed_until_every_model_has_a_version(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    (late := tmp_path / "late").mkdir()
    port = free_port()
    app = App({"early": write_half_plus(tmp_path / "early", 1), "late": late}, poll_interval=0.01)

    async def publish():
        await trio.to_thread.run_sync(eventually, lambda: "until 'late' has" in caplog.text)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        write_half_plus(tmp_path / "draft", 5).rename(late / "5")

    with trio.fail_after(PATIENCE):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(publish)
            await nursery.start(app.serve, "127.0.0.1", [port])
            with closing(Client(port)) as client:
                assert await trio.to_thread.run_sync(client.states, "late") == {5: "AVAILABLE"}
            nursery.cancel_scope.cancel()


def broken(base):
    (write_half_plus(base / "1", 1) / "saved_model.pb").write_bytes(b"broken")
    return base


def test_a_model_whose_versions_are_all_broken_ends_the_server_before_it_listens(tmp_path):
    (tmp_path / "empty").mkdir()
    bases = tmp_path / "empty", broken(tmp_path / "broken")
    configs = (f"config {{ name: '{base.name}' base_path: '{base}' }}" for base in bases)
    (tmp_path / "config").write_text(f"model_config_list {{ {' '.join(configs)} }}")
    flags = f"""--port=0 --rest_api_port=0 --model_config_file={tmp_path}/config
    --file_system_poll_wait_seconds=0.01""".split()
    status, _, log = finish(start_python("-m", "scheduler.cli", "serve", *flags))
    assert status == 1 and "Listening" not in log and "Traceback" not in log
    assert log.splitlines()[-1].startswith("trioflow: No version of 'broken' loads.")


@pytest.mark.parametrize("retries", [0, 3])
async def test_a_version_is_tried_as_often_as_is_asked(tmp_path, monkeypatch, retries):
    tries, open_version = [], manager.open_version
    monkeypatch.setattr(manager, "open_version", lambda *a: tries.append(a) or open_version(*a))
    settings = {"max_num_load_retries": retries, "load_retry_interval": 0, "poll_interval": 0.001}
    with pytest.raises(scheduler.Error, match="No version of 'm' loads"):
        await App({"m": broken(tmp_path)}, **settings).serve(ports=[0])
    assert len(tries) == 1 + retries


def test_a_copy_in_progress_at_the_start_is_waited_for(tmp_path, monkeypatch):
    whole = (write_half_plus(tmp_path / "whole", 1) / "saved_model.pb").read_bytes()
    parts, snapshot = [whole[:10], whole[:20], whole[:30], whole], manager._snapshot

    def copy_some_more(path):
        if parts:
            (path / "saved_model.pb").write_bytes(parts.pop(0))
        return snapshot(path)

    monkeypatch.setattr(manager, "_snapshot", copy_some_more)
    with serving(App({"default": broken(tmp_path / "model")}, poll_interval=0.001)) as server:
        assert server.call("", 0) == (200, {"outputs": 1})
