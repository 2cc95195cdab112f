"""`trioflow serve`, and each of its flags."""

import resource
import signal
import socket
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import scheduler
from scheduler.cli.command import execute
from scheduler.compiler.native.codegen import accounting
from tests.cli.models import finish, start_python
from tests.serving.models import ENDLESS, predict_request, write_half_plus
from tests.serving.servers import PATIENCE, Client, command, eventually, free_port, post

SPIN = {"signature_name": "spin", "inputs": [[ENDLESS]]}


def test_one_model_with_its_name_ports_timeout_and_batching(everything, tmp_path):
    parameters, monitoring = tmp_path / "batching", tmp_path / "monitoring"
    parameters.write_text(
        "max_batch_size { value: 2 } batch_timeout_micros { value: 1000000000 }\n"
        "num_batch_threads { value: 1 } enable_large_batch_splitting { value: true }"
    )
    monitoring.write_text('prometheus_config { enable: true, path: "/figures" }')
    port = free_port()
    flags = f"""--model_name=m --model_base_path={everything} --rest_api_port {port}
    --rest_api_timeout_in_ms=50 --enable_batching=true --batching_parameters_file={parameters}
    --monitoring_config_file={monitoring} --num_load_threads=4
    --enable_model_warmup=false --saved_model_tags=serve --devices=CPU:0,CPU:1
    --placement=auto --host=127.0.0.2""".split()
    with command(*flags, host="127.0.0.2") as first, closing(Client(port, "127.0.0.2")) as second:
        request = predict_request(name="m", x=np.float32([[2]]))
        calls = [c.stub("Predict").future(request, timeout=PATIENCE) for c in (first, second)]
        assert [call.result().outputs["y"].float_val for call in calls] == [[4], [4]]
        assert b'trioflow_batch_rows_count{model="m"} 1.0' in first.fetch("/figures")[2]
        for client in (first, second):
            assert client.rest("/v1/models/m:predict", SPIN)[0] == 504
        assert (first.fetch("/figures")[0], first.fetch("/metrics")[0]) == (200, 404)
        log = "".join(first.log)
        assert f"127.0.0.2:{port}" in log and "only this machine" in log
        assert "--num_load_threads" in log and "enable_large_batch_splitting" in log
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))


def test_a_config_file_with_policies_and_labels_that_is_read_again(tmp_path):
    def configure(stable, *names):
        policies = {
            "all": "model_version_policy: { all: {} }",
            "some": "model_version_policy { specific { versions: 1 versions: 2 } }\n"
            f"version_labels {{ key: 'stable' value: {stable} }}",
            "one": "",
        }
        configs = (
            f"config {{ name: '{name}' # A comment.\n base_path: '{tmp_path}'\n"
            f"model_platform: 'tensorflow' {policies[name]} }}"
            for name in names
        )
        text = f"model_config_list {{ {' '.join(configs)} }}"
        (tmp_path / "draft").write_text(text, "utf-8-sig", newline="\r\n")
        (tmp_path / "draft").replace(tmp_path / "config")

    def answer(model):
        return server.rest(f"/v1/models/{model}:predict", {"inputs": 0})[1].get("outputs")

    for number in (1, 2, 3):
        write_half_plus(tmp_path / f"000{number}", number)
    configure(1, "all", "some")
    flags = ["--file_system_poll_wait_seconds=0.01", "--model_config_file_poll_wait_seconds=0.01"]
    with command("--model_config_file", tmp_path / "config", *flags) as server:
        assert [*map(answer, ["all", "all/versions/2", "some", "some/labels/stable"])] == [
            3,
            2,
            2,
            1,
        ]
        assert server.states("some/labels/stable") == {1: "AVAILABLE"}
        request = predict_request(name="some", x=np.float32(0))
        request.model_spec.version_label = "stable"
        assert server.grpc("Predict", request).model_spec.version.value == 1
        write_half_plus(tmp_path / "4", 4)
        eventually(lambda: answer("all") == 4)
        configure(2, "some", "one")
        eventually(lambda: [*map(answer, ["some/labels/stable", "one", "all"])] == [2, 4, None])
        assert server.states("one") == {4: "AVAILABLE"}
        (tmp_path / "config").write_text("model_config_list {")
        eventually(lambda: "not applied" in "".join(server.log))
        assert answer("one") == 4


@pytest.mark.parametrize(("flags", "is_native"), [([], True), (["--jit=false"], False)])
def test_native_code_is_the_default(flags, is_native, tmp_path, monkeypatch):
    monkeypatch.setenv("TRIOFLOW_CACHE", str(tmp_path))
    with command(*flags, Path(__file__).parents[2] / "examples/digits") as server:
        status, _ = server.call("", np.zeros((2000, 8, 8)).tolist())
        assert status == 200
    compiled = list(tmp_path.glob("kernels/*"))
    assert (len(compiled) > len(accounting.write_functions())) == is_native


def test_precision(tmp_path):
    rng = np.random.default_rng(0)
    w, x = (rng.normal(size=(rows, 256)).astype(np.float32) for rows in (256, 3))
    with scheduler.open_blocking_runtime() as runtime:
        runtime.save(scheduler.function(lambda x: x @ w), tmp_path / "dense", x)
    with command("--precision=int8", tmp_path / "dense") as server:
        status, answer = server.call("", x.tolist())
    assert status == 200
    assert 1e-4 < np.linalg.norm(answer["outputs"] - x @ w) / np.linalg.norm(x @ w) < 0.03


def test_one_saved_model_and_a_sigterm_during_a_batch(tmp_path):
    (tmp_path / "batching").write_text("batch_timeout_micros { value: 1000000 }")
    flags = ["--jit", "--batching_parameters_file", tmp_path / "batching", "--enable_batching"]
    with command(
        *flags, write_half_plus(tmp_path / "model", 3), "--max_queued_requests=0"
    ) as server:
        assert server.states() == {1: "AVAILABLE"}
        assert server.call("", [1, 2, 5]) == (200, {"outputs": [3.5, 4, 5.5]})
        call = server.call_soon("", [[2]])
        eventually(lambda: call.done() or server.metric("requests_in_flight"))
        server.process.terminate()
        assert call.result() == (200, {"outputs": [[4]]})
        assert server.process.wait(PATIENCE) == 0


def test_an_endless_request_does_not_keep_the_server_from_stopping(everything):
    flags = "--rest_api_timeout_in_ms=0 --shutdown_timeout_in_ms=50 --enable_model_warmup=0"
    with command(everything, *flags.split()) as server, server.connect(post(SPIN)):
        server.wait_for_in_flight(1)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE) == 0


def test_running_out_of_files_ends_nothing(tmp_path):
    with command(write_half_plus(tmp_path / "1", 3).parent) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (32, 32))
        connections = [server.connect() for _ in range(40)]
        eventually(lambda: "Too many open files" in "".join(server.log))
        for connection in connections:
            connection.close()
        assert server.call("", 2) == (200, {"outputs": 4})


def test_the_default_ports_and_host(monkeypatch):
    given = []
    monkeypatch.setattr("scheduler.serving.App.run", lambda _, *address: given.append(address))
    assert execute(["serve", "--enable_batching=false", "--jit=0", "anywhere"]) == 0
    assert given == [("127.0.0.1", [8500, 8501])]


def config(text):
    return f"model_config_list {{ config {{ name: 'a' base_path: 'b' {text} }} }}"


@pytest.mark.parametrize(
    "arguments, text, cause",
    [
        ("", "", "Give MODEL"),
        ("model --model_base_path=model", "", "Give MODEL, or else"),
        ("missing", "", "No such file or directory"),
        ("file", "", "is empty"),
        ("gs://bucket/model", "", "read from folders"),
        (". --file_system_poll_wait_seconds=0", "", "There is no version to serve"),
        ("model --devices=TPU:0", "", "TPU:0"),
        ("model --saved_model_tags=train", "", "no meta graph with the tags"),
        ("model --rest_api_timeout_in_ms=nan", "", "rest_timeout must be"),
        ("model --enable_batching=maybe", "", "not a valid boolean"),
        ("model --ssl_config_file=file", "", "needs a server_key"),
        ("model --ssl_config=file", "", "No such option"),
        ("model --port={taken}", "", "already in use"),
        ("model --batching_parameters_file=file", "", "needs --enable_batching"),
        ("model --enable_batching --batching_parameters_file=file", "max_batch_size {}", "least 1"),
        ("--model_config_file=missing", "", "'/"),
        ("--model_config_file=file", "", "no model_config_list"),
        ("--model_config_file=file", "\nmodel_config_lust {}", "line 2"),
        ("--model_config_file=file", config("} config {"), "needs a name"),
        ("--model_config_file=file", config("} config { name: 'a' base_path: 'b'"), "twice"),
        ("--model_config_file=file", config("model_platform: 'torch'"), "'torch'"),
        ("--model_config_file=file", config("model_version_policy { specific {} }"), "lists none"),
    ],
)
def test_mistakes_get_one_line(tmp_path, monkeypatch, capfd, arguments, text, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", {})
    for process_wide in ("gc.freeze", "scheduler.serving.app._let_blas_sleep_sooner"):
        monkeypatch.setattr(process_wide, lambda: None)
    write_half_plus(tmp_path / "model", 1)
    (tmp_path / "file").write_text(text)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = arguments.format(taken=taken.getsockname()[1]).split()
        assert execute(["serve", "--port=0", "--rest_api_port=0", *words]) in (1, 2)
    [line] = capfd.readouterr().err.splitlines()
    assert line.startswith("trioflow: ") and cause in line


def test_only_serving_needs_the_extra():
    script = """if True:
        import sys
        from scheduler.cli.command import execute
        sys.modules["httptools"] = None
        assert execute(["serve", "--help"]) == 0
        assert not any("serving" in name for name in sys.modules)
        execute(["serve", "model"])
    """
    status, out, err = finish(start_python("-c", script))
    assert status == 0 and "--model_base_path" in out
    assert err.endswith("""'httptools'. Install it with: pip install ".[serve]"\n""")
