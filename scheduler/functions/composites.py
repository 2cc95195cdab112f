"""Sparse and ragged values, each of which a graph holds as several plain tensors: its parts."""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from devices.dtypes import INT64, STRING
from devices.errors import invalid
from devices.kernels.coordinates import checked_sparse, positions
from devices.kernels.operands import MAX_RANK, check_min_rank, filled, zeros
from devices.kernels.texts import checked_splits, lengths, runs, splits_of
from scheduler.functions.values import Spec, as_dtype

_VECTOR = Spec(INT64, [None])


@frozen(eq=False, init=False)
class Sparse:
    """A tensor of shape `dense_shape` that has `values[i]` at `indices[i]`, and nothing else."""

    indices: NDArray[Any]
    values: NDArray[Any]
    dense_shape: NDArray[Any]

    def __init__(self, indices: Any, values: Any, dense_shape: Any) -> None:
        dense_shape = _VECTOR.accept(dense_shape, "A Sparse's dense_shape")
        indices = Spec(INT64).accept(indices, "A Sparse's indices")
        if indices.shape == (0,):
            indices = indices.reshape(0, len(dense_shape))
        self.__attrs_init__(indices, _array(values, None), dense_shape)
        self.check()

    @classmethod
    def of_parts(cls, parts: Sequence[Any]) -> Self:
        """Make one from its `parts`, with nothing converted or checked."""
        sparse = cls.__new__(cls)
        sparse.__attrs_init__(*parts)
        return sparse

    @staticmethod
    def from_lists(lists: Any, dtype: Any = None) -> "Sparse":
        """Make one from nested lists. Each innermost list fills its row from the left."""
        return Ragged.from_lists(lists, dtype).to_sparse()

    @property
    def parts(self) -> tuple[Any, ...]:
        """The indices, the values and the dense shape."""
        return self.indices, self.values, self.dense_shape

    @property
    def shape(self) -> tuple[int, ...]:
        """The dense shape, as a tuple."""
        return tuple(self.dense_shape.tolist())

    def check(self) -> None:
        """Raise an Error unless the parts fit together."""
        positions(self.indices, checked_sparse(*self.parts))

    def to_dense(self, fill: Any = None) -> NDArray[Any]:
        """Make an array with `fill` in the gaps: by default zero, or the empty string."""
        dense = _background(self.shape, self.values, fill)
        dense.reshape(-1)[positions(self.indices, self.shape)] = self.values
        return dense

    def to_lists(self) -> Any:
        """Make nested lists, of which each innermost one has its row's values and no gaps."""
        order = positions(self.indices, self.shape).argsort(stable=True)
        counts = zeros(self.shape[:-1], INT64)
        np.add.at(counts.reshape(-1), positions(self.indices[:, :-1], counts.shape), 1)
        rows = _cut(self.values[order].tolist(), splits_of(counts.ravel()))
        return np.fromiter(rows, object, len(rows)).reshape(counts.shape).tolist()


@frozen(eq=False, init=False)
class Ragged:
    """Rows of different lengths: row `i` is `values[row_splits[i]:row_splits[i + 1]]`.

    For more ragged axes, `values` is a Ragged in its turn.
    """

    values: "NDArray[Any] | Ragged"
    row_splits: NDArray[Any]

    def __init__(self, values: Any, row_splits: Any) -> None:
        self.__attrs_init__(
            values if isinstance(values, Ragged) else _array(values, None),
            _VECTOR.accept(row_splits, "A Ragged's row_splits"),
        )
        self.check()

    @classmethod
    def of_parts(cls, parts: Sequence[Any]) -> Self:
        """Make one from its `parts`, with nothing converted or checked."""
        ragged, *nested_splits = parts
        for splits in reversed(nested_splits):
            values, ragged = ragged, cls.__new__(cls)
            ragged.__attrs_init__(values, splits)
        assert isinstance(ragged, cls)
        return ragged

    @staticmethod
    def from_lists(lists: Any, dtype: Any = None, *, ragged_rank: int | None = None) -> "Ragged":
        """Make one from nested lists. By default every axis but the first is ragged."""
        if ragged_rank is not None and not 0 < ragged_rank < MAX_RANK:
            raise invalid(f"A ragged rank must be 1 to {MAX_RANK - 1}, not {ragged_rank}.")
        items, *nested_splits = unnest(lists, ragged_rank)
        return Ragged.of_parts((_array(items, dtype), *nested_splits))

    @property
    def parts(self) -> tuple[Any, ...]:
        """The innermost values, and then each axis's row splits, from the outermost."""
        flat, *inner = self.values.parts if isinstance(self.values, Ragged) else (self.values,)
        return flat, self.row_splits, *inner

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The sizes, with None for each ragged axis."""
        return len(self), None, *self.values.shape[1:]

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    def check(self) -> None:
        """Raise an Error unless the parts fit together."""
        if isinstance(self.values, Ragged):
            self.values.check()
        else:
            check_min_rank(self.values, 1, "values")
        checked_splits(self.row_splits, len(self.values), "row_splits")

    def to_lists(self) -> list[Any]:
        """Make nested lists of the rows."""
        items = self.values.to_lists() if isinstance(self.values, Ragged) else self.values.tolist()
        return _cut(items, self.row_splits)

    def to_dense(self, fill: Any = None) -> NDArray[Any]:
        """Make an array, padding short rows with `fill`: by default zero, or the empty string."""
        values = self.values.to_dense(fill) if isinstance(self.values, Ragged) else self.values
        counts = np.diff(self.row_splits)
        dense = _background((len(self), counts.max(initial=0), *values.shape[1:]), values, fill)
        dense[np.arange(len(self)).repeat(counts), runs(0, counts)] = values
        return dense

    def to_sparse(self) -> Sparse:
        """Make the sparse tensor in which each row is filled from the left."""
        from devices.kernels.ragged import ragged_to_sparse  # Few programs need these kernels.

        values, *nested_splits = self.parts
        return Sparse.of_parts(ragged_to_sparse(nested_splits, values))


def unnest(lists: Any, ragged_rank: int | None) -> tuple[Any, ...]:
    """The parts of nested lists, with the values as a list. Without a rank, as deep as they go."""
    if not _is_row(lists):
        raise invalid(f"A ragged tensor is made of nested lists, not of {type(lists).__name__}.")
    items, nested_splits = list(lists), []
    for depth in range(ragged_rank or MAX_RANK):
        if depth and ragged_rank is None and not any(map(_is_row, items)):
            break
        if not all(map(_is_row, items)):
            raise invalid(f"There is a single value at depth {depth + 1}, where a list belongs.")
        nested_splits.append(splits_of(lengths(items)))
        items = list(chain.from_iterable(items))
    return items, *nested_splits


def _is_row(item: Any) -> bool:
    return isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim > 0)


def _cut(items: list[Any], splits: Any) -> list[Any]:
    return [items[start:stop] for start, stop in pairwise(splits.tolist())]


def _array(values: Any, dtype: Any) -> Any:
    if dtype is None:
        try:
            dtype = as_dtype(np.asarray(values).dtype)
        except ValueError:
            raise invalid("The values must be an array, but their rows differ in length.") from None
    return Spec(dtype).accept(values, "The values")


def _background(shape: Sequence[int], values: Any, fill: Any) -> NDArray[Any]:
    if fill is None:
        fill = b"" if values.dtype == STRING else 0
    dense: NDArray[Any] = filled(shape, Spec(values.dtype, []).accept(fill, "The fill"))
    return dense
