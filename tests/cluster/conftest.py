"""One Ray for all these tests, and one runtime with two workers for those that harm neither."""

import os
import warnings
from functools import partial
from pathlib import Path

import pytest

import scheduler
from scheduler.runtime.trio_thread import TrioThread
from tests.cluster.helpers import require_loopback_only

FAKE_CUPY = """
from tests.gpu.fake_cupy import Machine, installed
(forever := installed(Machine())).__enter__()
import sys; sys.modules["cupy"].forever = forever
"""


@pytest.fixture(scope="package")
def ray(tmp_path_factory):
    """As a user might have started it, with a GPU that is fake and a resource of their own."""
    require_loopback_only()
    ray = pytest.importorskip("ray")
    from scheduler.cluster.session import local_ray

    fakes = tmp_path_factory.mktemp("fakes")
    (fakes / "cupy.py").write_text(FAKE_CUPY)
    paths = [str(Path(__file__).parents[2]), str(fakes)]
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Ray leaves files for the collector to close.
        patch.setenv("PYTHONPATH", os.pathsep.join(paths))
        patch.setenv("RAY_worker_niceness", "0")  # Or whatever else is running would starve them.
        with local_ray(num_cpus=2, num_gpus=1, resources={"ssd": 1}, log_to_driver=False):
            yield ray


@pytest.fixture(scope="package")
def shared(ray):
    cluster = scheduler.RayCluster({"worker": 2}, timeout=120, start_timeout=120)
    thread = TrioThread(partial(scheduler.open_runtime, cluster=cluster))
    try:
        thread.opened.result()
        yield thread
    finally:
        thread.stop().result()
