"""The op that runs a pure region of a graph as native code."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from devices.dtypes import DType
from devices.kernels import Mixed, Waits
from devices.kernels.type_attrs import Tin, Tout
from scheduler.graph.structure import internal
from scheduler.ops.calls import Callee
from scheduler.ops.protocol import RunContext

if TYPE_CHECKING:

    class NativeCode(Protocol):
        def run(self, run: RunContext, args: Sequence[Any]) -> Waits[Sequence[Any] | None]:
            """Return the results, or None to leave them, or the error, to the plain code."""

else:
    NativeCode = object  # For a worker, the attr is only a way to make one there.


@internal("Region")
def REGION(
    args: Mixed[Tin],
    /,
    *,
    run: RunContext,
    native: NativeCode,
    plain: Callee,
    Tout: tuple[DType, ...],
) -> Waits[Mixed[Tout]]:
    """Run native code. If one of its checks fails, run the plain code to find the error."""
    results = yield from native.run(run, args)
    return (yield from plain(run, *args)) if results is None else results
