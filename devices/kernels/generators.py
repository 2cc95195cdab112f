"""The state of a tf.random.Generator: a variable, from which the stateless ops get their keys."""

from typing import Any

import numpy as np

from devices.dtypes import INT64, UINT64
from devices.errors import invalid
from devices.kernels import Tensor, kernel, philox
from devices.kernels.operands import integer
from devices.kernels.stateless_random import keyed
from devices.kernels.variables import Variable

_STATE_SIZE = 3  # The counter's low half, its high half, and the key.


@kernel("RngReadAndSkip", outputs="value", stateful=True)
def read_and_skip(
    resource: Variable, alg: Tensor[np.int32], delta: Tensor[np.uint64], /
) -> Tensor[np.int64]:
    return _skip(resource, alg, delta)


@kernel("RngSkip", stateful=True)
def skip(resource: Variable, algorithm: Tensor[np.int64], delta: Tensor[np.int64], /) -> None:
    _skip(resource, algorithm, delta)


def _skip(variable: Variable, algorithm: Any, delta: Any) -> Any:
    """Reserve the stream for `delta` numbers, and give the state as it was."""
    state = variable.peek(INT64)
    if state.ndim != 1 or len(state) < _STATE_SIZE:
        raise invalid(
            f"A generator's state must be a vector of at least {_STATE_SIZE} elements, but the "
            f"{variable} has shape {list(state.shape)}."
        )
    before = state[:_STATE_SIZE].copy()
    words = before.view(UINT64)
    blocks = integer(delta, "delta") * philox.BLOCKS_RESERVED % 2**64
    high, low = divmod(keyed(words[2:], words[:2], algorithm).skip(blocks).counter, 2**64)
    variable.writable(slice(2)).view(UINT64)[:2] = low, high
    return before
