"""The op that reads a checkpoint."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import trio

from devices.dtypes import ARRAYS, DType
from devices.errors import Error, invalid
from devices.kernels import Context, Mixed, Tensor, Trait, Waits, kernel
from scheduler.background import has_virtual_clock
from scheduler.formats.bundle import Bundle
from scheduler.ops.protocol import Await

MAX_BYTES_ON_THE_LOOP = 1 << 20

dtypes = TypeVar("dtypes")


@kernel("RestoreV2", Trait.READS_FILE, outputs="tensors", stateful=True, dtypes=ARRAYS)
def restore_v2(
    prefix: Tensor[bytes],
    tensor_names: Tensor[bytes],
    shape_and_slices: Tensor[bytes],
    /,
    *,
    dtypes: tuple[DType, ...],
    context: Context,
) -> Waits[Mixed[dtypes]]:
    if prefix.size != 1:
        raise invalid(f"The checkpoint's prefix must be one string, not {prefix.size}.")
    if not tensor_names.shape == shape_and_slices.shape == (len(dtypes),):
        raise invalid(
            f"The names and slices must both have the shape [{len(dtypes)}], one for each dtype, "
            f"not {list(tensor_names.shape)} and {list(shape_and_slices.shape)}."
        )
    bundle = Bundle(
        Path(os.fsdecode(prefix.item())), lambda path: context.readable(os.fsencode(path))
    )
    tensors = map(bundle.read, tensor_names, dtypes, shape_and_slices)
    size = 0
    with suppress(Error):  # A missing data file is an error only for the tensors that it has.
        size = bundle.check_shards()
    if size <= MAX_BYTES_ON_THE_LOOP:
        return list(tensors)
    read: list[Any] = yield Await(_read_on_a_thread, (tensors,))
    return read


async def _read_on_a_thread(tensors: Iterator[Any]) -> list[Any]:
    """Read tensors off the event loop. If cancelled, the thread stops after its current one."""

    def read() -> list[Any]:
        arrays = []
        for array in tensors:
            trio.from_thread.check_cancelled()
            arrays.append(array)
        return arrays

    if has_virtual_clock():
        return list(tensors)
    return await trio.to_thread.run_sync(read, abandon_on_cancel=True)
