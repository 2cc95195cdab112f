"""The real stubs. TRIOFLOW_SERVING_API_PYTHON names a Python that has tensorflow-serving-api."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.serving.models import write_everything, write_warmup
from tests.serving.servers import PATIENCE, command

PYTHON = os.environ.get("TRIOFLOW_SERVING_API_PYTHON")


@pytest.mark.skipif(not PYTHON, reason="TRIOFLOW_SERVING_API_PYTHON is not set")
def test_a_client_of_tensorflow_serving_needs_no_change(tmp_path):
    warmup = write_warmup(write_everything(tmp_path / "123"))
    script = [PYTHON, Path(__file__).with_name("with_stubs.py"), warmup]
    with subprocess.Popen(
        script, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as client:
        assert client.stdout.readline() == "written\n"
        with command(tmp_path) as server:
            client.communicate(f"{server.host}:{server.port}\n", PATIENCE)
            assert client.returncode == 0
            server.wait_for_in_flight(0)
