"""A ragged tensor, or each of its rows, as a variant: how `tf.map_fn` loops over ragged data."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from attrs import frozen

from devices.dtypes import ARRAYS, INDICES, INT64, DType, Variant, name_of
from devices.errors import invalid
from devices.kernels import Many, Tensor, kernel
from devices.kernels.elements import Container, Variants, checked_count, unstack
from devices.kernels.operands import check_min_rank, zeros
from devices.kernels.ragged import checked_splits_of, nested_lengths
from devices.kernels.type_attrs import RAGGED_RANK, Tsplits, Tvalues
from devices.shapes import checked_shape

output_ragged_rank = TypeVar("output_ragged_rank")


@frozen(eq=False)
class PackedRagged(Container):
    nested_splits: Sequence[Any]
    values: Any

    def map(self, function: Callable[[Any], Any]) -> "PackedRagged":
        return PackedRagged(tuple(map(np.array, self.nested_splits)), function(self.values))

    def row(self, index: int) -> "PackedRagged":
        outermost, *inner = self.nested_splits
        start, stop, nested = outermost[index], outermost[index + 1], []
        for splits in inner:
            nested.append(splits[start : stop + 1] - splits[start])
            start, stop = splits[start], splits[stop]
        return PackedRagged(tuple(nested), self.values[start:stop])


@kernel("RaggedTensorToVariant", outputs="encoded_ragged", Tvalues=ARRAYS, Tsplits=INDICES)
def to_variant(
    rt_nested_splits: Many[RAGGED_RANK, Tsplits],
    rt_dense_values: Tensor[Tvalues],
    /,
    *,
    batched_input: bool,
    Tsplits: DType = INT64,
) -> Variant:
    whole = PackedRagged(tuple(rt_nested_splits), rt_dense_values)
    if not rt_nested_splits:
        return Variants(tuple(map(_plain, unstack(rt_dense_values)))) if batched_input else whole
    height = len(nested_lengths(rt_nested_splits, rt_dense_values)[0])
    return Variants(tuple(map(whole.row, range(checked_count(height))))) if batched_input else whole


def _plain(values: Any) -> PackedRagged:
    return PackedRagged((), values)


@kernel(
    "RaggedTensorFromVariant",
    outputs="output_nested_splits output_dense_values",
    Tvalues=ARRAYS,
    Tsplits=INDICES,
)
def from_variant(
    encoded_ragged: Variant,
    /,
    *,
    input_ragged_rank: int,
    output_ragged_rank: int,
    Tvalues: DType,
    Tsplits: DType = INT64,
) -> tuple[Many[output_ragged_rank, Tsplits], Tensor[Tvalues]]:
    """Each axis of the variants is one more ragged axis."""
    rank = output_ragged_rank - encoded_ragged.ndim
    if rank < 0 or input_ragged_rank not in (-1, rank):
        raise invalid(
            f"Variants of shape {list(encoded_ragged.shape)} and ragged rank {input_ragged_rank} "
            f"can't make a tensor of ragged rank {output_ragged_rank}."
        )
    rows: list[Any] = unstack(encoded_ragged) if encoded_ragged.ndim else [encoded_ragged]
    if encoded_ragged.ndim > 1:
        attrs: dict[str, Any] = {"input_ragged_rank": rank, "Tvalues": Tvalues, "Tsplits": Tsplits}
        rank = output_ragged_rank - 1
        rows = [PackedRagged(*from_variant(r, output_ragged_rank=rank, **attrs)) for r in rows]
    for row in rows:
        if not isinstance(row, PackedRagged) or row.values.dtype != Tvalues:
            raise invalid(f"The variant does not hold a ragged tensor of {name_of(Tvalues)}.")
        if [splits.dtype for splits in row.nested_splits] != [Tsplits] * rank:
            raise invalid(f"The variant does not have {rank} {name_of(Tsplits)} row splits.")
    if not encoded_ragged.ndim:
        return rows[0].nested_splits, rows[0].values
    if not rows:
        return [zeros((1,), Tsplits)] * output_ragged_rank, zeros((0,), Tvalues)
    return _stack(rows, rank, Tsplits)


def _stack(rows: list[PackedRagged], rank: int, dtype: DType) -> tuple[list[Any], Any]:
    values = [row.values for row in rows]
    for part in values:
        check_min_rank(part, 1, "values")
    checked_shape((sum(part.size for part in values),), values[0].dtype)
    heights = [len(row.nested_splits[0]) - 1 if rank else len(row.values) for row in rows]
    lengths = [np.array(heights)]
    for axis in zip(*(row.nested_splits for row in rows), strict=True):
        lengths.append(np.concatenate([splits[1:] - splits[:-1] for splits in axis]))
    return [checked_splits_of(counts, dtype) for counts in lengths], np.concatenate(values)
