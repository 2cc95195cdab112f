"""Run a region by default: find the plan for a call's shapes, bind it, and go through its stages.

A plan serves all the shapes that its guards admit. A new shape costs only a *binding*: the plan's
table, with that call's sizes in it. The native compiler is imported only when a plan is needed.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from devices.device_set import DeviceSet
from devices.kernels import Waits
from devices.names import DeviceSpec
from devices.shapes import max_tensor_bytes
from devices.weights import Weight, as_weight
from scheduler.background import Background, Job, holding_off_forks
from scheduler.compiler.call_shapes import CallShapes, may_steer
from scheduler.compiler.churn import Churn
from scheduler.compiler.fallbacks import fallbacks_of
from scheduler.graph.graph import Graph, reachable
from scheduler.graph.nodes import Output
from scheduler.ops.protocol import Await, RunContext
from scheduler.passes.weights import weights_in

if TYPE_CHECKING:
    from scheduler.compiler.native.codegen.target import Target
    from scheduler.compiler.native.plans import StagePlan
    from scheduler.compiler.native.program import Binding, Scratch

MAX_PLANS = 32
MAX_BINDINGS = 512
MAX_BOUND_BYTES = 16 << 20
# Up to these, the work takes a few milliseconds, and is done without a thread.
MAX_NODES_ON_THE_LOOP = 100
MAX_BYTES_ON_THE_LOOP = 1 << 20
MAX_ELEMENTS_ON_THE_LOOP = 1 << 20

shape_of = attrgetter("shape")


class NativeRegion:
    """One region's code, which all runs share."""

    def __init__(self, graph: Graph, setting: "Setting") -> None:
        self._setting = setting
        is_repeated = any(graph[name].attrs.get("repeated") for name in graph.parameters)
        self._first = Stage(graph, setting, is_small=False if is_repeated else None)

    def run(self, run: RunContext, args: Sequence[Any]) -> Waits[Sequence[Any] | None]:
        """The results, or None if it is for the plain code to find them or the error."""
        stage: Stage | None = self._first
        values: Sequence[Any] = self._first.with_weights(args)
        while stage:
            plan, binding = stage.bound(values) or (yield from stage.bind(run, values))
            if plan.fallbacks.items:
                run.fallbacks[plan.fallbacks] = None
            if program := plan.program:
                if binding.largest_tensor_bytes > max_tensor_bytes.get():
                    self._give_up(run, "It makes too large a tensor.")
                    return None
                while (forms := program.forms(values)) is None:
                    run.end_speculation()
                    yield from stage.pack(plan, values, args)
                results = yield from program.run(run, binding, values, forms, self.scratch)
                if results is None:
                    self._give_up(run, "A check failed in native code.")
                    return None
                values = [*values, *results]
            if plan.numpy:
                values = yield from plan.numpy(run, *values)
            else:
                values = plan.pick(values)
            stage = plan.rest
        return values

    def whole_binding(self, args: Sequence[Any]) -> "tuple[StagePlan, Any] | None":
        """The plan and the binding for all calls of these shapes, if they are all native code."""
        bound = self._first.bindings.get(self._first.key(args))
        is_whole = bound and not (bound[0].numpy or bound[0].rest or self._first.steering)
        return bound if is_whole else None

    @property
    def generation(self) -> int:
        """How often its bindings have been dropped."""
        return self._first.generation

    @property
    def scratch(self) -> "Scratch":
        return self._setting.scratch

    def _give_up(self, run: RunContext, reason: str) -> None:
        run.end_speculation()  # Its limit on tensors is lower, and the plain code rounds otherwise.
        run.fallbacks[fallbacks_of(self._first.graph.nodes, lambda _: reason)] = None

    @property
    def plans(self) -> Iterator["StagePlan"]:
        stages = [self._first]
        for stage in stages:  # The list grows as the loop goes.
            yield from filter(None, (stage.plain, *stage.plans))
            stages += (plan.rest for plan in stage.plans if plan.rest)


class Setting:
    """Where a region runs. Tests plan for other CPUs than this one, and however little it gains."""

    target: "Target | None" = None
    however_small = False

    def __init__(
        self, device: DeviceSpec, devices: DeviceSet, background: Background, is_int8: bool = False
    ) -> None:
        self.device, self.devices, self.background = device, devices, background
        self.is_int8 = is_int8

    def region(self, graph: Graph) -> NativeRegion:
        return NativeRegion(graph, self)

    @cached_property
    def scratch(self) -> "Scratch":
        from scheduler.compiler.native.program import Scratch

        return self.background.resource(Scratch.open)


class Stage:
    """A pure graph, with its plans and its latest bindings. Any thread may use it."""

    def __init__(self, graph: Graph, setting: Setting, is_small: bool | None = None) -> None:
        self.graph, self.setting = graph, setting
        self.is_small = is_small  # Whether its region is, once the first stage has found that out.
        self.weights = weights_in(graph)
        parameters = enumerate(map(Output, graph.parameters))
        self.weight_positions = [n for n, value in parameters if value in self.weights]
        self.plans: list[StagePlan] = []
        self.bindings: dict[Hashable, tuple[StagePlan, Any]] = {}
        self._bound_bytes = self.generation = 0
        self.steering: frozenset[int] = frozenset()
        self.plain: StagePlan | None = None  # For the calls that are not worth a binding.
        self._job: Job[Any] | None = None

    def with_weights(self, args: Sequence[Any]) -> list[Any]:
        """Wrap each steady array in a `Weight`. Whoever uses those must hold `args` meanwhile."""
        values = list(args)
        for position in self.weight_positions:
            if type(value := values[position]) is not Weight:
                array = np.asarray(value, order="C")
                values[position] = as_weight(array) if array is value else Weight(array)
        return values

    def key(self, args: Sequence[Any]) -> Hashable:
        shapes = tuple(map(shape_of, args))
        if not self.steering:
            return shapes
        return shapes, *[(n, may_steer(args[n]) and args[n].tobytes()) for n in self.steering]

    def signature(self, call: CallShapes) -> Hashable:
        """What a plan takes for granted, with no guard."""
        return *map(len, call.shapes), *[call.shapes[n] for n in self.weight_positions]

    def bound(self, args: Sequence[Any]) -> "tuple[StagePlan, Any] | None":
        """The plan and the binding for a call, if they are at hand."""
        if self.plain and self._churn.never_binds(args):
            return self.plain, None
        return self.bindings.get(self.key(args))

    @cached_property
    def _churn(self) -> Churn:
        return Churn(self.graph)

    def _plan_plainly(self) -> None:
        from scheduler.compiler.native import plans

        self.plain = self.plain or plans.plan_without_program(self)

    def bind(self, run: RunContext, args: Sequence[Any]) -> Waits[tuple["StagePlan", Any]]:
        is_worth_it = self.setting.however_small or self._churn.is_worth_binding(
            args, self.key(args), len(self.bindings)
        )
        if not is_worth_it:
            while not self.plain:
                run.end_speculation()
                yield from self._off_the_loop(self._plan_plainly)
            return self.plain, None
        call = CallShapes.of(args)
        while not (found := self._find(call)):
            run.end_speculation()
            if not self._plan_if_small(call):
                yield from self._off_the_loop(partial(self._plan, call))
        plan, sizes = found
        binding = None
        if program := plan.program:
            if program.is_shared:
                self.setting.background.resource(_workers)
            if program.elements_computed(sizes) <= MAX_ELEMENTS_ON_THE_LOOP:
                binding = program.bind(sizes)
            else:
                job = self.setting.background.start(partial(program.bind, sizes))
                yield Await(job.wait)
                binding = job.result()
        self._keep(self.key(args), plan, binding)
        return plan, binding

    def pack(self, plan: "StagePlan", args: Sequence[Any], originals: Any) -> Waits[None]:
        """Pack a plan's weights. The job holds the `originals`, which a weight may only borrow."""
        from scheduler.compiler.native.packing import pack_all

        assert plan.program is not None
        wanted = plan.program.wanted(args)
        if sum(weight.nbytes for weight, _ in wanted) <= MAX_BYTES_ON_THE_LOOP:
            pack_all(wanted)
        else:
            yield from self._off_the_loop(lambda _=originals: pack_all(wanted))  # type: ignore[misc]

    def _find(self, call: CallShapes) -> "tuple[StagePlan, list[Any]] | None":
        signature = self.signature(call)
        for plan in self.plans:
            if plan.signature == signature and (sizes := plan.tape.evaluate(call.find)) is not None:
                return plan, sizes
        return None

    def _plan_if_small(self, call: CallShapes) -> bool:
        if self._node_count > MAX_NODES_ON_THE_LOOP:
            return False
        with holding_off_forks():
            from scheduler.compiler.native import plans

            return self._add(plans.plan_if_small(self, call), call)

    def _plan(self, call: CallShapes) -> None:
        from scheduler.compiler.native import plans

        if not self._find(call):  # The job before may have ended since the caller looked.
            self._add(plans.plan(self, call), call)

    def _add(self, plan: "StagePlan | None", call: CallShapes) -> bool:
        if plan:
            assert plan.tape.evaluate(call.find) is not None, "It would be planned for ever."
            self.steering |= plan.steering
            self.plans = [*self.plans[1 - MAX_PLANS :], plan]
        return plan is not None

    @cached_property
    def _node_count(self) -> int:
        return sum(len(graph.nodes) for graph in reachable(self.graph))

    def _off_the_loop(self, work: Callable[[], None]) -> Waits[None]:
        """Do some work on a thread, or else wait for the job in progress, which may do it too."""
        if self._job is None or self._job.is_done:
            self._job = self.setting.background.start(work)
        if not (job := self._job).is_done:
            yield Await(job.wait)
        job.result()

    def _keep(self, key: Hashable, plan: "StagePlan", binding: "Binding | None") -> None:
        """Cache a binding. They are quick to make, so all are dropped when there are too many."""
        size = binding.nbytes if binding else 0
        if len(self.bindings) >= MAX_BINDINGS or self._bound_bytes + size > MAX_BOUND_BYTES:
            self.bindings, self._bound_bytes = {}, 0
            self.generation += 1
        self.bindings[key] = plan, binding
        self._bound_bytes += size


def _workers() -> AbstractContextManager[None]:
    from scheduler.compiler.native import workers

    return workers.running()
