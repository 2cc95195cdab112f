"""Hypothesis is quick and repeatable by default; `--hypothesis-profile thorough` searches."""

import signal

import pytest
import trio
from hypothesis import HealthCheck, Phase, settings

import scheduler
from tests.graphs import CPUS
from tests.simulation import no_cycle_collector

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    phases=set(Phase) - {Phase.explain},  # Which takes minutes on a graph.
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile(
    "thorough", settings.get_profile("quick"), max_examples=2000, derandomize=False, print_blob=True
)
# For tools/plant_faults.py, which asks only whether anything fails.
settings.register_profile("unshrunk", settings.get_profile("quick"), phases=[Phase.generate])
settings.load_profile("quick")

# A background job ignores SIGINT, as its children then do. Tests that press Ctrl-C would hang.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
async def runtime():
    """Three CPUs. The deadline only turns a hang into a failure."""
    with trio.fail_after(120):
        async with scheduler.open_runtime(CPUS) as runtime:
            yield runtime


@pytest.fixture
def no_collector():
    """So that only reference counts free anything."""
    with no_cycle_collector():
        yield
