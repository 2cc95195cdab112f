"""The Ray that a runtime starts when the user has none."""

import ipaddress
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.cluster.helpers import PATIENCE, require_loopback_only

ROOT = Path(__file__).parents[2]

AFTERWARDS = """
import ray, psutil
assert not ray.is_initialized()
_, alive = psutil.wait_procs(psutil.Process().children(recursive=True), timeout=60)
assert not alive, alive
"""


def test_the_manuals_examples_run_and_leave_no_process():
    require_loopback_only()
    pytest.importorskip("ray")
    manual = (ROOT / "docs" / "clusters.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    script = "\n".join([*examples, AFTERWARDS])
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=2 * PATIENCE)


INTERRUPTED = """
import asyncio, signal
import numpy as np
import scheduler

async def main():
    async with scheduler.open_runtime(cluster=scheduler.RayCluster({"worker": 1})) as runtime:
        endless = scheduler.function(lambda x: scheduler.while_loop(lambda x: x < 2, np.sin, x))
        await runtime.on("/job:worker").run(endless, np.float32(2))
        asyncio.get_running_loop().call_later(0.1, signal.raise_signal, signal.SIGINT)
        await runtime.on("/job:worker").run(endless, np.float32(1))

asyncio.run(main())
"""


def test_ctrl_c_ends_the_program_as_it_does_any_other():
    require_loopback_only()
    pytest.importorskip("ray")
    command = [sys.executable, "-c", INTERRUPTED]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert ended.returncode == -signal.SIGINT
    assert ended.stderr.endswith("KeyboardInterrupt\n")


HOOKS = """
import sys
import ray
rays = sys.excepthook
import scheduler.cluster.session
assert sys.excepthook is rays

cluster = scheduler.RayCluster({"worker": 1})
with scheduler.open_blocking_runtime(cluster=cluster):
    with scheduler.open_blocking_runtime(cluster=cluster):
        pass
    assert sys.excepthook is not rays
assert sys.excepthook is rays

with scheduler.open_blocking_runtime(cluster=cluster):
    sys.excepthook = print
assert sys.excepthook is print
"""


def test_the_hook_for_uncaught_exceptions_is_wrapped_only_while_a_cluster_is_open():
    require_loopback_only()
    pytest.importorskip("ray")
    subprocess.run([sys.executable, "-c", HOOKS], cwd=ROOT, check=True, timeout=2 * PATIENCE)


UNDER_UV = """
import numpy as np, ray, scheduler
from ray._private.runtime_env.uv_runtime_env_hook import hook
assert "working_dir" in hook({}), "Ray does not take the parent process for uv."

with scheduler.open_blocking_runtime(cluster=scheduler.RayCluster({"worker": 1})) as runtime:
    assert not ray.get_runtime_context().runtime_env
    assert runtime.on("/job:worker").run(scheduler.function(lambda x: -x), np.float32(2)) == -2
"""


def test_under_uv_nothing_is_uploaded_and_workers_start_without_it(tmp_path):
    require_loopback_only()
    pytest.importorskip("ray")
    # Ray knows uv by an ancestor's command line, so a shell named uv runs a script named run.
    (tmp_path / "run").write_text(f"{shlex.join([sys.executable, '-c', UNDER_UV])} || exit 1")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT)}}
    subprocess.run(["uv", "run"], executable="/bin/sh", check=True, timeout=2 * PATIENCE, **options)


def test_it_listens_on_loopback_only_and_has_no_api_server(shared):
    import psutil

    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    listening = [c.laddr.ip for c in psutil.net_connections("tcp") if c.status == "LISTEN"]
    assert listening
    for address in listening:
        assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    for process in processes:
        with suppress(psutil.Error):
            assert not any(word.endswith("dashboard.py") for word in process.cmdline())
