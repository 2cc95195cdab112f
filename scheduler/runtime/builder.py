"""Turn a request into an executable: compile it, and restore the state that it needs."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar
from weakref import WeakKeyDictionary

from attrs import evolve

from devices import transactions
from devices.errors import Code, Error
from devices.names import ANYWHERE
from scheduler.background import Job, holding_off_forks
from scheduler.compiler.pipeline import compile_program
from scheduler.compiler.program import Program
from scheduler.formats.saved_models import require_unchanged
from scheduler.functions.function import Concrete
from scheduler.functions.model import Model
from scheduler.functions.subgraph import Subgraph
from scheduler.graph.definitions import ModelDef
from scheduler.passes.check import UnknownOps
from scheduler.passes.optimize import optimize
from scheduler.passes.place import AUTO, Site
from scheduler.runtime.environment import Environment, RemoteFunction
from scheduler.runtime.executable import Executable, Execute, Request
from scheduler.runtime.resources import ModelState
from scheduler.runtime.writers import Writers

if TYPE_CHECKING:
    from scheduler.runtime.process import ProcessRuntime

R = TypeVar("R")

MAX_NODES_ON_THE_LOOP = 200  # These take some 20 ms. Larger functions are compiled on a thread.
MAX_COMPILATIONS_KEPT = 32  # For waits that were cancelled, and may never be taken up again.


class Builder:
    """Turns requests into executables, and keeps the state of each model that they use."""

    def __init__(self, process: "ProcessRuntime") -> None:
        self._process = process
        # Weakly, so that state goes with the last function or Variable that could reach it.
        self._states: WeakKeyDictionary[ModelDef, ModelState] = WeakKeyDictionary()
        self._threads: dict[tuple[frozenset[ModelDef], Hashable, Hashable], Job[Any]] = {}
        self._writers = Writers(process)

    async def for_device(self, request: Request) -> Executable:
        """Compile the function for its target, and restore the models that it belongs to."""
        concrete, program, environment = await self._in_time(request, self._compile)
        states = {model: environment.state(model) for model in _models(request)}
        for model in request.function.models:
            await self._set_up(model, states[model.definition], request)
        for backend in environment.backends:
            program = await backend.deploy(program, concrete.body)
        if any(self._states.get(model) is not state for model, state in states.items()):
            return await self.for_device(request)  # A model was unloaded meanwhile.
        self._writers.note(request.function, program, states)
        runs, balancer = self._process.runs, self._process.balancer
        execute: Execute = partial(runs.execute, program)
        speculate = partial(runs.speculate, program)
        if balancer and not request.placement and balancer.can_spread(program):
            program, execute = balancer.spread(program)
        own = None if isinstance(request.function, RemoteFunction) else environment
        return Executable(
            request.function, concrete, execute, frozenset(states), program, own, speculate
        )

    async def for_no_device(self, request: Request) -> Executable:
        def build(request: Request) -> Concrete:
            concrete = request.function.concrete(request.attrs)
            optimize(concrete.body.graph)
            return concrete

        concrete = await self._in_time(request, build)
        return Executable(request.function, concrete, _cannot_run, _models(request))

    def forget(self, model: ModelDef) -> None:
        self._states.pop(model, None)
        self._writers.forget(model)
        self._threads = {key: work for key, work in self._threads.items() if model not in key[0]}

    def close(self) -> None:
        self._states.clear()
        self._threads.clear()

    def state_of(self, model: ModelDef) -> ModelState:
        return self._states.get(model) or self._states.setdefault(model, ModelState(model))

    def _compile(self, request: Request) -> tuple[Concrete, Program, Environment]:
        assert request.target is not None
        function = request.function
        concrete = function.concrete(request.attrs)
        for device, source in concrete.named_devices.items():
            if not self._process.devices.matching(device):
                raise self._process.devices.no_such_device(device).at(source=source)
        if isinstance(function, RemoteFunction):
            environment = function.environment
        else:
            environment = Environment(
                self._process,
                self.state_of,
                is_visit=function.is_visit,
                jit=request.jit,
                is_int8=request.precision == "int8",
            )
        inherited = request.target if function.runs_at_target else ANYWHERE
        site = Site(request.target, inherited, shapes=concrete.shapes)
        program = compile_program(concrete.body, site, environment, request.placement)
        if function.is_visit and program.access:
            access = evolve(program.access, is_atomic=True)
            program = evolve(program, access=access, is_metered=False)
        return concrete, program, environment

    async def _set_up(self, model: Model, state: ModelState, cause: Request) -> None:
        """Restore a model's variables and run its init op, once."""

        def compile_step(step: Subgraph, _: Request) -> tuple[Program, Environment]:
            environment = Environment(self._process, lambda _: state, is_setup=True)
            site = Site(self._process.devices.default.name)
            program = compile_program(step.body(), site, environment)
            # No call can use this state until it is set up, so the setup takes no turn.
            return evolve(program, access=None, is_metered=False), environment

        async with state.setting_up:
            for subgraph, step in model.setup[state.setup_steps_done :]:
                stage = (state, step)  # After an unload there is another state to restore.
                request = evolve(cause, function=subgraph, attrs={})
                program, environment = await self._in_time(
                    request, partial(compile_step, subgraph), stage, cause
                )
                require_unchanged(model.definition)
                try:
                    with transactions.apart():
                        await self._process.runs.execute(program, list(step.feeds.values()))
                finally:
                    await environment.free()
                require_unchanged(model.definition)
                state.setup_steps_done += 1

    async def _in_time(
        self,
        request: Request,
        build: Callable[[Request], R],
        stage: Hashable = None,
        cause: Request | None = None,
    ) -> R:
        """Build without holding up the loop. A cancelled wait leaves the work for the next."""
        try:
            may_time_kernels = request.placement == AUTO and request.jit
            if request.function.size <= MAX_NODES_ON_THE_LOOP and not may_time_kernels:
                with holding_off_forks():
                    return build(request)
            key = (_models(request), request.key, stage)
            if key not in self._threads:
                self._threads[key] = self._process.background.start(partial(build, request))
                if len(self._threads) > MAX_COMPILATIONS_KEPT:
                    del self._threads[next(iter(self._threads))]
            work: Job[R] = self._threads[key]
            await work.wait()
            self._threads.pop(key, None)
            return work.result()
        except UnknownOps as first:
            cause = cause or request
            ops = cause.function.unsupported_ops(cause.attrs)
            raise (UnknownOps(ops) if ops else first) from None


def _models(request: Request) -> frozenset[ModelDef]:
    return frozenset(model.definition for model in request.function.models)


async def _cannot_run(args: Sequence[Any]) -> NoReturn:
    raise Error(
        Code.FAILED_PRECONDITION,
        "The device-less function runtime instantiates functions, but has nowhere to run them. "
        "Use runtime.on('CPU:0'), or the runtime itself.",
    )
