"""What `jit=True` does: as much of a pure graph as can be becomes native code.

    nodes -> steps -> fewer steps -> instructions -> a program
         rules    fusion       assembly        memory

Kernels, in `codegen`, take shapes as data, so each is compiled once and then found on disk.
"""

from devices.errors import missing_extra

try:
    from scheduler.compiler.native.lowering import lower
except ModuleNotFoundError as missing:
    raise missing_extra("jit=True needs", "jit", missing) from missing

__all__ = ["lower"]
