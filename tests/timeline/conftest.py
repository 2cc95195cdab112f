import pytest

import scheduler
from devices import Cpu, Simulated
from tests.graphs import CPUS

DEVICES = {
    "plain": lambda: CPUS,
    "threaded": lambda: [Cpu(name, threaded=True) for name in CPUS],
    "simulated": lambda: [Simulated(name) for name in CPUS],
}


@pytest.fixture(params=DEVICES)
async def any_runtime(request):
    async with scheduler.open_runtime(DEVICES[request.param]()) as runtime:
        yield runtime
