"""Native versions of kernels, for small tensors whose shapes only a run can tell.

Sparse and ragged tensors bring hundreds of ops on a few elements each. A program can't be planned
for those, and NumPy spends microseconds on starting each one. A fast path is a function of
Python's, made by LLVM, that generated code calls in the kernel's place. It takes the usual case,
and gives the very same result. It declines all else, such as a large tensor or an error, by calling
the kernel.
"""

from scheduler.compiler.native.fast_paths import (  # noqa: F401 (They fill the registry.)
    arithmetic,
    indexing,
    ragged,
    shapes,
    sparse,
    tokenizers,
)
from scheduler.compiler.native.fast_paths.registry import fast_path_of, has_fast_path

__all__ = ["fast_path_of", "has_fast_path"]
