"""The rules of ordinary ops, one module for each family. Importing this package declares them.

A rule knows dtypes and attrs, but no shapes. It uses only ops that have rules themselves, so that
every order works. For a complex tensor it follows TensorFlow: the gradient of a real loss is its
slope along the real part, plus i times that along the imaginary part.
"""

from scheduler.passes.gradients.rules import (
    activations,
    binary,
    conv,
    einsum,
    factorizations,
    indexing,
    joining,
    linalg,
    lists,
    matmul,
    moves,
    none,
    normalization,
    pooling,
    reductions,
    segments,
    shapes,
    slicing,
    special,
    spectral,
    unary,
    variables,
)

__all__ = [
    "activations",
    "binary",
    "conv",
    "einsum",
    "factorizations",
    "indexing",
    "joining",
    "linalg",
    "lists",
    "matmul",
    "moves",
    "none",
    "normalization",
    "pooling",
    "reductions",
    "segments",
    "shapes",
    "slicing",
    "special",
    "spectral",
    "unary",
    "variables",
]
