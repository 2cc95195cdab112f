"""`trioflow serve` beside FastAPI, past its capacity, across swaps, and after deadlines."""

import json
import math
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np

import scheduler
from benchmarks.bench import Bench
from benchmarks.engines.turns import check_answer
from benchmarks.report import Cell, Figure, Table
from benchmarks.rounds import Reading, interleave
from benchmarks.serving.load import MAX_CONNECTIONS, Answer, Load, predict_request
from benchmarks.serving.servers import HOST, Server, started, trioflow, wait_until
from benchmarks.system import resident_bytes
from benchmarks.targets import TARGETS
from benchmarks.workloads import ANSWERS_FILE, INPUTS_FILE, SIGNATURE

DEFAULT = "trioflow serve"
PEERS = {f"FastAPI and ONNX Runtime, {handler} handler": handler for handler in ("plain", "async")}
FLAGS = {DEFAULT: [], "with batching": ["--enable_batching"]}
CONNECTIONS, SECONDS, MAX_ROUNDS = 16, 3, 3
DEADLINE_MS = 100  # At twice the capacity.
SWAPS = 20
SLOW_REQUESTS, SLOW_DEADLINE_MS = 200, 50
SAMPLE_SECONDS, IDLE_SHARE = 0.005, 0.1


def measure(bench: Bench) -> list[Table]:
    if not bench.picked(["trioflow"]):
        return []
    folder, minilm = bench.build("mlp", "minilm")
    rounds = min(bench.rounds, MAX_ROUNDS)
    speeds = [_speed(bench, each, rounds) for each in (folder, minilm)]
    return [
        *speeds,
        _protocols(folder, rounds),
        _overload(folder, rounds),
        _swaps(folder),
        _idle(rounds),
    ]


def _target(name: str) -> float:
    return TARGETS["serving"][name]


def _load(server: Server, folder: Path, connections: int) -> Load:
    requests = [
        predict_request({"instances": x.tolist()}) for x in np.load(folder / INPUTS_FILE).values()
    ]
    return Load(server.port, requests, connections)


def _successes(answers: Sequence[Answer], folder: Path) -> list[Answer]:
    right, successes = (
        [*np.load(folder / ANSWERS_FILE).values()],
        [a for a in answers if a.status == 200],
    )
    for request, body in {(answer.request, answer.body) for answer in successes}:
        check_answer(np.array(json.loads(body)["predictions"], np.float32), right[request])
    return successes


def _after(seconds: float) -> Callable[[], bool]:
    end = time.monotonic() + seconds
    return lambda: time.monotonic() > end


def _saturate(server: Server, folder: Path) -> Reading:
    with _load(server, folder, CONNECTIONS) as load:
        load.closed_loop(_after(SECONDS / 6))
        start = time.monotonic()
        answers = load.closed_loop(_after(SECONDS))
        seconds = time.monotonic() - start
    if len(_successes(answers, folder)) < len(answers):
        raise RuntimeError("A request failed.")
    p99 = float(np.percentile([answer.seconds for answer in answers], 99))
    return {"interval": seconds / len(answers), "p99": p99}


def _speed(bench: Bench, folder: Path, rounds: int) -> Table:
    with ExitStack() as stack:
        servers = {name: trioflow(folder, *flags) for name, flags in FLAGS.items()}
        for name, handler in PEERS.items():
            servers[name] = started(bench.peers, "-m", "benchmarks.serving.peer", folder, handler)
        turns = {n: partial(_saturate, stack.enter_context(s), folder) for n, s in servers.items()}
        results = interleave(turns, rounds)
    rows: list[list[Cell]] = []
    peer = min(PEERS, key=lambda name: results[name].best("interval", "s").value or math.inf)
    for name, result in results.items():
        interval, p99 = result.best("interval", "s"), result.best("p99", "ms")
        ratios = {
            f"{folder.name}: time a request / peer": interval.over(
                results[peer].best("interval", "s")
            ),
            "p99 / peer": p99.over(results[peer].best("p99", "ms")),
        }
        held = (r.against(_target(key) if name == DEFAULT else None) for key, r in ratios.items())
        rows.append([name, Figure(1).over(interval), p99, *held])
    header = ["server", "requests a second", "p99", "time a request / faster peer", "p99 / its"]
    return Table(f"Serving {folder.name} over REST, to {CONNECTIONS} connections", header, rows)


def _protocols(folder: Path, rounds: int) -> Table:
    """The server's own CPU time, since a gRPC client in Python is slower than the server."""
    import grpc

    from scheduler.formats.serving.messages import PredictRequest, PredictResponse
    from scheduler.formats.tensors import encode_tensor

    x = next(iter(np.load(folder / INPUTS_FILE).values()))
    [name] = scheduler.load(folder).signatures[SIGNATURE].inputs
    spec, inputs = {"name": "default"}, {name: encode_tensor(x)}
    request = PredictRequest(model_spec=spec, inputs=inputs).SerializeToString()

    def by_grpc() -> int:
        options = [("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(f"{HOST}:{server.port}", options) as channel:
            predict = channel.unary_unary("/tensorflow.serving.PredictionService/Predict")
            calls = deque(predict.future(request) for _ in range(CONNECTIONS))
            answers, is_done = [], _after(SECONDS)
            while calls:
                answers.append(calls.popleft().result())
                calls.extend([] if is_done() else [predict.future(request)])
        [y] = PredictResponse.FromString(answers[-1]).outputs.values()
        check_answer(np.float32([y.float_val]), next(iter(np.load(folder / ANSWERS_FILE).values())))
        return len(answers)

    def by_rest() -> int:
        with _load(server, folder, CONNECTIONS) as load:
            return len(_successes(load.closed_loop(_after(SECONDS)), folder))

    def turn(send: Callable[[], int]) -> Reading:
        before, calls = server.cpu_seconds(), send()
        return {"cpu": (server.cpu_seconds() - before) / calls}

    with trioflow(folder) as server:
        results = interleave(
            {"REST": partial(turn, by_rest), "gRPC": partial(turn, by_grpc)}, rounds
        )
    rest, grpcs = (result.best("cpu", "µs") for result in results.values())
    row: list[Cell] = [rest, grpcs, grpcs.over(rest).against(_target("gRPC / REST"))]
    return Table("The server's CPU time for a call of mlp", ["REST", "gRPC", "ratio"], [row])


def _overload(folder: Path, rounds: int) -> Table:
    def turn(server: Server) -> Reading:
        peak = 1 / _saturate(server, folder)["interval"]
        with _load(server, folder, MAX_CONNECTIONS) as load:
            answers = load.open_loop(2 * peak, round(2 * peak * (SECONDS + 1)))
        # Not the first second, in which the queue fills and so takes more than its share.
        start = min(answer.due for answer in answers) + 1
        answers = [answer for answer in answers if answer.due >= start]
        in_time = sum(a.seconds <= DEADLINE_MS / 1e3 for a in _successes(answers, folder))
        refusals = [answer.seconds for answer in answers if answer.status == 503]
        return {"lost": 1 - in_time / SECONDS / peak, "refusal": float(np.median(refusals or [0]))}

    with trioflow(folder, f"--rest_api_timeout_in_ms={DEADLINE_MS}") as server:
        [result] = interleave({DEFAULT: partial(turn, server)}, rounds).values()
    lost = result.best("lost", "s").over(Figure(1)).against(_target("share of peak lost"))
    header = ["server", "share of its peak not answered in time", "median time to a 503"]
    title = f"Serving mlp at twice its peak rate, with a deadline of {DEADLINE_MS} ms"
    return Table(title, header, [[DEFAULT, lost, result.best("refusal", "ms")]])


def _swaps(folder: Path) -> Table:
    def publish(number: int) -> None:
        shutil.copytree(folder, base / "draft").rename(base / str(number))

    def has_ended(number: int) -> bool:
        url = f"http://{HOST}:{server.port}/v1/models/default/versions/{number}"
        with build_opener(ProxyHandler({})).open(url) as response:
            return b'"END"' in response.read()

    def swap(number: int) -> float:
        publish(number + 1)
        wait_until(partial(has_ended, number))
        return resident_bytes(server.pid) / 2**20

    with ExitStack() as stack:
        base = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        publish(1)
        server = stack.enter_context(trioflow(base, "--file_system_poll_wait_seconds=0.1"))
        load = stack.enter_context(_load(server, folder, CONNECTIONS))
        pool = stack.enter_context(ThreadPoolExecutor(1))
        swapping = pool.submit(list, map(swap, range(1, SWAPS + 1)))
        answers, sizes = load.closed_loop(swapping.done), swapping.result()
    failures = len(answers) - len(_successes(answers, folder))
    early, late = (Figure(max(half), "MiB") for half in (sizes[: SWAPS // 2], sizes[SWAPS // 2 :]))
    row = [
        Figure(len(answers)),
        Figure(failures).against(_target("failures")),
        Figure(1e3 * max(answer.seconds for answer in answers), "ms"),
        *(early, late, late.over(early).against(TARGETS["memory"]["late / early"])),
    ]
    header = ["requests", "failed", "slowest", "memory, first half", "second half", "late / early"]
    return Table(f"{SWAPS} swaps of mlp's version under full load", header, [row])


@scheduler.function
def _endless(x: np.ndarray) -> np.ndarray:
    weights = np.eye(256, dtype=np.float32)
    return scheduler.while_loop(lambda h: h[0, 0] > 0, lambda h: h @ weights, x * weights)


def _idle(rounds: int) -> Table:
    with tempfile.TemporaryDirectory() as scratch:
        with scheduler.open_blocking_runtime() as runtime:
            runtime.save(_endless, Path(scratch, "1"), np.float32(0))
        # Looking for versions would be a millisecond's work each second.
        flags = [
            f"--rest_api_timeout_in_ms={SLOW_DEADLINE_MS}",
            "--file_system_poll_wait_seconds=0",
        ]
        with trioflow(scratch, *flags) as server:
            turns = {"REST": _expire_by_rest, "gRPC": _expire_by_grpc}
            results = interleave({name: partial(f, server) for name, f in turns.items()}, rounds)
    target = _target("idle after, ms")
    rows: list[list[Cell]] = [
        [n, r.worst("idle", "ms").against(target)] for n, r in results.items()
    ]
    title = f"{SLOW_REQUESTS} endless requests at once, with deadlines of {SLOW_DEADLINE_MS} ms"
    return Table(title, ["protocol", "from the last deadline to an idle CPU"], rows)


def _time_to_idle(server: Server, last_sent: float) -> Reading:
    last_deadline = last_sent + SLOW_DEADLINE_MS / 1e3
    idle_since, used = time.monotonic(), server.cpu_seconds()
    while time.monotonic() < idle_since + 0.3:
        if time.monotonic() > last_deadline + 10:
            raise RuntimeError("The server never became idle.")
        time.sleep(SAMPLE_SECONDS)
        before, used = used, server.cpu_seconds()
        if used - before > IDLE_SHARE * SAMPLE_SECONDS:
            idle_since = time.monotonic()
    return {"idle": idle_since - last_deadline}


def _expire_by_rest(server: Server) -> Reading:
    with Load(server.port, [predict_request({"inputs": 1})], SLOW_REQUESTS) as load:
        _time_to_idle(server, time.monotonic())  # Until it has accepted the connections.
        answers = load.open_loop(20_000, SLOW_REQUESTS)
        if {answer.status for answer in answers} != {504}:
            raise RuntimeError("A request did not expire.")
        return _time_to_idle(server, max(answer.due for answer in answers))


def _expire_by_grpc(server: Server) -> Reading:
    import grpc

    from scheduler.formats.serving.messages import PredictRequest
    from scheduler.formats.tensors import encode_tensor

    inputs = {"x": encode_tensor(np.ones((), np.float32))}
    request = PredictRequest(model_spec={"name": "default"}, inputs=inputs).SerializeToString()
    with grpc.insecure_channel(f"{HOST}:{server.port}", [("grpc.enable_http_proxy", 0)]) as channel:
        grpc.channel_ready_future(channel).result()
        predict = channel.unary_unary("/tensorflow.serving.PredictionService/Predict")
        calls = [predict.future(request, SLOW_DEADLINE_MS / 1e3) for _ in range(SLOW_REQUESTS)]
        last_sent = time.monotonic()
        if {call.code() for call in calls} != {grpc.StatusCode.DEADLINE_EXCEEDED}:
            raise RuntimeError("A request did not expire.")
        return _time_to_idle(server, last_sent)
