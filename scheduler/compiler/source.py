"""Write one strand as a Python generator."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from itertools import pairwise
from typing import Any

from attrs import evolve, frozen

from devices.dtypes import INTEGERS, STRING
from devices.kernels import Trait
from devices.kernels.schema import REQUIRED
from scheduler.compiler.module import RESERVED, Line, Module, identifier
from scheduler.graph.attributes import fingerprint
from scheduler.graph.graph import Graph
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import ARG, RETURN, dead_result, is_constant
from scheduler.ops.deadness import FRAME, MERGES, RECVS, SENDS
from scheduler.ops.streams import STREAM_SEND
from scheduler.ops.transfers import RECV_EDGE, SEND_EDGE

# Reading the clock costs a fifth of a tiny op, so small elementwise ops share a reading.
SMALL_SIZE = 2048
OPS_PER_READING = 32
CHECK_THE_CLOCK = "if run.clock() > run.slice_end: yield"

_SENDS = (SEND_EDGE, STREAM_SEND)
_READINGS = (RECV_EDGE, RETURN)
_RAN = -1  # In place of a slot: a value that is DEAD if the node did not run.

# For a node, a function of its flat inputs to call in its kernel's place, if there is one.
FastPaths = Callable[[Node], Callable[..., Any] | None]


@frozen
class FunctionScope:
    """What the strands of one function share."""

    module: Module
    graph: Graph
    dead: Set[str]  # The nodes that may be dead.
    edges: Mapping[str, int]  # A number for each transfer's route.
    sends: Mapping[str, str]  # For those to other processes, a statement to put key and value in.
    # Source for those of a kernel's keywords that the node alone doesn't give: callees, context.
    keywords: Callable[[Node], Mapping[str, str]]
    fast_paths: FastPaths | None = None


class StrandWriter:
    def __init__(self, scope: FunctionScope, nodes: Sequence[Node]) -> None:
        self._scope = scope
        self._module = scope.module
        nodes = list(_without_identities(nodes, scope.dead))
        self._own = {node.name: node for node in nodes}
        self._namer = Namer(RESERVED)
        self._locals: dict[Output, str] = {}
        self._unchecked_ops = 0
        # The clock is read at each Recv and after each call, so the kernel before need not.
        work = [node for node in nodes if node.schema is not SEND_EDGE]
        self._needs_no_reading = {
            a.name for a, b in pairwise([*work, None]) if a and (not b or b.schema in _READINGS)
        }
        self._before_a_send = {a.name for a, b in pairwise(nodes) if b.schema in _SENDS}
        self._put_off: list[Line] = []
        # A Send and the Recv after it are one statement, so that the driver can swap the strands.
        self._sends = {
            recv.name: send
            for send, recv in pairwise(nodes)
            if send.schema is SEND_EDGE
            and recv.schema is RECV_EDGE
            and send.attrs["route"] not in scope.sends
            and not send.inputs[1:]
        }
        joined = set(self._sends.values())
        self._nodes = nodes = [node for node in nodes if node not in joined]
        self._last_reader = {value: node for node in nodes for value in self._reads(node)}

    @property
    def arguments(self) -> list[str]:
        """The function's parameters that this strand reads."""
        return [value.node for value in self._last_reader if self._node(value.node).schema is ARG]

    def local(self, value: Output) -> str:
        if value not in self._locals:
            name = identifier(value.node).lower()
            self._locals[value] = self._namer.fresh(f"{name}_ran" if value.slot == _RAN else name)
        return self._locals[value]

    def lines(self) -> Iterator[Line]:
        last = self._nodes[-1]
        yields = any(node.schema is RECV_EDGE for node in self._nodes)
        for text, node in self._work(n for n in self._nodes if n.schema is not RETURN):
            yields = yields or text.endswith(": yield")
            yield text, node
        if not yields:  # It must be a generator all the same.
            yield "yield from ()", None
        if last.schema is RETURN:
            yield from ((text, None) for text in self._return(last))

    def _work(self, nodes: Iterable[Node]) -> Iterator[Line]:
        """Write the nodes' lines. A slice may end after a kernel, once its results are sent."""
        for node in nodes:
            if node.schema not in _SENDS:
                yield from self._put_off
                self._put_off.clear()
            yield from ((text, node) for text in self._statements(node))

    def _statements(self, node: Node) -> Iterator[str]:
        yield from self._node_lines(node)
        if node.name in self._sends:
            return
        last = [v for v in dict.fromkeys(self._reads(node)) if self._last_reader[v] is node]
        if spent := [self._locals[value] for value in last if value in self._locals]:
            yield f"del {', '.join(spent)}"

    def _node(self, name: str) -> Node:
        return self._own.get(name) or self._scope.graph[name]

    def _reads(self, node: Node) -> list[Output]:
        return [*self._sends.get(node.name, node).inputs, *self._control_values(node)]

    def _control_values(self, node: Node) -> list[Output]:
        """The values that say whether a node's control inputs ran, where that is in doubt."""
        op = node.schema
        if op in (RECV_EDGE, RETURN) or op.name in MERGES or op.name == "ControlTrigger":
            return []
        return [
            Output(name, 0 if _first_output_tells(self._node(name)) else _RAN)
            for name in node.control_inputs
            if name in self._scope.dead
        ]

    def _value(self, value: Output) -> str:
        node = self._node(value.node)
        return self._constant(node) if is_constant(node) else self.local(value)

    def _constant(self, node: Node) -> str:
        array = node.attrs["value"]
        # Counters are NumPy scalars, whose arithmetic is ten times as quick among themselves.
        is_count = array.ndim == 0 and array.dtype in INTEGERS
        return self._module.bind(node.name.upper(), array[()] if is_count else array)

    def _node_lines(self, node: Node) -> Iterator[str]:
        op = node.schema
        if op is SEND_EDGE:
            text = self._scope.sends.get(node.attrs["route"], "run.send({}, {})")
            values = ", ".join(map(self._value, node.inputs))
            yield text.format(self._key(node), f"({values})" if node.inputs[1:] else values)
        elif send := self._sends.get(node.name):
            sent = self._value(send.inputs[0])
            is_spent = self._last_reader[send.inputs[0]] is node and send.inputs[0] in self._locals
            # A `del` would come only after the wait.
            request = (
                self._key(send),
                sent,
                self._key(node),
                f"({sent} := None)" if is_spent else "None",
            )
            yield f"{self._targets(node, is_flat=True)}yield {', '.join(request)}"
        elif op is RECV_EDGE:
            yield f"{self._targets(node, is_flat=True)}yield {self._key(node)}"
        elif not (doubts := self._doubts(node)):
            yield from self._run(node)
        else:
            outputs = (*node.outputs, Output(node.name, _RAN))
            skipped = [self.local(value) for value in outputs if value in self._last_reader]
            yield f"if {' or '.join(f'{name} is DEAD' for name in doubts)}:"
            if op.name in SENDS:  # Its Recv would otherwise wait for ever.
                yield f"    yield from {self._call(node, ['DEAD'])}"
            yield f"    {' = '.join([*skipped, 'DEAD']) if skipped else 'pass'}"
            yield "else:"
            yield from (f"    {text}" for text in list(self._run(node)) or ["pass"])

    def _doubts(self, node: Node) -> list[str]:
        """The locals of which any, if DEAD, makes this node dead."""
        if node.name not in self._scope.dead or node.schema is FRAME or node.op in MERGES:
            return []
        doubtful = (value for value in self._reads(node) if value.node in self._scope.dead)
        return list(dict.fromkeys(map(self.local, doubtful)))

    def _run(self, node: Node) -> Iterator[str]:
        op, targets = node.schema, self._targets(node)
        inputs = list(map(self._value, node.inputs))
        if op.name == "Const":
            yield from [f"{targets}{self._constant(node)}"] if targets else []
        elif op.name == "Identity":
            yield from [f"{targets}{inputs[0]}"] if targets else []
        elif op.name not in ("NoOp", "ControlTrigger"):
            yield self._quicker_call(node, inputs) or (
                f"{targets}{'yield from ' if op.waits else ''}{self._call(node, inputs)}"
            )
            yield from self._offer_to_yield(node, is_kept=bool(targets))
        if (ran := Output(node.name, _RAN)) in self._last_reader:
            yield f"{self.local(ran)} = True"

    def _offer_to_yield(self, node: Node, is_kept: bool) -> Iterator[str]:
        op = node.schema
        if node.name in self._needs_no_reading:
            self._unchecked_ops = 0
            return
        self._unchecked_ops += 1
        if self._unchecked_ops < OPS_PER_READING:
            if Trait.INSTANT in op.traits:
                return
            is_sent = node.name in self._before_a_send
            if op.elementwise and is_kept and not is_sent and _is_numeric(node):
                yield f"if {self.local(Output(node.name))}.size > {SMALL_SIZE}: yield"
                return
        self._unchecked_ops = 0
        if node.name in self._before_a_send:
            self._put_off.append((CHECK_THE_CLOCK, node))
        else:
            yield CHECK_THE_CLOCK

    def _call(self, node: Node, inputs: Sequence[str]) -> str:
        op = node.schema
        grouped = op.group_inputs(node.attrs, inputs)
        keywords = {"run": "run"} if op.takes_run else {}
        keywords |= self._scope.keywords(node)
        for name, attr in op.attrs.items():
            if name not in keywords and not _is_default(node.attrs[name], attr.default):
                keywords[name] = self._module.expression(name, node.attrs[name])
        arguments = [*map(_listed, grouped), *(f"{k}={text}" for k, text in keywords.items())]
        return f"{self._module.bind(op.name, op.run)}({', '.join(arguments)})"

    def _quicker_call(self, node: Node, inputs: Sequence[str]) -> str | None:
        """The statement that runs a node by a quicker function than its kernel, if it has one."""
        op, fast_paths = node.schema, self._scope.fast_paths
        if op.prepare and (function := self._prepared(node, op.prepare)):
            inputs = inputs[:1]
        elif not (function := fast_paths and fast_paths(node)):
            return None
        name = self._module.bind(op.name, function)
        return f"{self._targets(node, is_flat=True)}{name}({', '.join(inputs)})"

    def _prepared(self, node: Node, prepare: Callable[..., Any]) -> Any:
        """The op's kernel for these constant inputs, unless a backend has put in its own."""
        op, others = node.schema, [self._node(value.node) for value in node.inputs[1:]]
        if op.run is not op.declaration or not all(map(is_constant, others)):
            return None
        attrs = {name: node.attrs[name] for name in op.attrs}
        return prepare(*(other.attrs["value"] for other in others), **attrs)

    def _targets(self, node: Node, *, is_flat: bool = False) -> str:
        """The left of the assignment, `=` included, or nothing if no output is read."""
        names = [self.local(o) if o in self._last_reader else "_" for o in node.outputs]
        if all(name == "_" for name in names):
            return ""
        grouped = names if is_flat else node.schema.group_outputs(node.attrs, names)
        return f"{', '.join(map(_listed, grouped))} = "

    def _key(self, node: Node) -> str:
        return f"activation + {self._scope.edges[node.attrs['route']]}"

    def _return(self, node: Node) -> Iterator[str]:
        results = list(map(self._value, node.inputs))
        if code := node.attrs["if_dead"]:
            for value, text, name in zip(node.inputs, results, node.attrs["names"], strict=True):
                if value.node in self._scope.dead:
                    fail = self._module.bind("DeadResult", dead_result)
                    details = (
                        self._module.bind(code.name, code),
                        self._module.expression("name", name),
                    )
                    yield f"if {text} is DEAD: raise {fail}({', '.join(details)})"
        yield f"return ({', '.join(results)}{',' * (len(results) == 1)})"


def _without_identities(nodes: Sequence[Node], dead: Set[str]) -> Iterator[Node]:
    """Drop the Identities that control edges have kept, since a strand's order is fixed."""
    same: dict[Output, Output] = {}
    for node in nodes:
        if not same.keys().isdisjoint(node.inputs):
            node = evolve(node, inputs=tuple(same.get(value, value) for value in node.inputs))
        if node.schema.name in ("Identity", "IdentityN") and node.name not in dead:
            same.update(zip(node.outputs, node.inputs, strict=True))
            continue
        yield node


def _first_output_tells(node: Node) -> bool:
    """Whether a node that is not skipped can still be dead, which its first output then shows."""
    return node.schema in (ARG, RECV_EDGE) or node.schema.name in MERGES | RECVS


def _listed(item: str | list[str]) -> str:
    return item if isinstance(item, str) else f"[{', '.join(item)}]"


def _is_default(value: Any, default: Any) -> bool:
    return default is not REQUIRED and fingerprint(value) == fingerprint(default)


def _is_numeric(node: Node) -> bool:
    return STRING not in (*node.dtypes, node.attrs.get("T"))
