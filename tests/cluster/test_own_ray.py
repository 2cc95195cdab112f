"""The Ray that a runtime starts when the user has none."""

import ipaddress
import re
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
