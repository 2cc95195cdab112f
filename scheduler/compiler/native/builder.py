"""What rules write a program's steps with."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devices.dtypes import FLOAT16, FLOAT32, INT64, DType, name_of
from devices.kernels.operands import MAX_RANK
from devices.shapes import MAX_TENSOR_BYTES
from devices.weights import Layout
from scheduler.compiler.native.codegen.operations import OPERATIONS
from scheduler.compiler.native.codegen.target import Target
from scheduler.compiler.native.packing import LookupMatrix, Packed, Packing, Widened
from scheduler.compiler.native.steps import (
    CAST,
    LITERAL,
    LOAD,
    Check,
    Nest,
    Shift,
    Step,
    Store,
    Term,
)
from scheduler.compiler.native.symbols import Size, equal, settled
from scheduler.compiler.native.views import Buffer, View, broadcast_shapes

_FEW_ELEMENTS = 64


class Refusal(Exception):
    """The reason why a node is left to NumPy. One that would fail is left to fail there."""


class NotKnown(Refusal):
    """A node's shapes depend on the value of one of its inputs, which only a run can find."""

    def __init__(self, view: View, name: str) -> None:
        super().__init__(f"Its input {name!r} depends on data.")
        self.view = view


def known(view: View, name: str) -> NDArray[Any]:
    """An input's elements, any of which may be a symbol."""
    if (value := view.known) is None:
        raise NotKnown(view, name)
    return value


def constant(view: View, name: str) -> NDArray[Any]:
    """The value of an input such as an axis. Each value that calls give it gets its own plan."""
    value = known(view, name)
    if not value.dtype.hasobject:
        return value
    return np.array([*map(settled, value.flat)], view.dtype).reshape(value.shape)


class StepBuilder:
    def __init__(self, target: Target, *, is_int8: bool = False) -> None:
        self.target, self.is_int8 = target, is_int8
        self.has_quantized = False
        self.steps: list[Step] = []  # The block that is being written.
        self._outer: list[list[Step]] = []  # The blocks around it.
        self._floor = 0  # The depth of the innermost branch, which no work is moved out of.
        self.translated = 0  # How many nodes.
        # How much work NumPy would have: its nodes that compute, and their elements.
        self.computing = 0
        self.elements: Size = 0
        self.multiplications: Size = 0
        self.has_loop = False
        self.tensor_bytes: dict[Size, None] = {}  # The sizes of NumPy's tensors, had it run.
        # For each copy of a weight: the original, and the layout that it is wanted in.
        self.forms: dict[Buffer, tuple[Buffer, Layout]] = {}
        self._forms: dict[tuple[Buffer, Layout], Buffer] = {}
        self.tables: dict[Hashable, Any] = {}  # What several nodes may share.
        # What is known of how some tensors were made, for the rules that can use it.
        self.unpadded: dict[View, tuple[View, Sequence[Sequence[Size]]]] = {}
        self.made_by: dict[View, tuple[str, Sequence[View]]] = {}  # An operation, and its operands.
        self.softmaxes: dict[Buffer, tuple[View, View]] = {}  # Its weights, and each row's factor.
        self.joins: dict[View, Any] = {}
        self.patched: dict[View, Any] = {}
        self.roots: dict[Buffer, frozenset[int]] = {}  # The integer arguments that decide it.

    @property
    def depth(self) -> int:
        return len(self._outer)

    @contextmanager
    def writing(self, block: list[Step], *, repeats: bool) -> Iterator[None]:
        """Write a block of a loop, or else a branch."""
        before = self.steps, self._outer, self._floor
        self.steps, self._outer = block, [*self._outer, self.steps]
        self._floor = self._floor if repeats else self.depth
        try:
            yield
        finally:
            self.steps, self._outer, self._floor = before

    @contextmanager
    def hoisted(self, views: Iterable[View]) -> Iterator[None]:
        """Write outside each loop that changes none of these."""
        before = self.steps, self._outer
        depth = max([self._floor, *(view.buffer.depth for view in views)])
        if depth < self.depth:
            self.steps, self._outer = self._outer[depth], self._outer[:depth]
        try:
            yield
        finally:
            self.steps, self._outer = before

    def is_invariant(self, view: View) -> bool:
        """Whether it is read in a loop that does not change it."""
        return max(self._floor, view.buffer.depth) < self.depth

    def checked_shape(self, sizes: Sequence[Size], dtype: DType) -> tuple[Size, ...]:
        """Vet sizes that come from data."""
        if len(sizes) > MAX_RANK or any(size < 0 for size in sizes):
            raise ValueError(f"{list(sizes)} is no shape.")
        shape = tuple(0 if equal(size, 0) else size for size in sizes)
        count = math.prod(size for size in shape if size != 0)
        if count >= MAX_TENSOR_BYTES // max(dtype.itemsize, 4):  # Threads count cells in 31 bits.
            raise Refusal("It makes too large a tensor.")
        self.tensor_bytes[math.prod(shape) * dtype.itemsize] = None
        return shape

    def scratch(self, shape: Sequence[Size], dtype: DType) -> View:
        shape = self.checked_shape(shape, dtype)
        return View.whole(Buffer(dtype, math.prod(shape), depth=self.depth), shape)

    def scratch_like(self, view: View, dtype: DType) -> View:
        """A scratch buffer with a view's axis order in memory, so a transpose moves nothing."""
        order = view.order
        ordered = self.scratch([view.shape[axis] for axis in order], dtype)
        return ordered.transpose([order.index(axis) for axis in range(view.rank)])

    def filled(self, shape: Sequence[Size], value: Size, dtype: DType) -> View:
        return View.of_sizes(value, dtype).broadcast(self.checked_shape(shape, dtype))

    def apply(self, op: str, *operands: View | Size, dtype: DType | None = None) -> View:
        """An operation on operands that broadcast. Numbers take the dtype of the last view."""
        given = [operand for operand in operands if isinstance(operand, View)][-1].dtype
        if op != CAST:
            self._check(op, given)
        views = [o if isinstance(o, View) else View.of_sizes(o, given) for o in operands]
        shape = broadcast_shapes(*(view.shape for view in views))
        views = [view.broadcast(shape) for view in views]
        largest = min(views, key=lambda view: view.strides.count(0))
        result = self.scratch_like(largest, given if dtype is None else dtype)
        order = result.order
        reads = [_read(view.transpose(order)) for view in views]
        terms = [*dict.fromkeys(reads)]
        terms.append(Term(op, result.dtype, tuple(map(terms.index, reads))))
        self._nest(result.transpose(order), terms)
        self.made_by[result] = op, views
        return result

    def cast(self, view: View, dtype: DType) -> View:
        if FLOAT16 in (view.dtype, dtype) and not self.target.converts_float16:
            raise Refusal("This CPU has no instructions for float16.")
        return view if view.dtype == dtype else self.apply(CAST, view, dtype=dtype)

    def widened(self, view: View) -> View:
        """A view of a narrow type as float32, which is no work for the program if it is steady."""
        if not view.is_steady or view.is_empty:
            return self.cast(view, FLOAT32)
        if view.constant is not None and view.size <= _FEW_ELEMENTS:
            return View.of(view.constant.astype(FLOAT32))
        original, layout = self.original_of(view)
        layout = Packed.by(*layout.packings, Widened(view.dtype))
        wide = self.form(original, layout, FLOAT32, [view.buffer.size])
        return View(wide.buffer, view.shape, view.strides, view.offset)

    def assign(self, target: View, source: View) -> None:
        order = target.order
        read = _read(source.broadcast(target.shape).transpose(order))
        self._nest(target.transpose(order), [read])

    def fold_rows(self, op: str, source: View, target: View) -> None:
        """Combine along the last axis, which is not empty, and has size one in `target`."""
        self._check(op, source.dtype)
        self._nest(target.broadcast(source.shape), [_read(source)], fold=op)

    def copy(self, view: View) -> View:
        result = self.scratch(view.shape, view.dtype)
        self.assign(result, view)
        return result

    def pack(self, weights: View, width: int | None = None) -> View:
        """A contiguous copy of a steady view, which is no work for the program."""
        packing = Packing(weights.shape, weights.strides, weights.offset, width)
        shape = self.checked_shape(packing.packed_shape, weights.dtype)
        original, earlier = self.original_of(weights)
        return self.form(original, Packed.by(*earlier.packings, packing), weights.dtype, shape)

    def original_of(self, weights: View) -> tuple[Buffer, Packed]:
        """The weight that a steady view is of, and the layout in which the view finds it."""
        original, layout = self.forms.get(weights.buffer, (weights.buffer, Packed.by()))
        assert isinstance(layout, Packed)
        return original, layout

    def form(self, original: Buffer, layout: Layout, dtype: DType, shape: Sequence[int]) -> View:
        """A weight in a layout."""
        if (original, layout) not in self._forms:
            form = Buffer(dtype, math.prod(shape), source=original.source, is_steady=True)
            self._forms[original, layout], self.forms[form] = form, (original, layout)
        return View.whole(self._forms[original, layout], shape)

    def table(self, matrix: View) -> View:
        """What a Gather step reads a weight's rows through."""
        return self.form(matrix.buffer, LookupMatrix.of(*matrix.shape), INT64, [2])

    def contiguous(self, view: View) -> View:
        if view.is_contiguous:
            return view
        return self.pack(view) if view.is_steady else self.copy(view)

    def with_contiguous_rows(self, view: View) -> View:
        return view if view.has_contiguous_rows else self.contiguous(view)

    def reshape(self, view: View, shape: Sequence[Size]) -> View:
        if not equal(math.prod(shape), view.size):
            raise ValueError(f"Cannot reshape {list(view.shape)} to {list(shape)}.")
        reshaped = view.reshape(shape) or self.contiguous(view).reshape(shape)
        assert reshaped is not None
        return reshaped

    def check(self, indices: View, limit: Size) -> None:
        """Native code gives up unless each is in [0, limit). NumPy then words the error."""
        if not indices.is_empty:
            self.steps.append(Check(self.contiguous(indices), limit))

    def shifted(self, view: View, index: View, stride: Size) -> View:
        """The view, moved by so many strides. It is no copy, and must stay within its buffer."""
        if view.is_empty or stride == 0:
            return view
        if (position := index.known) is not None:
            return view.restrided(view.shape, view.strides, position.item() * stride)
        part = Buffer(view.dtype, view.buffer.size, parent=view.buffer, depth=self.depth)
        self.steps.append(Shift(index, View(view.buffer, (2,), (stride,)), part))
        return View(part, view.shape, view.strides, view.offset)

    def row_at(self, rows: View, index: View) -> View:
        """The view `rows[index]`, which copies nothing."""
        if not equal(index.size, 1) or rows.is_empty:
            raise Refusal("It must index a tensor that has elements, with one index.")
        if (position := index.known) is None:
            self.check(index, rows.shape[0])
        elif not 0 <= position.item() < rows.shape[0]:
            raise Refusal("Its index is out of range.")
        return self.shifted(rows.row(0), index, rows.strides[0])

    def _nest(self, target: View, terms: Sequence[Term], fold: str | None = None) -> None:
        if not target.is_empty:
            store = Store(len(terms) - 1, target, fold)
            self.steps.append(Nest(target.shape, tuple(terms), (store,)))

    def _check(self, op: str, dtype: DType) -> None:
        if dtype not in OPERATIONS[op].dtypes:
            raise Refusal(f"It has no native code for {name_of(dtype)}.")


def _read(view: View) -> Term:
    value = view.buffer.value
    is_one_element = view.strides.count(0) == view.rank and type(view.offset) is int
    if value is None or not is_one_element or view.is_empty:
        return Term(LOAD, view.dtype, view=view)
    bits = value[view.offset].view(f"i{value.itemsize}")
    return Term(LITERAL, view.dtype, bits=int(bits))
