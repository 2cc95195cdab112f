"""Faults for plant_faults.py: each breaks one promise, by one change to the source."""

from pathlib import Path

from attrs import frozen

RUN, RUNS = "scheduler/runtime/run.py", "scheduler/runtime/runs.py"
THREADED, SIMULATED = "scheduler/backends/threaded.py", "scheduler/backends/simulated.py"
VALUES = "scheduler/functions/values.py"
ISOLATION, PRODUCER = "scheduler/runtime/isolation.py", "scheduler/runtime/producer.py"
STREAMS, MAPPING = "scheduler/runtime/streams.py", "scheduler/runtime/mapping.py"
BATCHER, RECIPES = "scheduler/batching/batcher.py", "scheduler/batching/recipes.py"


@frozen
class Fault:
    promise: int
    kind: str  # Of the devices on which it must be caught.
    what: str
    file: str
    right: str
    wrong: str

    def planted_in(self, root: Path) -> str:
        """The file's source, with the fault."""
        source = (root / self.file).read_text(encoding="utf-8")
        if (count := source.count(self.right)) != 1:
            raise LookupError(f"{self.file} has {self.right!r} {count} times, not once.")
        return source.replace(self.right, self.wrong)


# fmt: off
FAULTS = [
    Fault(1, "plain", "an async op holds its device against other ops", RUN,
          "value = await request.function(*request.args)",
          "async with vars(strand.device).setdefault('held', trio.Lock()):\n"
          "                value = await request.function(*request.args)"),
    Fault(1, "threaded", "the caller drives a strand of a threaded device", THREADED,
          "strand.device.takes_turns and self._may_skip", "self._may_skip"),
    Fault(1, "simulated", "a device does not wait out its slice", "devices/simulated.py",
          "await trio.sleep_until(self.now)", "self.now = trio.current_time()"),

    Fault(2, "plain", "unrelated nodes follow a wait in its strand",
          "scheduler/passes/strands.py", " or waits(node) or ", " or "),
    Fault(2, "plain", "an endless run keeps its place in the line", "scheduler/runtime/tickets.py",
          "self.is_overdue = True", "pass"),
    Fault(2, "threaded", "a thread sleeps with spent work in its queue", "devices/cpu.py",
          "sleeps = not self.queue ", "sleeps = not self.queue.fresh "),

    Fault(3, "plain", "values pass each other in the rendezvous", "rendezvous/table.py",
          ".append(value)", ".appendleft(value)"),
    Fault(3, "threaded", "a Recv does not take the run's lock", THREADED,
          "with self._lock:\n"
          "            return NOTHING_YET if self.state is not RUNNING else self._table",
          "return NOTHING_YET if self.state is not RUNNING else self._table"),
    Fault(3, "simulated", "a loop of Sends is never paused", "scheduler/runtime/pacing.py",
          "if backlog > self._room else", "if backlog > MAX_ROOM else"),

    Fault(4, "plain", "a dropped strand stays in its queue", "scheduler/runtime/strand.py",
          "self.device.withdraw(self)", "pass"),
    Fault(4, "plain", "a failure ties its run's tensors into a cycle", RUN,
          "self._callers_channel.failure = self._results = None", "self._results = None"),
    Fault(4, "threaded", "a cancelled call leaves its kernel running", THREADED,
          "await self._kernels_ended.wait()", "pass"),
    Fault(4, "simulated", "a call returns before its kernel's time is up", SIMULATED,
          "await trio.sleep_until(end)", "pass"),

    Fault(5, "plain", "a cancelled run's strands go on until its caller wakes", RUN,
          "on_cancel=self._cancel", "on_cancel=None"),
    Fault(5, "threaded", "kernels do not lock their variables", THREADED,
          "with_locks(owners or (op,), op.run, ", "op.run("),
    Fault(5, "threaded", "a fetched reference shows a step in progress",
          "devices/kernels/variables.py", "seen = self.seen() if self.pasts else self\n",
          "seen = self\n"),
    Fault(5, "simulated", "a slice is not measured on its device's clock", SIMULATED,
          "self.clock = device.clock", "pass"),

    Fault(6, "plain", "a hopeless Recv goes unseen beside an endless loop", RUN,
          "elif self.program.doomed and", "elif False and"),
    Fault(6, "mixed", "a thread does not look whether its run has stalled", THREADED,
          "self._leave_off()", "pass"),
    Fault(6, "simulated", "a transfer on its way is taken for a stall", SIMULATED,
          "self._nursery.start_soon(self._submit_at,",
          "self._active -= 1; self._nursery.start_soon(self._submit_at,"),

    Fault(7, "plain", "two calls share their transfers' keys", RUN,
          "self._keys_given += edges", "self._keys_given = edges"),
    Fault(7, "threaded", "a recursion goes breadth first", "scheduler/backends/depth_first.py",
          "strand.depth > OUTERMOST", "False"),
    Fault(7, "simulated", "a link makes an array contiguous", SIMULATED,
          "_InTransit(value,", "_InTransit(value.copy() if hasattr(value, 'flags') else value,"),

    Fault(8, "plain", "a result may be an argument or another result", VALUES,
          " and (owner := _owner_id(value)) not in taken", ""),
    Fault(8, "mixed", "a variable keeps the caller's array", "devices/kernels/variables.py",
          "frozen_copy(value), is_lent", "value, is_lent"),

    Fault(9, "plain", "a free slot wakes every waiting caller", "scheduler/runtime/slots.py",
          "and self.waiting.unpark()", "and self.waiting.unpark_all()"),
    Fault(9, "threaded", "a call from within an op needs a slot of its own", RUNS,
          "isdisjoint(enclosing_runs.get())", "isdisjoint(())"),

    Fault(10, "plain", "an attr's text is quoted but not escaped", "scheduler/compiler/module.py",
          "text := ascii(value)", "text := f\"'{value}'\" if type(value) is str else ascii(value)"),
    Fault(10, "threaded", "a path's links are not followed before it is checked",
          "devices/kernels/context.py", "realpath(folder / path)", "abspath(folder / path)"),
    Fault(10, "simulated", "a folder whose name starts with the model's counts as inside",
          "devices/kernels/context.py",
          "resolved.is_relative_to(folder)", "str(resolved).startswith(str(folder))"),

    Fault(11, "plain", "steps do not take turns", ISOLATION,
          "if any(step.access.excludes(rival.access) for rival in rivals):", "if False:"),
    Fault(11, "threaded", "a cancelled step's writes stand", RUNS,
          "self.isolation.end(call, is_kept=is_kept)", "self.isolation.end(call, is_kept=True)"),
    Fault(11, "simulated", "a reader sees a step that commits while it runs", ISOLATION,
          "step.commit(readers)", "step.commit(())"),
    Fault(11, "simulated", "a scatter keeps no record of the rows that it changes",
          "devices/kernels/variables.py", "self.before_changing(partial(self._saved, part))",
          "pass"),
    Fault(11, "plain", "a loop that polls never catches up", "scheduler/ops/calls.py",
          "yield from run.poll(has_a_flag or is_stalled)", "pass"),

    Fault(12, "plain", "an op whose result is unused is no barrier", "scheduler/tracing/effects.py",
          "if is_unused or node.name in fences", "if node.name in fences"),
    Fault(12, "threaded", "plain ops run in the order in which results are needed",
          "scheduler/passes/order.py", "if len(held) < 2:", "if held or not held:"),

    Fault(13, "plain", "a guard does not look at plain values",
          "scheduler/tracing/specialization.py",
          'source.require("{0} is {1}[0] or {1}[1]({0}, {1}[0])", (value, are_same))', "pass"),
    Fault(13, "simulated", "a guard does not look at a container's length",
          "scheduler/tracing/traversal.py", "if test := objects.test_of_keys(cls, found):",
          "if test := None:"),

    Fault(14, "plain", "a run does not wait for its reader", STREAMS,
          "while self._output.is_full:", "while False:"),
    Fault(14, "threaded", "a buffer gives its newest value", "scheduler/runtime/buffers.py",
          "self._values.popleft()", "self._values.pop()"),
    Fault(14, "mixed", "a receive can be cancelled after it has taken its value",
          "rendezvous/signals.py", "cancel_shielded_checkpoint()", "checkpoint()"),
    Fault(14, "simulated", "leaving a block does not wait for its run to end", PRODUCER,
          "NOTHING_YET if self.is_running else None", "None"),

    Fault(15, "plain", "results come in the order in which calls end", MAPPING,
          "index if self._is_ordered else self._calls_ended", "self._calls_ended"),
    Fault(15, "threaded", "the limit counts only the calls in flight", MAPPING,
          "self._items_read - self._results_read <", "self._items_read - self._calls_ended <"),
    Fault(15, "simulated", "calls start in any order", MAPPING,
          "self._unstarted.popleft()", "self._unstarted.pop()"),

    Fault(16, "plain", "a result that mixes the rows is cut up all the same",
          "scheduler/passes/rows/analysis.py", "require(layout is SHARED)",
          "return None if layout is SHARED else Cut(0, 1)"),
    Fault(16, "plain", "calls join though their other arguments differ", RECIPES,
          "else _identity(x) for", "else None for"),
    Fault(16, "mixed", "members get views of the batch's results", RECIPES,
          'np.array(x, order="C") for x in parts', "x for x in parts"),
    Fault(16, "simulated", "a batch has its earliest member's deadline", BATCHER,
          "max(member.deadline for", "min(member.deadline for"),
    Fault(16, "threaded", "the last member leaves its batch running", BATCHER,
          "await batch.ended.wait()", "pass"),
]
# fmt: on
