"""What a native program does, step by step. Nodes are translated to these, and these are fused."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, TypeAlias

from attrs import frozen

from devices.dtypes import DType
from scheduler.compiler.native.symbols import Size
from scheduler.compiler.native.views import Buffer, Ints, Sizes, View

LOAD, LITERAL, HEAD, CAST = "load", "literal", "head", "cast"
PRODUCT, DEPTHWISE, WINOGRAD = "product", "depthwise", "winograd"
PADDING = -(2**31)  # In a table of taps.


class Term(NamedTuple):
    """One value of a formula: one of the four kinds above, or an operation on earlier terms."""

    op: str
    dtype: DType
    arguments: Ints = ()
    view: View | None = None  # What a load reads.
    bits: int = 0  # A literal's.


class Store(NamedTuple):
    """Where a term is written. With `fold`, a row's terms are combined into one place."""

    term: int
    view: View
    fold: str | None = None


@frozen(eq=False)
class Head:
    """The start of a formula: for each (*batch, row, column), a result of many taps.

    A table says where in `source` each tap of each row begins. Without one, a row has one tap. A
    PRODUCT multiplies `depth` elements from there by weights. DEPTHWISE multiplies only the
    column's own element. Any other kind names an operation, which combines the column's own.
    But WINOGRAD turns [places, squares, columns] into images, with `depth` for a square's side.
    """

    kind: str
    source: View  # [*batch], or without a table [*batch, rows]
    table: View | None  # [taps, rows and a few more]
    padding: View | None  # What a tap that is PADDING reads, if any may be.
    initial: float = 0.0
    depth: Size = 1
    weights: View | None = None  # [*batch, taps * depth, columns], unless they are packed
    is_packed: bool = False  # As [*batch, panels, taps * depth, the columns of a panel].
    is_large: bool = False  # Whether the weights are known to be, though their sizes may be open.


@frozen(eq=False, slots=False)
class _Step:
    def loads(self) -> Sequence[View]:
        return ()

    def targets(self) -> Sequence[View]:
        return ()

    @cached_property
    def reads(self) -> frozenset[Buffer]:
        """A view of a part also reads that part's address."""
        parts = [view.buffer for view in (*self.loads(), *self.targets()) if view.buffer.parent]
        return frozenset([*parts, *(view.buffer.root for view in self.loads())])

    @cached_property
    def writes(self) -> frozenset[Buffer]:
        return frozenset(view.buffer.root for view in self.targets())


@frozen(eq=False, slots=False)
class Nest(_Step):
    """Evaluate a formula at every index of a shape, which all its views have."""

    shape: Sizes
    terms: tuple[Term, ...]
    stores: tuple[Store, ...]
    head: Head | None = None

    def loads(self) -> list[View]:
        return [*(term.view for term in self.terms if term.view), *self.head_loads()]

    def head_loads(self) -> list[View]:
        head = self.head
        views = (head.source, head.table, head.padding, head.weights) if head else ()
        return [view for view in views if view]

    def targets(self) -> list[View]:
        return [store.view for store in self.stores]

    @property
    def folds(self) -> bool:
        return any(store.fold for store in self.stores)


class _OneTarget(_Step):
    target: View

    def targets(self) -> list[View]:
        return [self.target]


@frozen(eq=False, slots=False)
class Gather(_OneTarget):
    """The step `target[i, j] = source[i, indices[j]]`, for contiguous rows and valid indices."""

    source: View
    indices: View
    target: View
    from_table: bool = False  # `source` is then what the layout `LookupMatrix` makes of one matrix.

    def loads(self) -> list[View]:
        return [self.source, self.indices]


@frozen(eq=False, slots=False)
class Scatter(_OneTarget):
    """Combine each row of `updates` into the row of `target` that its index names, in order."""

    updates: View
    indices: View
    target: View
    op: str | None  # None to overwrite.

    def loads(self) -> list[View]:
        return [self.updates, self.indices, self.target]


@frozen(eq=False, slots=False)
class Scan(_OneTarget):
    """The running result of an operation along the last of three axes."""

    source: View
    target: View
    op: str

    def loads(self) -> list[View]:
        return [self.source]


@frozen(eq=False, slots=False)
class TransformSquares(_Step):
    """Winograd's transform of images. A square's flag is 1 if it has a value that is too large."""

    source: View
    zeros: View  # A pixel of padding.
    target: View
    flags: View
    side: int
    before: Sizes  # The padding above and to the left.

    def loads(self) -> list[View]:
        return [self.source, self.zeros]

    def targets(self) -> list[View]:
        return [self.target, self.flags]


@frozen(eq=False, slots=False)
class Quantize(_Step):
    """Turn [rows, parts, length] into bytes, with a step and a level of zero for each row."""

    source: View
    target: View
    steps: View
    zeros: View

    def loads(self) -> list[View]:
        return [self.source]

    def targets(self) -> list[View]:
        return [self.target, self.steps, self.zeros]


@frozen(eq=False, slots=False)
class Dequantize(_OneTarget):
    """Give the columns of a quantized matrix that valid indices name, as rows of floats."""

    panels: View
    steps: View
    indices: View
    target: View

    def loads(self) -> list[View]:
        return [self.panels, self.steps, self.indices]


@frozen(eq=False, slots=False)
class Check(_Step):
    """Give up unless all of some contiguous indices are in [0, limit)."""

    indices: View
    limit: Size

    def loads(self) -> list[View]:
        return [self.indices]


@frozen(eq=False, slots=False)
class Shift(_Step):
    """Make `part` begin at the element of `starts` that an index names."""

    index: View
    starts: View
    part: Buffer

    def loads(self) -> list[View]:
        return [self.index, self.starts]

    @cached_property
    def writes(self) -> frozenset[Buffer]:
        return frozenset([self.part])


@frozen(eq=False, slots=False)
class Choice(_Step):
    """Run `test`, then one of two blocks as `flag` says; with `repeats`, again while it is true."""

    test: "Block"
    flag: View
    if_true: "Block"
    if_false: "Block" = ()
    repeats: bool = False

    def loads(self) -> list[View]:
        return [self.flag]

    def map(self, function: Callable[["Block"], "Block"]) -> "Choice":
        test, if_true, if_false = map(function, (self.test, self.if_true, self.if_false))
        return Choice(test, self.flag, if_true, if_false, self.repeats)


Step: TypeAlias = (
    Nest
    | Gather
    | Scatter
    | Scan
    | TransformSquares
    | Quantize
    | Dequantize
    | Check
    | Shift
    | Choice
)
Block: TypeAlias = Sequence[Step]


def walk(block: Block) -> Iterator[Step]:
    """Every step, in the order of the code. A choice comes where its flag is read."""
    for step in block:
        if isinstance(step, Choice):
            yield from walk(step.test)
            yield step
            yield from walk([*step.if_true, *step.if_false])
        else:
            yield step


def with_views(nest: Nest, shape: Sizes, change: Callable[[View], View]) -> Nest:
    terms = (term._replace(view=change(term.view)) if term.view else term for term in nest.terms)
    stores = (store._replace(view=change(store.view)) for store in nest.stores)
    return Nest(shape, tuple(terms), tuple(stores), nest.head)
