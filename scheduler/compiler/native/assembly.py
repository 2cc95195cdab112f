"""From steps to the instructions that the driver runs."""

from collections.abc import Hashable, Sequence

from attrs import define

from scheduler.compiler.native.codegen import indexing, quantized, winograd
from scheduler.compiler.native.codegen.driver import TURN_TIME
from scheduler.compiler.native.codegen.launch import LAUNCH_TIME, WORTH_SHARING, Launch, task_time
from scheduler.compiler.native.codegen.sweep import launch_sweep, launch_test
from scheduler.compiler.native.codegen.target import Target
from scheduler.compiler.native.codegen.tiles import launch_tiles
from scheduler.compiler.native.steps import (
    WINOGRAD,
    Block,
    Check,
    Choice,
    Dequantize,
    Gather,
    Nest,
    Quantize,
    Scan,
    Scatter,
    Shift,
    TransformSquares,
)
from scheduler.compiler.native.symbols import ceil_div

# Workers may be busy elsewhere, so a turn's length counts on no more threads than this.
_DEPENDABLE_THREADS = 8
_FAILURE = 1 << 31  # Past the end of any program.

_addresses: dict[Hashable, int] = {}  # Kernels' code by signature, so none is written twice.


@define
class Invocation:
    launch: Launch
    target: int = _FAILURE  # The number of the call to go on with, if the kernel says to jump.


def assemble(block: Block, target: Target) -> list[Invocation]:
    (assembler := _Assembler(target, [])).add_block(block)
    return assembler.calls


@define
class _Assembler:
    target: Target
    calls: list[Invocation]

    def add(self, *launches: Launch) -> Invocation:
        self.calls.extend(map(Invocation, launches))
        return self.calls[-1]

    def add_block(self, steps: Block) -> None:
        for step in steps:
            match step:
                case Nest() if step.head and step.head.kind == WINOGRAD:
                    self.add(winograd.launch_outputs(step, self.target))
                case TransformSquares():
                    self.add(winograd.launch_inputs(step, self.target))
                case Nest():
                    self.add(*(launch_tiles if step.head else launch_sweep)(step, self.target))
                case Gather():
                    self.add(indexing.launch_gather(step))
                case Scatter():
                    self.add(indexing.launch_scatter(step))
                case Scan():
                    self.add(indexing.launch_scan(step))
                case Quantize():
                    self.add(quantized.launch_quantize(step, self.target))
                case Dequantize():
                    self.add(quantized.launch_dequantize(step))
                case Check():
                    self.add(indexing.launch_check(step))
                case Shift():
                    self.add(indexing.launch_shift(step))
                case Choice():
                    (self.add_loop if step.repeats else self.add_branch)(step)

    def add_loop(self, loop: Choice) -> None:
        """The test comes last, so that a trip takes one jump. A counter's kernel makes its own."""
        enter, start = self.add(indexing.launch_jump()), len(self.calls)
        self.add_block(loop.if_true)
        match loop.if_true, loop.test:
            case [*_, Nest() as last], [] if test := launch_test(last, loop.flag):
                self.calls[-1] = Invocation(test, start)
        enter.target = len(self.calls)
        self.add_block(loop.test)
        self.add(indexing.launch_jump(loop.flag)).target = start

    def add_branch(self, branch: Choice) -> None:
        skip = self.add(indexing.launch_jump(branch.flag))
        self.add_block(branch.if_false)
        leave = self.add(indexing.launch_jump())
        skip.target = len(self.calls)
        self.add_block(branch.if_true)
        leave.target = len(self.calls)


def pace(target: Target, is_serial: bool, cells: int, time: float) -> tuple[int, int, int]:
    """An instruction's piece, grain and time, for a launch of so many cells."""
    if not cells:
        return 0, 0, 1
    is_shared = not is_serial and target.threads > 1 and cells > 1 and time >= WORTH_SHARING
    speedup = min(target.threads, _DEPENDABLE_THREADS) if is_shared else 1
    pieces = max(ceil_div(int(time), 2 * TURN_TIME * speedup), 1)
    piece = min(max(ceil_div(cells, pieces), 4 * speedup if is_shared else 1), cells)
    piece_time = max(time * piece / cells, LAUNCH_TIME)
    grain = max(int(piece * task_time(piece_time, target) / piece_time), 1) if is_shared else 0
    return piece, grain, int(piece_time / speedup)


def kernels(launches: Sequence[Launch]) -> list[int]:
    """The address of each launch's machine code, which is compiled if need be."""
    from scheduler.compiler.native.codegen import machine  # This loads LLVM.

    signatures = [launch.signature for launch in launches]
    new = {s: launch for s, launch in zip(signatures, launches, strict=True) if s not in _addresses}
    loaded = machine.load([launch.code() for launch in new.values()])
    _addresses.update(zip(new, loaded, strict=True))
    return [_addresses[signature] for signature in signatures]
