"""The Levenshtein distance between the sequences of two sparse tensors."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from devices.dtypes import BOOL, FLOAT32, NUMBERS, STRING
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.coordinates import checked_sparse, positions
from devices.kernels.operands import Ints, zeros
from devices.kernels.sparse import Int64


@kernel("EditDistance", shaped_by="hypothesis_shape truth_shape", T=NUMBERS | {BOOL, STRING})
def edit_distance(
    hypothesis_indices: Int64,
    hypothesis_values: Tensor[T],
    hypothesis_shape: Int64,
    truth_indices: Int64,
    truth_values: Tensor[T],
    truth_shape: Int64,
    /,
    *,
    normalize: bool = True,
) -> Tensor[np.float32]:
    first = checked_sparse(hypothesis_indices, hypothesis_values, hypothesis_shape)
    second = checked_sparse(truth_indices, truth_values, truth_shape)
    if len(first) != len(second) or len(first) < 2:
        raise invalid(f"The shapes {[*first]} and {[*second]} must have one rank, of 2 or more.")
    distances = zeros([*map(max, first[:-1], second[:-1])], FLOAT32)
    hypotheses = _sequences(hypothesis_indices, hypothesis_values, distances.shape)
    truths = _sequences(truth_indices, truth_values, distances.shape)
    for place in {*hypotheses, *truths}:
        distance = np.float32(_levenshtein(hypotheses[place], truths[place]))
        distances.flat[place] = distance / len(truths[place]) if normalize else distance
    return distances


def _sequences(points: Any, values: Any, shape: Ints) -> dict[int, list[Any]]:
    """The values along the last axis, by their flat position in the others."""
    sequences = defaultdict(list)
    places = positions(points[:, :-1], shape).tolist()
    for place, value in zip(places, values.tolist(), strict=True):
        sequences[place].append(value)
    return sequences


def _levenshtein(a: Sequence[Any], b: Sequence[Any]) -> int:
    """Myers's algorithm: two integers' bits say where a column of the table rises or falls."""
    matches: dict[Any, int] = defaultdict(int)
    for position, item in enumerate(a):
        matches[item] |= 1 << position
    everywhere = (1 << len(a)) - 1
    rises, falls = everywhere, 0
    for item in b:
        either = matches.get(item, 0) | falls
        level = ((either & rises) + rises) ^ rises | either
        grew = (falls | ~(level | rises)) << 1 | 1
        shrank = (rises & level) << 1
        rises, falls = (shrank | ~(level | grew)) & everywhere, grew & level & everywhere
    return len(b) + rises.bit_count() - falls.bit_count()
