"""Products of matrices."""

import math
from typing import Annotated, Any, TypeVar

import numpy as np

from devices.dtypes import BFLOAT16, FLOAT32, FLOATS, HALVES, NUMBERS, DType, name_of
from devices.errors import invalid
from devices.kernels import T, Tensor, Trait, kernel
from devices.kernels.numerics import widened
from devices.kernels.type_attrs import Tout
from devices.shapes import checked_shape

Ta = TypeVar("Ta")
Tb = TypeVar("Tb")

_SPARSE_HINTED = frozenset({BFLOAT16, FLOAT32})
_SURELY_SMALL = 1 << 28  # Operands whose sizes multiply to more get their product's size vetted.


def is_small_product(rows: int, inner: int) -> bool:
    """Whether to use `dot`, which starts in half the time of `@`, but clears its output first.

    With an inner size of one it may take zero times NaN for zero.
    """
    return rows < 16 and inner > 1


def multiply_matrices(a: Any, b: Any) -> Any:
    """Compute `a @ b` for two matrices or two stacks, by the quickest way through BLAS."""
    if a.dtype in HALVES:
        return multiply_matrices(widened(a), widened(b)).astype(a.dtype)
    *batch, rows, inner = a.shape
    if inner != b.shape[-2]:
        raise invalid(
            f"Cannot multiply matrices of the shapes {list(a.shape)} and {list(b.shape)}."
        )
    if a.size * b.size > _SURELY_SMALL:
        checked_shape((*np.broadcast_shapes(batch, b.shape[:-2]), rows, b.shape[-1]), a.dtype)
    if inner == 1:  # An outer product, for which NumPy's matmul has only a slow loop.
        return a * b
    if batch and a.ndim >= b.ndim and math.prod(b.shape[:-2]) == 1:
        columns = b.shape[-1]
        all_rows = a.reshape(math.prod(batch) * rows, inner)
        return (all_rows @ b.reshape(inner, columns)).reshape(*batch, rows, columns)
    return a @ b


@kernel("MatMul", Trait.CONTRACTION, outputs="product", shaped_by="", T=NUMBERS, gpu=FLOATS)
def matmul(
    a: Tensor[T],
    b: Tensor[T],
    /,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    grad_a: bool = False,
    grad_b: bool = False,
) -> Tensor[T]:
    if a.ndim != 2 or b.ndim != 2:
        raise invalid(f"Inputs must be matrices, not of ranks {a.ndim} and {b.ndim}.")
    if transpose_a:
        a = a.T
    if transpose_b:
        b = b.T
    if is_small_product(len(a), len(b)) and a.dtype not in HALVES:
        return a.dot(b)
    return multiply_matrices(a, b)


@kernel("SparseMatMul", outputs="product", shaped_by="", Ta=_SPARSE_HINTED, Tb=_SPARSE_HINTED)
def sparse_matmul(
    a: Tensor[Ta],
    b: Tensor[Tb],
    /,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    a_is_sparse: bool = False,
    b_is_sparse: bool = False,
) -> Tensor[np.float32]:
    """Multiply two dense matrices. The attrs only hint that they hold many zeros."""
    return matmul(widened(a), widened(b), transpose_a=transpose_a, transpose_b=transpose_b)


@kernel("BatchMatMulV2", Trait.CONTRACTION, shaped_by="", T=NUMBERS, gpu=FLOATS)
def batch_matmul_v2(
    x: Tensor[T],
    y: Tensor[T],
    /,
    *,
    adj_x: bool = False,
    adj_y: bool = False,
    grad_x: bool = False,
    grad_y: bool = False,
) -> Tensor[T]:
    if x.ndim < 2 or y.ndim < 2:
        raise invalid(f"Inputs must have rank 2 or more, not {x.ndim} and {y.ndim}.")
    return multiply_matrices(_adjoint(x) if adj_x else x, _adjoint(y) if adj_y else y)


@kernel("BatchMatMul", Trait.CONTRACTION, shaped_by="", T=NUMBERS, gpu=FLOATS)
def batch_matmul(
    x: Tensor[T], y: Tensor[T], /, **attrs: Annotated[Any, batch_matmul_v2]
) -> Tensor[T]:
    if x.shape[:-2] != y.shape[:-2]:
        raise invalid(
            f"The batch sizes must be equal, but the shapes are {list(x.shape)} and "
            f"{list(y.shape)}. BatchMatMulV2 broadcasts them."
        )
    return batch_matmul_v2(x, y, **attrs)


@kernel("BatchMatMulV3", Trait.CONTRACTION, shaped_by="", Ta=NUMBERS, Tb=NUMBERS, Tout=NUMBERS)
def batch_matmul_v3(
    x: Tensor[Ta], y: Tensor[Tb], /, *, Tout: DType, **attrs: Annotated[Any, batch_matmul_v2]
) -> Tensor[Tout]:
    if Tout.kind != "c" and "c" in (x.dtype.kind, y.dtype.kind):
        raise invalid(f"A product of complex matrices cannot be {name_of(Tout)}.")
    x, y = x.astype(Tout, copy=False), y.astype(Tout, copy=False)
    return batch_matmul_v2(x, y, **attrs)


def _adjoint(x: Any) -> Any:
    transposed = x.swapaxes(-1, -2)
    return transposed.conj() if x.dtype.kind == "c" else transposed
