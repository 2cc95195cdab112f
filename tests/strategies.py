"""Hypothesis strategies for graphs, and for the conditions that they run under."""

import itertools
import math
from functools import partial

import numpy as np
import trio
from attrs import frozen
from hypothesis import strategies as st

from devices import Link
from devices.dtypes import FLOAT32, INT32
from devices.shapes import Shape
from tests.evaluator import Evaluator
from tests.graphs import CPUS, Graph, T, as_tuple
from tests.kinds import Plain, Simulated, Threaded
from tests.simulation import Conditions, Interruption, probe

MAX_DEPTH = 3
_REQUESTS = st.sampled_from(["", "", "", "/cpu:0", "/cpu:1", CPUS[2], "/gpu:0", "/job:ps"])
KINDS = ("plain", "threaded", "mixed", "simulated")
_STUMBLES = st.sampled_from([0, 0.003, 0.03])
_LINKS = st.builds(Link, st.sampled_from([0, 0.5, 3, 20]), st.sampled_from([math.inf, 1e5, 1e3]))


def _kinds(name, endless):
    def some(strategy):
        return st.lists(strategy, min_size=1, max_size=3).map(tuple)

    match name:
        case "plain":
            return st.just(Plain())
        case "threaded":
            return st.builds(Threaded, stumbles=_STUMBLES)
        case "mixed":
            numbers = st.sampled_from([(0,), (1,), (2,), (0, 1), (0, 2), (1, 2)])
            return st.builds(Threaded, numbers, _STUMBLES)
        case "simulated":
            costs = st.sampled_from([1, 0.5, 3, 12, *([] if endless else [0])])
            return st.builds(Simulated, some(costs), some(_LINKS))


@st.composite
def conditions(draw, kind="plain", *, hand_off=None, endless=False):
    """Devices, a placement, a slice length and hand-off. Drawing this seeds the task order too.

    Beside an `endless` loop, time must pass in little work: no slice is long, and no kernel free.
    """
    draw(st.random_module())
    return Conditions(
        slice_length=draw(st.sampled_from([30 if endless else 1000, 10, 3, 1])),
        hand_off=draw(st.booleans()) if hand_off is None else hand_off,
        spread=draw(st.integers(0, len(CPUS))),
        salt=draw(st.integers(0, 255)),
        kind=draw(_kinds(kind, endless)),
    )


def interruptions(*causes):
    return st.builds(
        Interruption, st.sampled_from(causes or ("task", "deadline", "probe")), st.integers(0, 12)
    )


@frozen
class Example:
    """A graph with a step to run. Its variable updates are ordered, so it has one right result."""

    graph: Graph
    feeds: dict
    fetches: list
    targets: list
    state: list  # Tensors that give the variables' values.

    def step(self, model):
        return model.subgraph(self.feeds, self.fetches, self.targets)

    def expected(self, evaluator=None):
        """The step's results by `evaluator`, or else by a new one."""
        evaluator = evaluator or Evaluator(self.graph.definition())
        return evaluator.run(self.feeds, self.fetches, self.targets)

    def _repr_pretty_(self, printer, cycle):
        """How Hypothesis shows an example."""
        lines = [f"feed {list(self.feeds)}, fetch {self.fetches}, run {self.targets}"]
        bodies = {"graph": self.graph.statements.values()}
        for function in self.graph.library.values():
            results = [reference.source for reference in function.returns]
            bodies[f"{function.name} -> {results}, {function.control_returns}"] = function.body
        for heading, statements in bodies.items():
            lines += [f"{heading}:", *map(_statement_text, statements)]
        printer.text("\n".join(lines))


def _statement_text(statement):
    node = statement.node
    inputs = [f"{r.source}:{r.port}:{r.index}" if r.port else r.source for r in statement.inputs]
    inputs += [f"^{name}" for name in node.control_inputs]
    inputs += [f"{key}={x.name}" for key, x in node.attrs.items() if hasattr(x, "attrs")]
    return f"    {node.name} = {node.op}({', '.join(inputs)}) {node.device}"


@st.composite
def examples(draw, *, failures=False, variables=True):
    """Graphs of square float matrices. With `failures`, some nodes fail if they are reached."""
    g = Graph()
    writer = _Writer(draw, g, draw(st.sampled_from([2, 2, 2, 48])), failures)
    writer.values = [g.placeholder("x"), g.placeholder("y")]
    feeds = {tensor: writer.matrix() for tensor in writer.values}
    state = writer.declare_variables() if variables else []
    writer.write(draw(st.integers(1, 10)))
    if draw(st.integers(0, 4)) == 4:
        feeds[writer.value()] = writer.matrix()
    fetches = [writer.values[-1], *(writer.value() for _ in range(draw(st.integers(0, 3))))]
    targets = [tensor.node for tensor in (*writer.order, *writer.sends)]
    return Example(g, feeds, fetches, targets, state)


class _Writer:
    """Adds drawn statements to a graph, a function's body, or a part of TF1's control flow."""

    def __init__(self, draw, scope, side, failures, depth=0, numbers=None):
        self.draw, self.scope, self.side, self.failures = draw, scope, side, failures
        self.depth = depth
        self.numbers = numbers or itertools.count()
        self.values, self.handles, self.refs, self.sends = [], [], [], []
        self.order = []  # What the next use of a variable must come after.

    def write(self, count):
        kinds = [self.arithmetic] * 3 + [self.constant, self.repeat, self.several_outputs]
        kinds += [self.control_edge, self.observed, self.observed, self.pause]
        kinds += [self.resource_use] * 3 * bool(self.handles) + [self.ref_use] * 2 * bool(self.refs)
        kinds += [self.failure] * self.failures + [self.transfer] * 2 * (self.depth == 0)
        if self.depth < MAX_DEPTH:
            kinds += [self.call, self.call, self.generic_call, self.remote_call, self.recursion]
            kinds += [self.branch, self.loop, self.switch_cond, self.frame_loop]
        for _ in range(count):
            self.values += as_tuple(kinds[self.draw(st.integers(0, len(kinds) - 1))]())

    def choose(self, *options):
        return options[self.draw(st.integers(0, len(options) - 1))]

    def value(self):
        return self.choose(*reversed(self.values))

    def matrix(self):
        rng = np.random.default_rng(self.draw(st.integers(0, 5)))
        return rng.uniform(-1, 1, (self.side, self.side)).astype(np.float32)

    def name(self, kind):
        return f"{kind}_{next(self.numbers)}"

    def anywhere(self):
        return {"device": self.draw(_REQUESTS)}

    def op(self, op, *inputs, **attrs):
        return self.scope.op(op, *inputs, **self.anywhere(), **attrs)

    def predicate(self):
        return self.op("Less", self.scope.Sum(self.value(), [0, 1]), self.choose(0.0, -1e9, 1e9))

    def in_order(self, add, *args, **options):
        """Add a node that may use variables."""
        made = add(*args, after=self.order, **self.anywhere(), **options)
        self.order = [made[0] if isinstance(made, tuple) else made]
        return made

    def declare_variables(self):
        g = self.scope
        for _ in range(self.choose(0, 1, 2)):
            self.handles.append(g.variable(self.name("v"), **self.anywhere()))
            g.on_load(g.AssignVariableOp(self.handles[-1], self.matrix()))
        if self.choose(False, True):
            self.refs.append(self.op("VariableV2", dtype=FLOAT32, shape=Shape((self.side,) * 2)))
            g.on_load(g.Assign(self.refs[-1], self.matrix()))
        return [*map(g.read, self.handles), *self.refs]

    # Statements. Each returns its new values.

    def arithmetic(self):
        match self.choose("AddV2", "Sub", "Mul", "MatMul", "Tanh", "Neg", "Identity", "Transpose"):
            case "Transpose":
                return self.op("Transpose", self.value(), [1, 0])
            case "Tanh" | "Neg" | "Identity" as op:
                return self.op(op, self.value())
            case op:
                return self.op(op, self.value(), self.value())

    def constant(self):
        const = self.scope.const(self.matrix(), **self.anywhere())
        return self.op("Mul", const, 0.5) if self.choose(False, True) else const

    def repeat(self):
        op, x = self.choose("Square", "Identity"), self.value()
        return self.op("AddN", self.scope.op(op, x), self.scope.op(op, x), x)

    def several_outputs(self):
        if self.choose(False, True):
            return self.op("IdentityN", self.value(), self.value())
        return self.op("Unpack", self.op("Pack", self.value(), self.value()), num=2)

    def control_edge(self):
        # Not from a Switch's port or an argument, whose control edges say nothing of deadness.
        after = [self.op("Identity", self.value()) for _ in range(self.choose(1, 2))]
        after = [self.op("NoOp", after=after)] if self.choose(False, True) else after
        if self.choose(False, True):
            return self.scope.const(self.matrix(), after=after, **self.anywhere())
        return self.op("Identity", self.value(), after=after)

    def observed(self):
        return probe(self.scope, self.value(), self.name("probe"), **self.anywhere())

    def pause(self):
        return self.op("TestAwait", self.value(), action=partial(trio.sleep, self.choose(0, 1, 20)))

    def failure(self):
        if self.choose(False, True):
            return self.op("Reshape", self.value(), [7])
        check = self.op("Assert", self.predicate(), "it is not so")
        return self.op("Identity", self.value(), after=[check])

    def resource_use(self):
        handle = self.choose(*self.handles)
        match self.choose("read", "AssignVariableOp", "AssignAddVariableOp", "scatter"):
            case "read":
                return self.in_order(self.scope.read, handle)
            case "scatter":
                rows = np.arange(self.side, dtype=np.int32) // 2
                return self.in_order(self.scope.ResourceScatterAdd, handle, rows, self.value())
            case op:
                return self.in_order(self.scope.op, op, handle, self.value())

    def ref_use(self):
        ref = self.choose(*self.refs)
        if op := self.choose(None, "Assign", "AssignAdd"):
            ref = self.in_order(self.scope.op, op, ref, self.value())
        return self.in_order(self.scope.Neg, ref)

    def transfer(self):
        key = self.name("key")
        self.sends.append(self.scope.send(key, self.value(), **self.anywhere()))
        if self.choose(False, True):
            return self.op(self.scope.function(name=self.name("f"))(lambda f: f.recv(key)))
        return self.scope.recv(key, **self.anywhere())

    def inner(self, scope, values, handles, order=()):
        """A writer that has added its statements to a nested scope."""
        writer = _Writer(self.draw, scope, self.side, self.failures, self.depth + 1, self.numbers)
        writer.values, writer.handles, writer.order = list(values), list(handles), list(order)
        writer.write(self.draw(st.integers(1, 4 - self.depth)))
        return writer

    def function(self, handles, results, *, counted=False):
        """A function of two values and `handles`. A loop's body takes a counter too."""

        def body(f, a, b, *others):
            writer = self.inner(f, [a, b], others[: len(handles)])
            f.must_run(*writer.order)
            values = [writer.values[-1], *(writer.value() for _ in range(results - 1))]
            return [*values, *others[:-1], f.AddV2(others[-1], 1)] if counted else values

        dtypes = [FLOAT32, FLOAT32, *(handle.dtype for handle in handles), *[INT32] * counted]
        noinline = self.choose(False, False, True)
        return self.scope.function(*dtypes, name=self.name("f"), noinline=noinline)(body)

    def arguments(self):
        return self.value(), self.value(), *self.handles

    def call(self):
        function = self.function(self.handles, self.choose(1, 2))
        by_attr = self.scope.call
        add = self.choose(by_attr, partial(by_attr, op="PartitionedCall"), self.scope.op)
        options = self.choose({}, {}, {"_noinline": True})
        made = None
        for _ in range(self.choose(1, 1, 2)):
            made = self.in_order(add, function, *self.arguments(), **options)
        return made

    def generic_call(self):
        define = self.scope.function(T, name=self.name("f"), noinline=self.choose(False, True))
        function = define(lambda f, a: f.Sub(f.Square(a), a))
        if self.choose(False, True):
            return self.op(function, self.value())
        return self.scope.call(function, self.value(), attrs={"T": FLOAT32})

    def remote_call(self):
        target, function = self.choose("/cpu:1", "CPU:2", ""), self.function([], 1)
        args = self.value(), self.value()
        return self.scope.call(function, target, *args, op="RemoteCall", **self.anywhere())

    def recursion(self):
        name = self.name("f")
        define = partial(self.scope.function, INT32, FLOAT32, returns=[FLOAT32])
        done = define(name=f"{name}_done")(lambda f, n, x: x)
        again = self.scope.declare(f"{name}_again", [INT32, FLOAT32], [FLOAT32])
        define(name=name)(lambda f, n, x: f.if_(n, again, done, n, x))
        define(name=again)(lambda f, n, x: f.op(name, f.Sub(n, 1), f.Tanh(x, **self.anywhere())))
        return self.op(name, self.choose(0, 1, 3), self.value())

    def lowering(self):
        return self.choose({}, {"_lower_using_switch_merge": True})

    def branch(self):
        results = self.choose(1, 2)
        branches = [self.function(self.handles, results) for _ in range(2)]
        if self.choose(False, True):
            add = partial(self.scope.case, self.choose(0, 1, -1, 5), branches)
        else:
            add = partial(self.scope.if_, self.predicate(), *branches)
        return self.in_order(add, *self.arguments(), **self.lowering())

    def loop(self):
        limit, state = self.choose(2, 0, 1, 3), [*self.arguments(), self.scope.const(0)]
        define = self.scope.function(*(x.dtype for x in state), name=self.name("f"))
        cond = define(lambda f, *state: f.Less(state[-1], limit))
        body = self.function(self.handles, 2, counted=True)
        return self.in_order(self.scope.while_, cond, body, *state, **self.lowering())[:2]

    def part(self, first, second, *handles):
        """A TF1 branch or loop body. Its first operand and result carry the variables' order."""
        writer = self.inner(self.scope, [first, second], handles, [self.scope.Identity(first)])
        return self.scope.Identity(writer.values[-1], after=writer.order), writer.value()

    def ordered_value(self):
        return self.scope.Identity(self.value(), after=self.order)

    def switch_cond(self):
        operands = self.ordered_value(), self.value(), *self.handles
        made = self.scope.switch_cond(self.predicate(), self.part, self.part, *operands)
        self.order = [made[0]]
        return made

    def frame_loop(self):
        g, limit = self.scope, self.choose(2, 0, 1, 3)

        def body(count, first, second, invariant, *handles):
            return g.AddV2(count, 1), *self.part(first, g.AddV2(second, invariant), *handles)

        _, *made = g.frame_loop(
            lambda count, *_: g.Less(count, limit),
            body,
            [0, self.ordered_value(), self.value()],
            [self.value(), *self.handles],
        )
        self.order = [made[0]]
        return made
