"""The backend of devices in other processes: it splits a program among them, and deploys it."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from attrs import asdict, define, evolve, field

from devices.device_set import DeviceSet
from devices.dtypes import RESOURCE
from devices.errors import Error
from devices.kernels import Context, Op
from devices.names import LOCALHOST, DeviceSpec
from scheduler.cluster import results, rpc
from scheduler.cluster.deployment import Deployment
from scheduler.cluster.handles import RemoteHandle, remote_handles
from scheduler.cluster.part import Entry, Part
from scheduler.cluster.remote import CALLER, Address, RemoteDevice, address_of, process_of
from scheduler.cluster.resources import RemoteResource
from scheduler.cluster.serialization import OnArrival
from scheduler.cluster.transfers import transfer_stubs
from scheduler.compiler.backend import Backend, TransferStubs
from scheduler.compiler.module import Module
from scheduler.compiler.program import Program
from scheduler.compiler.stages import NativeRegion, Setting
from scheduler.graph.graph import Body, Graph
from scheduler.graph.nodes import Node, Output
from scheduler.ops.deadness import RECVS, SENDS
from scheduler.ops.protocol import Await, Steps
from scheduler.ops.regions import NativeCode
from scheduler.ops.streams import is_client_terminated, is_stream_op
from scheduler.passes.access import resource_inputs, uses_resources, writes_state
from scheduler.passes.colocate import is_handle
from scheduler.passes.place import AUTO, Placement, Site
from scheduler.runtime.environment import Environment
from scheduler.runtime.failures import never_finishes

if TYPE_CHECKING:
    from scheduler.cluster.caller import Caller

_READ_FILES = frozenset({"ReadFile", "RestoreV2"})


class ClusterBackend(Backend):
    """The backend of remote devices. A model's setup still runs in the caller's process."""

    def __init__(self, devices: Sequence[RemoteDevice], environment: Environment) -> None:
        super().__init__(devices, environment)
        self._caller, self._all = devices[0].caller, environment.devices
        self._environment = weakref.proxy(environment)  # The environment holds this backend.
        self._cpu = next(d.name for d in self._all if d.name.type == "CPU" and not d.is_remote)
        self._number = next(self._caller.numbers)
        self._deployment = Deployment(self._caller)
        self._numbers: dict[Module, int] = defaultdict(partial(next, self._caller.numbers))
        # For each module, what each process is told to start.
        self._roots: dict[Module, dict[int, set[str]]] = defaultdict(partial(defaultdict, set))
        self._entries: dict[Module, Entry] = {}
        self._callees: list[tuple[Body, DeviceSpec]] = []  # Of each RemoteCall, with its device.
        self._changed: set[RemoteResource] = set()  # What a call may change, and none has yet.
        self._changes_any = False

    def _process(self, device: DeviceSpec) -> int:
        return process_of(self._all[device])

    def steer(self, site: Site, placement: Placement | None) -> tuple[Site, Placement | None]:
        if site.device not in self.devices or placement == AUTO:
            return site, placement
        if self._environment.is_setup:
            return evolve(site, device=self._cpu), placement
        return site, partial(_near_target, self._all, site.device, placement)

    def relocate(self, graph: Graph) -> Graph:
        graph = evolve(graph, nodes=tuple(map(self._at_home, graph.nodes)))
        for node in filter(writes_state, graph.nodes):
            for value in resource_inputs(node):
                if (handle := _handle_behind(value, graph)) is None:
                    self._changes_any = True
                elif resource := self._resource(handle):
                    self._changed.add(resource)
        return graph

    def _at_home(self, node: Node) -> Node:
        """Move a node that must be in one process, wherever it was placed."""
        name = node.schema.name
        meets_the_caller = is_stream_op(node) or is_client_terminated(node)
        if self._environment.is_setup or name in _READ_FILES or meets_the_caller:
            home = self._cpu
        elif name in SENDS or name in RECVS:
            # Both ends of a key go to one process, so only ordinary edges cross.
            wish = self._all.grant(DeviceSpec.parse(node.attrs["recv_device"]))
            home = self._all.require(wish, self._all.default.name)
            home = self._all.host_of(home) if home.type == "GPU" else home
        elif _is_seeded(node):
            home = self._caller.resources.home_of_stream(self._environment.state_of(node), node)
        else:
            return node
        is_there = not node.device or self._process(node.device) == self._process(home)
        return node if is_there else evolve(node, device=home)

    def wrap(self, node: Node, sources: Mapping[str, Node]) -> Node:
        """Have an op run where its resources turn out to be, unless the graph shows where."""
        given = resource_inputs(node) if uses_resources(node) else ()
        if self._environment.is_setup or all(is_handle(sources[value.node]) for value in given):
            return node
        return evolve(node, schema=_forwarding(node.schema))

    def stubs(
        self, module: Module, site: Site, graph: Graph, strands: Mapping[str, Sequence[Node]]
    ) -> TransferStubs:
        def entry_of(name: str, device: DeviceSpec) -> str:
            return module.bind(name.upper(), self._entry(module, name, device))

        home = self._process(site.device)
        return transfer_stubs(strands, graph.parameters, home, self._process, entry_of)

    def _entry(self, module: Module, name: str, device: DeviceSpec) -> Entry:
        address = address_of(self._all[device])
        self._roots[module][address.process].add(name)
        return Entry(address, self._numbers[module], name)

    def _resource(self, node: Node) -> RemoteResource | None:
        if (process := self._process(node.device)) == CALLER:
            return None
        resource = self._caller.resources.of(self._environment.state_of(node), node, process)
        self._deployment.resources.add(resource)
        return resource

    def context(self, node: Node, context: Context) -> Context:
        if (is_handle(node) or _is_seeded(node)) and (resource := self._resource(node)):
            if _is_seeded(node):
                self._changed.add(resource)
            return cast(Context, resource.context)
        return evolve(context, store={}) if node.device in self.devices else context

    def native(self, region: Graph, device: DeviceSpec) -> NativeCode | None:
        if device not in self.devices:
            return None
        return cast(NativeCode, OnArrival(_native, region, device, self._environment.is_int8))

    def remote(self, body: Body, caller: DeviceSpec) -> Callable[..., Steps] | None:
        if self._environment.is_setup:
            return None
        self._caller.backends[self._number] = self
        self._callees.append((body, caller))
        return _RemoteCallee(self._number, len(self._callees) - 1)

    async def deploy(self, program: Program, body: Body) -> Program:
        module, name = program.module, program.entry.__name__
        entry = self._entries[module] = self._entry(module, name, program.device.name)
        if self._changes_any:
            self._changed |= self._deployment.resources
        self._deployment.add(entry.module, module, self._roots[module])
        try:
            await self._deployment.make_ready()
        except Error:
            self._deployment.remove(entry.module)  # Its failure must not fail other targets.
            raise
        workers = self._deployment.workers
        if RESOURCE in body.input_dtypes:
            workers = set(self._caller.spec.workers)  # A handle may lead to any of them.
        return evolve(
            program,
            entry=partial(self._call, entry, body),
            device=self._all.default if program.device.is_remote else program.device,
            join_cluster=partial(self._caller.begin, workers, program.has_written_recvs),
        )

    def _call(self, entry: Entry, body: Body, run: Any, *args: Any) -> Steps:
        if run.program.doomed:  # The other strands may be busy for ever, where none can see it.
            raise never_finishes(run.program.doomed)
        while not self._deployment.is_ready:
            yield Await(self._deployment.make_ready)
        self._note_changes(args)
        returned = yield from rpc.call(run.part, entry, *args)
        return (yield from results.collect(run.part, returned, body.output_dtypes))

    def _note_changes(self, args: Sequence[Any] = ()) -> None:
        given = {handle.process for handle in remote_handles(args)} if self._changes_any else ()
        for resource in self._changed.union(*map(self._caller.resources.on, given)):
            if resource.installed_after == self._caller.replacements[resource.process]:
                resource.note_change()
                self._changed.discard(resource)

    async def instantiate_callee(self, index: int, name: str) -> Entry | Error:
        """Instantiate a RemoteCall's function. A device that a worker lacks is the caller's."""
        body, caller = self._callees[index]
        try:
            near, at_home = (DeviceSpec.parse_any(name).filled_from(x) for x in (caller, self._cpu))
            target = at_home if near not in self._all and at_home in self._all else near
            program = await self._environment.instantiate(body, caller, target)
        except Error as error:
            return error.at()  # The node that made the call raises it.
        self._note_changes()
        return self._entries[program.module]


def _is_seeded(node: Node) -> bool:
    return node.schema.takes_context and bool(node.attrs.get("seed") or node.attrs.get("seed2"))


def _native(peer: Any, region: Graph, device: DeviceSpec, is_int8: bool) -> NativeRegion:
    return NativeRegion(region, Setting(device, peer.devices, peer.runtime.background, is_int8))


def _near_target(devices: DeviceSet, target: DeviceSpec, placement: Any, node: Node) -> Any:
    """Place a file's node on the target's process, if it names no job or `localhost`."""
    if placement and (named := placement(node)) is not None:
        return named
    wish, is_from_a_file = node.device, node.origin and node.origin.model and not node.origin.source
    if (
        is_from_a_file
        and wish
        and (wish.job == LOCALHOST.job or (wish.job, wish.task) == (None, None))
    ):
        near = evolve(wish, job=None, replica=None, task=None).filled_from(target)
        return str(near if near in devices else target)
    return None


def _handle_behind(value: Output, graph: Graph) -> Node | None:
    """The node that names a resource, if the graph shows it."""
    node = graph[value.node]
    while node.inputs and (node.schema.name == "Identity" or _returns_its_reference(node)):
        node = graph[node.inputs[0].node]
    return node if is_handle(node) else None


def _returns_its_reference(node: Node) -> bool:
    return uses_resources(node) and node.schema.inputs[0].is_ref


class _ForwardingOp(Op):
    takes_run = True


def _forwarding(op: Op) -> Op:
    kernel, name, waits = op.run, op.name, op.waits

    def forward(*inputs: Any, run: Any, **attrs: Any) -> Steps:
        if RemoteHandle in map(type, inputs):
            return (yield from rpc.run_at_home(run.part, name, inputs, attrs))
        outputs = kernel(*inputs, **attrs)
        return (yield from outputs) if waits else outputs

    return evolve(_ForwardingOp(**asdict(op, recurse=False)), run=forward)


@define(eq=False)
class _RemoteCallee:
    """A RemoteCall's function, in any process. It asks the caller once about each target."""

    _backend: int
    _index: int
    _entries: dict[str, Entry] = field(factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return _RemoteCallee, (self._backend, self._index)

    def __call__(self, run: Any, target: str, *args: Any) -> Steps:
        if target not in self._entries:
            question = (self._backend, self._index, target)
            answer = yield from run.part.ask(Address(CALLER), _instantiate, *question)
            if isinstance(answer, Error):
                raise answer
            self._entries[target] = answer
        return (yield from rpc.call(run.part, self._entries[target], *args))


def _instantiate(part: Part, backend: int, index: int, target: str) -> Steps:
    caller = cast("Caller", part.peer)
    return (yield Await(caller.backends[backend].instantiate_callee, (index, target)))
