"""The limit on what a loop of Sends may leave waiting."""

import numpy as np
import pytest

import scheduler
from devices.dtypes import INT32, STRING
from scheduler import Code
from scheduler.runtime import pacing
from tests.graphs import Graph

SIZE = pacing.ROOM // 4


@pytest.mark.parametrize(
    "value", [np.zeros(SIZE, np.uint8), np.array(b"x" * SIZE, STRING)], ids=["numbers", "string"]
)
async def test_a_value_that_nobody_receives_counts_for_all_that_it_holds(value, monkeypatch):
    monkeypatch.setattr(pacing, "MAX_ROOM", 8 * SIZE)
    g = Graph()
    more = g.function(INT32, name="more")(lambda f, n: f.Less(n, 24))
    send = g.function(INT32, name="send")(lambda f, n: f.AddV2(n, 1, after=[f.send("k", value)]))
    async with scheduler.open_runtime(["CPU:0", "CPU:1"]) as runtime:
        with pytest.raises(scheduler.Error, match="10 values") as caught:
            await runtime.run(g.subgraph([], [g.while_(more, send, 0)]))
    assert caught.value.code is Code.RESOURCE_EXHAUSTED
