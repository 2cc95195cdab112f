"""A compiled program, its table for one set of shapes, and the memory that a run of it works in."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice, starmap
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from devices.dtypes import INT64, UINT8
from devices.kernels import Waits
from devices.shapes import max_tensor_bytes
from devices.sharing import note_break
from devices.weights import Layout, Weight, as_weight
from scheduler.compiler.native.assembly import assemble, kernels, pace
from scheduler.compiler.native.builder import StepBuilder
from scheduler.compiler.native.codegen.driver import FINISHED, NOT_IN_C_ORDER, Header, Instruction
from scheduler.compiler.native.codegen.launch import Base, Start
from scheduler.compiler.native.fusion import optimize
from scheduler.compiler.native.memory import ScratchPlan
from scheduler.compiler.native.packing import Packed, pack_all
from scheduler.compiler.native.steps import walk
from scheduler.compiler.native.symbols import Size, deferred_items, is_static
from scheduler.compiler.native.views import Buffer, Ints, View, aligned_empty
from scheduler.compiler.picking import picker
from scheduler.ops.protocol import RunContext

MAX_IDLE_BLOCKS = 4
MIN_IDLE_LIMIT = 64 << 20
_COPIED_AT_ONCE = 1 << 18  # Elements of an argument that is not in C order.


class Binding(NamedTuple):
    """A program's table for one set of shapes. Runs only read it."""

    table: NDArray[Any]
    address: int
    computed: Sequence[NDArray[Any]]  # The table points into these.
    scratch_bytes: int
    largest_tensor_bytes: int
    total_bytes: int  # Of the scratch and the results.
    results: Sequence[tuple[Ints, Any]]  # The shape and the dtype of each.

    @property
    def nbytes(self) -> int:
        return self.table.nbytes + sum(array.nbytes for array in self.computed)


class Scratch:
    """One runtime's blocks of scratch memory. A run has one to itself, whatever its program."""

    def __init__(self) -> None:
        self._idle: list[NDArray[Any]] = []

    def take(self, size: int) -> NDArray[Any]:
        if size > MIN_IDLE_LIMIT and size > _idle_limit():
            return aligned_empty((size,), UINT8)
        try:
            block = self._idle.pop()
        except IndexError:
            return aligned_empty((size,), UINT8)
        if len(block) >= size:
            return block
        # Pages that are never touched cost nothing, and sizes that creep up then seldom move it.
        return aligned_empty((min(size + size // 2, _idle_limit()),), UINT8)

    def give_back(self, block: NDArray[Any]) -> None:
        is_kept = len(block) <= MIN_IDLE_LIMIT or len(block) <= _idle_limit()
        if is_kept and len(self._idle) < MAX_IDLE_BLOCKS:
            self._idle.append(block)

    @staticmethod
    @contextmanager
    def open() -> Iterator["Scratch"]:
        scratch = Scratch()
        yield scratch
        scratch._idle.clear()


def _idle_limit() -> int:
    """The largest block to keep. One that is kept counts towards no later run's limit."""
    return max(MIN_IDLE_LIMIT, max_tensor_bytes.get() // (4 * MAX_IDLE_BLOCKS))


class NativeProgram:
    """The builder's steps as native code, for all the shapes that its guards admit.

    A run is given its scratch, its results, its inputs and its weights, whose addresses become its
    first bases. One more is zero, for constants, and the rest are for parts that steps shift.
    """

    def __init__(self, name: str, builder: StepBuilder, results: Sequence[View]) -> None:
        """Compile a builder's steps. Each of the results is the whole of a scratch buffer."""
        from scheduler.compiler.native import workers  # This loads LLVM.

        self.name, self._drive = name, workers.drive
        outputs = [view.buffer for view in results]
        block = optimize(builder.steps, outputs)
        views = (view for step in walk(block) for view in (*step.loads(), *step.targets()))
        used = dict.fromkeys(view.buffer for view in views)
        inputs = [b for b in used if isinstance(b.source, int) and not b.is_steady]
        weights = [b for b in used if isinstance(b.source, int) and b.is_steady]
        own = [b for b in used if b in builder.forms and not isinstance(b.source, int)]
        layouts = {b: builder.forms[b][1] if b in builder.forms else Packed.by() for b in used}
        self._inputs = picker([cast(int, buffer.source) for buffer in inputs])
        self._weights: list[tuple[Any, Layout]] = [(b.source, layouts[b]) for b in weights]
        pack_all([(as_weight(buffer.source), layouts[buffer]) for buffer in own])
        self._own_forms = [as_weight(buffer.source).forms[layouts[buffer]] for buffer in own]
        self._constants = [b for b in used if isinstance(b.source, np.ndarray)]  # To keep them.
        self._computed = [b for b in used if b.computed]
        self._scratch = ScratchPlan(block, outputs)

        arrays = [*outputs, *inputs, *weights, *own]
        zero = 1 + len(arrays)
        bases = dict.fromkeys([*self._constants, *self._computed], zero)
        bases |= {buffer: base for base, buffer in enumerate(arrays, 1)}
        parts = [buffer for buffer in used if buffer.parent]
        bases |= {buffer: base for base, buffer in enumerate(parts, zero + 1)}
        self._bases_bytes = 8 * (zero + 1 + len(parts))
        calls = assemble(block, builder.target)
        words: list[Any] = [*Header(workers.POOL, len(calls), zero)]
        arguments: list[Any] = []
        self.is_shared = False
        addresses = kernels([call.launch for call in calls])
        for number, (call, kernel) in enumerate(zip(calls, addresses, strict=True)):
            launch = call.launch
            piece, grain, time = deferred_items(
                3, pace, builder.target, launch.is_serial, launch.cells, launch.time
            )
            distance = (len(calls) - number) * len(Instruction._fields) + len(arguments)
            words += Instruction(kernel, distance, launch.cells, piece, grain, time, call.target)
            arguments += launch.words()
            self.is_shared |= grain != 0
        self._lay_out([*words, *arguments], bases)
        self._results = [(view.rank, view.dtype) for view in results]
        # What a binding is made from, as `bind` takes it.
        self.sizes: list[Size] = [
            *self._symbols,
            *(buffer.nbytes for buffer in self._scratch.buffers),
            *(size for buffer in self._computed if buffer.computed for size in buffer.computed[1]),
            *(size for view in results for size in view.shape),
            *builder.tensor_bytes,
            sum(buffer.size for buffer in self._computed),
        ]

    def _lay_out(self, words: list[Any], bases: Mapping[Buffer, int]) -> None:
        """Make a table of what is the same for all shapes, and note where the rest goes."""
        moved = {b: n for n, b in enumerate([*self._scratch.buffers, *self._computed])}
        symbols: dict[Size, int] = {}
        relocations, places = [], []
        for place, word in enumerate(words):
            if isinstance(word, Base):
                word = bases.get(word.buffer, 0)
            elif isinstance(word, Start):
                buffer, word = word
                if buffer in moved:
                    relocations.append((place, moved[buffer]))
                elif buffer.value is not None:
                    word += buffer.value.ctypes.data
            if not is_static(word):
                places.append((place, symbols.setdefault(word, len(symbols))))
                word = 0
            words[place] = word
        self._table = np.array(words, INT64)
        self._symbols = [*symbols]
        self._symbol_places = np.array(places, np.intp).reshape(-1, 2).T
        self._relocations = np.array(relocations, np.intp).reshape(-1, 2).T

    def bind(self, sizes: Sequence[Any]) -> Binding:
        """The table for a call in which `self.sizes` have these values."""
        values = iter(sizes[:-1])

        def take(count: int) -> list[Any]:
            return [*islice(values, count)]

        table = self._table.copy()
        places, numbers = self._symbol_places
        table[places] = np.array(take(len(self._symbols)), INT64)[numbers]
        starts, end = self._scratch.offsets(take(len(self._scratch.buffers)), self._bases_bytes)
        computed = [
            np.ascontiguousarray(function(*take(len(operands))))
            for function, operands in (b.computed for b in self._computed if b.computed)
        ]
        places, numbers = self._relocations
        table[places] += np.array([*starts, *(a.ctypes.data for a in computed)], INT64)[numbers]
        results = [(tuple(take(rank)), dtype) for rank, dtype in self._results]
        total = end + sum(math.prod(shape) * dtype.itemsize for shape, dtype in results)
        largest = max(values, default=0)
        return Binding(table, table.ctypes.data, computed, end, largest, total, results)

    def elements_computed(self, sizes: Sequence[Any]) -> int:
        """How many `bind` would make for such a call, which is most of its work."""
        count: int = sizes[-1]
        return count

    def forms(self, args: Sequence[Any]) -> list[Any] | None:
        """The weights as the kernels read them, or None if one has yet to be packed."""
        try:
            return [args[source].forms[layout] for source, layout in self._weights]
        except KeyError:
            return None

    def wanted(self, args: Sequence[Any]) -> list[tuple[Weight, Layout]]:
        """The forms that `forms` lacks."""
        pairs = ((args[source], layout) for source, layout in self._weights)
        return [(weight, layout) for weight, layout in pairs if layout not in weight.forms]

    def run(
        self,
        run: RunContext,
        binding: Binding,
        args: Sequence[Any],
        forms: list[Any],
        scratch: Scratch,
    ) -> Waits[list[Any] | None]:
        """The results, or None if a check has failed."""
        inputs = [*map(np.asarray, self._inputs(args))]
        results = [*starmap(np.empty, binding.results)]
        block = scratch.take(binding.scratch_bytes)
        try:
            arrays = (block, *results, *inputs, *forms, *self._own_forms)
            if (position := self._drive(binding.address, arrays, 0)) == NOT_IN_C_ORDER:
                for number, array in enumerate(inputs):
                    if not array.flags.c_contiguous:
                        inputs[number] = yield from _in_c_order(run, array)
                arrays, position = (block, *results, *inputs, *forms, *self._own_forms), 0
            while position >= 0:
                note_break()
                if run.clock() > run.slice_end:
                    yield
                position = self._drive(binding.address, arrays, position)
        finally:
            scratch.give_back(block)
        return results if position == FINISHED else None

    def run_at_once(
        self,
        binding: Binding,
        args: Sequence[Any],
        forms: list[Any],
        scratch: Scratch,
        clock: Callable[[], float],
        end: float,
    ) -> list[Any] | None:
        """As `run`, but give up where that would yield, or copy an argument."""
        results = [*starmap(np.empty, binding.results)]
        block, position = scratch.take(binding.scratch_bytes), 0
        arrays = (block, *results, *map(np.asarray, self._inputs(args)), *forms, *self._own_forms)
        while (position := self._drive(binding.address, arrays, position)) >= 0 and clock() <= end:
            pass
        scratch.give_back(block)
        return results if position == FINISHED else None


def _in_c_order(run: RunContext, array: NDArray[Any]) -> Waits[NDArray[Any]]:
    """A copy, made in parts between which the slice may end."""
    copy = np.empty(array.shape, array.dtype)
    parts = [(array, copy)]
    while parts:
        source, target = parts.pop()
        if source.size <= _COPIED_AT_ONCE:
            target[...] = source
        else:
            longest = int(np.argmax(source.shape))
            parts += zip(*(np.array_split(a, 2, longest) for a in (source, target)), strict=True)
        if run.clock() > run.slice_end:
            yield
    return copy
