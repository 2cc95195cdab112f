"""Shapes and costs steer "auto", and never a result."""

import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

import scheduler
from devices import Link, Simulated
from tests.evaluator import Evaluator
from tests.graphs import CPUS
from tests.simulation import Journal, bits
from tests.strategies import examples


@given(examples(), st.sampled_from([0, 0.25, 2]), st.lists(st.sampled_from([1, 3]), min_size=3))
def test_any_graph_gives_the_evaluators_results_and_has_a_plan(example, latency, costs):
    model, evaluator = example.graph.model(), Evaluator(example.graph.definition())
    pairs = zip(CPUS, costs, strict=False)
    devices = [Simulated(name, cost=cost, link=Link(latency)) for name, cost in pairs]

    async def check():
        async with scheduler.open_runtime(devices) as runtime:
            step = await runtime.instantiate(example.step(model), placement="auto")
            state = await runtime.instantiate(model.subgraph([], example.state), placement="auto")
            with Journal():
                assert bits(await step(*example.feeds.values())) == bits(
                    example.expected(evaluator)
                )
                assert bits(await state()) == bits(evaluator.run({}, example.state))
            assert step.plan._repr_svg_().count("<rect") > 1
            assert len(str(step.plan).splitlines()) > len(step.plan.nodes)

    trio.run(check, clock=trio.testing.MockClock(autojump_threshold=0))
