"""How large a value is on its way between devices."""

from typing import Any

import numpy as np

from devices.dtypes import STRING
from devices.kernels.elements import Container


def size_in_bytes(value: Any) -> int:
    """Count a value's bytes. A list has its items', and a handle, object or dead value none."""
    if isinstance(value, Container):
        items: list[Any] = []
        value.map(lambda item: items.append(item) or item)  # type: ignore[func-returns-value]
        return size_in_bytes(items)
    if isinstance(value, list | tuple):
        return sum(map(size_in_bytes, value))
    if isinstance(value, np.ndarray) and value.dtype == STRING:
        return sum(map(len, value.flat))
    return int(getattr(value, "nbytes", 0))
