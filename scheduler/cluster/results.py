"""Make a run's results the caller's own, wherever in the cluster they were computed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import trio

from devices.dtypes import RESOURCE, DType
from scheduler.cluster import rpc
from scheduler.cluster.handles import RemoteHandle, remote_handles
from scheduler.cluster.part import Part
from scheduler.ops.protocol import Await, Steps

MAX_BYTES_COPIED_ON_THE_LOOP = 4 << 20  # These take about a slice.


def collect(part: Part, results: Sequence[Any], dtypes: Sequence[DType]) -> Steps:
    if remote_handles(results):
        results = yield from _with_references_read(part, results, dtypes)
    if any(map(_takes_long_to_copy, results)):
        results = yield Await(_as_callers_own, (results,))
    return results


def _takes_long_to_copy(value: Any) -> bool:
    is_large = type(value) is np.ndarray and value.nbytes > MAX_BYTES_COPIED_ON_THE_LOOP
    return is_large and not value.flags.writeable


async def _as_callers_own(results: Sequence[Any]) -> list[Any]:
    """Copy large results out of the object store, on a thread so that the loop stays free."""

    def copy() -> list[Any]:
        return [np.array(x, order="C") if _takes_long_to_copy(x) else x for x in results]

    return await trio.to_thread.run_sync(copy, abandon_on_cancel=True)


def _with_references_read(part: Part, results: Sequence[Any], dtypes: Sequence[DType]) -> Steps:
    """Fetch the references among the results last, to show what the whole run left in them."""
    is_reference = [
        type(value) is RemoteHandle and dtype != RESOURCE
        for value, dtype in zip(results, dtypes, strict=True)
    ]
    references = [
        value if is_one else None for value, is_one in zip(results, is_reference, strict=True)
    ]
    copies = yield from rpc.with_copies(part, references)
    return [copy or value for copy, value in zip(copies, results, strict=True)]
