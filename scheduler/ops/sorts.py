"""The function that a traced sort or partition runs."""

from typing import Any

import numpy as np
from attrs import frozen

from devices.kernels.operands import ALL, Ints
from devices.kernels.ordering import best_columns, is_worth_narrowing, stable_argsort
from devices.kernels.slicing import strided_index


@frozen
class Sort:
    """A sort or a partition. It can do much less once it is told what is kept of the result."""

    axis: int
    gives_indices: bool
    kth: Ints | None = None  # For a partition, the places that must be right.
    is_stable: bool = False  # Whether that was asked for. A sort's indices are stable anyway.
    is_negated: bool = False  # Whether it sorts `-x`, which must be of floats.
    slices: tuple[tuple[tuple[str, int], ...], ...] = ()  # The masks of the slices that follow.

    def __call__(self, x: Any, *bounds: Any) -> Any:
        """Sort and slice. `bounds` has the last three inputs of each StridedSlice."""
        if not self.slices:
            return self._whole(x, self.axis)
        axis, ranks, is_single = self.axis, range(x.shape[self.axis]), False
        for number, masks in enumerate(self.slices):
            shape = (*x.shape[:axis], len(ranks), *x.shape[axis + 1 :])
            *key, _ = strided_index(shape, *bounds[3 * number : 3 * number + 3], **dict(masks))
            key += [ALL] * (x.ndim - len(key))
            item, key[axis] = key[axis], ALL
            is_single = not isinstance(item, slice)
            ranks = ranks[item : item + 1 or None] if is_single else ranks[item]
            x, axis = x[*key], sum(isinstance(other, slice) for other in key[:axis])
        rows = self._at(x.swapaxes(axis, -1), ranks).swapaxes(axis, -1)
        return rows.squeeze(axis) if is_single else rows

    def _at(self, rows: Any, ranks: range) -> Any:
        """What sorted rows have at these ranks. Only the width decides how they are found."""
        *batch, width = rows.shape
        if not ranks or not rows.size:
            return np.empty((*batch, len(ranks)))
        low, high = sorted((ranks[0], ranks[-1]))
        is_last = width - low < high + 1
        count = width - low if is_last else high + 1
        if not is_worth_narrowing(width, count):
            stop = ranks.stop if ranks.stop >= 0 else None
            return self._whole(rows, -1)[..., ranks.start : stop : ranks.step]
        matrix, places = rows.reshape(-1, width), np.array(ranks)
        largest = is_last != self.is_negated
        end = best_columns(
            matrix, count, largest=largest, nans_first=is_last, from_the_right=is_last
        )
        end = end[:, width - 1 - places if is_last else places]
        picked = end if self.gives_indices else self._signed(np.take_along_axis(matrix, end, 1))
        return picked.reshape(*batch, len(ranks))

    def _signed(self, x: Any) -> Any:
        return -x if self.is_negated else x

    def _whole(self, x: Any, axis: int) -> Any:
        x = self._signed(x)
        if self.kth is not None:
            return (np.argpartition if self.gives_indices else np.partition)(x, self.kth, axis)
        if not self.gives_indices:
            return np.sort(x, axis, stable=self.is_stable)
        if self.is_stable:  # NumPy's is the quicker on rows that are nearly in order.
            return x.argsort(axis, stable=True)
        return stable_argsort(x, axis)
