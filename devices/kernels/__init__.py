"""Kernels, one module for each family of ops, and the means to declare them."""

from devices.kernels.context import Context
from devices.kernels.registry import all_ops, find_op, kernel
from devices.kernels.schema import Arg, Many, Mixed, N, Op, Ref, T, Tensor, Trait, Waits

__all__ = [
    "Arg",
    "Context",
    "Many",
    "Mixed",
    "N",
    "Op",
    "Ref",
    "T",
    "Tensor",
    "Trait",
    "Waits",
    "all_ops",
    "find_op",
    "kernel",
]
