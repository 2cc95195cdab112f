"""How far a result of lower precision is from the exact one."""

from typing import Any

import numpy as np

from devices.dtypes import FLOATS


def difference(result: Any, exact: Any) -> str:
    """A description of it. A sparse or ragged tensor is judged by its values."""
    result, exact = (getattr(tensor, "values", tensor) for tensor in (result, exact))
    if result.shape != exact.shape:
        return f"the shape is {list(result.shape)}, and not {list(exact.shape)}"
    if exact.dtype not in FLOATS:
        return f"{np.count_nonzero(result != exact):,} of {exact.size:,} values differ"
    if np.array_equal(result := result.astype(float), exact := exact.astype(float), equal_nan=True):
        return "the same"
    rows, right = (x.reshape(len(x) if x.ndim > 1 else 1, -1) for x in (result, exact))
    is_changed = (rows != right).any(1)
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(rows, axis=1) * np.linalg.norm(right, axis=1)
        cosine = ((rows * right).sum(1) / lengths)[is_changed].min()
        error = abs(result - exact).max() / abs(exact).max()
    return f"cosine {cosine:.4f} in the worst row; errors up to {error:.2%} of the largest value"
