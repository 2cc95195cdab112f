"""What a process loads, starts and leaves behind, with default settings."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import scheduler
from devices.cores import usable_cores
from tests.native.lowered import floats

PRELUDE = """
import os, sys, threading, time
import numpy as np, scheduler, trio
threads = lambda: len(os.listdir("/proc/self/task"))
square = scheduler.function(lambda a: np.tanh(a @ a).sum(0))
large = np.random.default_rng(0).standard_normal((300, 300), np.float32)
"""


def output_of(script, **variables):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    environment = os.environ | variables
    ran = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.strip()


@pytest.mark.parametrize(("jit", "argument"), [(False, "large"), (True, "large[:4, :4]")])
def test_numpy_alone_loads_no_llvm_and_starts_no_thread(jit, argument):
    script = f"""
        async def main():
            square.select([{argument}], {{}})  # Tracing takes a thread.
            threading.Thread.start = None
            async with scheduler.open_runtime() as runtime:
                before, call = threads(), await runtime.instantiate(square, jit={jit})
                for _ in range(20):
                    await call({argument})
                print("llvmlite" in sys.modules, threads() - before, len(call.fallbacks))
        trio.run(main)
    """
    assert output_of(script) == f"False 0 {3 * jit}"


def test_threads_follow_the_setting_change_no_bit_and_end_with_the_runtime():
    script = """
        async def main():
            for _ in range(2):
                before = threads()
                async with scheduler.open_runtime() as runtime:
                    result = await runtime.run(square, large)
                    await trio.sleep(0.1)
                    during = threads() - before
                await trio.sleep(0.1)
                print(during, threads() - before, end=" ")
            print("numba" in sys.modules, result.tobytes().hex())
        trio.run(main)
    """
    one, five = (output_of(script, TRIOFLOW_NUM_THREADS=count).split() for count in "15")
    assert one[:-1] == ["0", "0", "0", "0", "False"]
    assert five == ["4", "0", "4", "0", "False", one[-1]]


@pytest.mark.parametrize("delay", [0, 1.5])
def test_a_runtime_that_closes_while_it_compiles_leaves_no_thread(delay, tmp_path):
    script = f"""
        class SlowDisk:
            def find_spec(self, name, *_):
                time.sleep({delay} * (name == "llvmlite"))
        sys.meta_path.insert(0, SlowDisk())
        async def main():
            async with scheduler.open_runtime() as runtime:
                background = scheduler.api.runtime.process_of(runtime).background
                while not background.jobs_ended and background.is_idle:
                    with trio.move_on_after(0.02):
                        await runtime.run(square, large)
            print(threading.active_count())
        trio.run(main)
    """
    assert output_of(script, TRIOFLOW_CACHE=str(tmp_path)) == "1"


@pytest.mark.parametrize("delay", [0, 0.02, 0.06, 0.15])
def test_a_child_that_is_forked_during_the_first_compile_can_compile(delay, tmp_path):
    script = f"""
        def run():
            with scheduler.open_blocking_runtime() as runtime:
                return runtime.run(square, large)
        square.select((large,), {{}})
        (thread := threading.Thread(target=run)).start()
        time.sleep({delay})
        if not (child := os.fork()):
            os._exit(not np.allclose(run(), square(large), atol=1e-2))
        print(os.waitpid(child, 0)[1])
    """
    assert output_of(script, TRIOFLOW_CACHE=str(tmp_path)) == "0"


@pytest.mark.parametrize("module", ["llvmlite", "scheduler.compiler.native.workers"])
def test_a_fork_lets_an_import_end_although_it_compiles(module, tmp_path):
    script = f"""
        import signal
        signal.alarm(50)
        sys.unraisablehook = print
        is_importing = threading.Event()
        class SlowDisk:
            def find_spec(self, name, *_):
                if name == {module!r}:
                    is_importing.set()
                    time.sleep(0.1)
        sys.meta_path.insert(0, SlowDisk())
        def run():
            with scheduler.open_blocking_runtime() as runtime:
                return runtime.run(square, large)
        threading.Thread(target=run).start()
        is_importing.wait()
        if not (child := os.fork()):
            signal.alarm(50)
            os._exit(not np.allclose(run(), square(large), atol=1e-2))
        print(os.waitpid(child, 0)[1])
    """
    assert output_of(script, TRIOFLOW_CACHE=str(tmp_path)) == "0"


def test_without_llvm_numpy_runs_and_the_fallbacks_say_why():
    script = """
        sys.modules["llvmlite"] = None
        with scheduler.open_blocking_runtime() as runtime:
            call = runtime.instantiate(square)
            print(np.array_equal(call(large), square(large)), *{f.reason for f in call.fallbacks})
    """
    assert output_of(script).startswith("True It could not be compiled: ModuleNotFoundError")


async def test_fallbacks_are_those_of_the_last_call(runtime):
    def branches(x):
        y = np.tanh(x @ x.T)
        return scheduler.cond(x[0, 0] > 0, lambda: np.arctan(y), lambda: np.sin(y @ y))

    call = await runtime.instantiate(scheduler.function(branches))
    assert call.fallbacks == []
    for sign, size in (1, 200), (-1, 200), (-1, 3), (1, 200):
        await call(sign * abs(floats(size, 100)))
        ops = {fallback.op for fallback in call.fallbacks}
        assert ("Atan" in ops, "MatMul" in ops) == (sign > 0, size == 3)


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/pod/app", {"pod/cpu.max": "50000 100000", "pod/app/cpu.max": "max 100000"}, 1),
        ("0::/hidden/from/the/container", {"cpu.max": "300000 100000"}, 3),
        (
            "5:memory:/a\n4:cpu,cpuacct:/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_containers_quota_counts(groups, files, cores, tmp_path, monkeypatch):
    monkeypatch.delenv("TRIOFLOW_NUM_THREADS", raising=False)
    monkeypatch.setattr("devices.cores.visible_cores", lambda: 64)
    paths = {"proc/self/cgroup": groups} | {
        f"sys/fs/cgroup/{name}": text for name, text in files.items()
    }
    for name, text in paths.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize("given", ["0", "-2", "two", "1.5", "99999"])
async def test_a_bad_number_of_threads_is_refused(given, monkeypatch):
    monkeypatch.setenv("TRIOFLOW_NUM_THREADS", given)
    with pytest.raises(scheduler.Error, match=f"TRIOFLOW_NUM_THREADS must be .* not '{given}'"):
        async with scheduler.open_runtime():
            pass
