"""SymbolicGradient, which checking turns into a plain call of the gradient."""

from devices.dtypes import DType
from devices.kernels import Mixed, kernel
from devices.kernels.type_attrs import Tin, Tout
from scheduler.graph.attributes import FunctionRef

SYMBOLIC_GRADIENT = "SymbolicGradient"


@kernel(SYMBOLIC_GRADIENT)
def symbolic_gradient(
    input: Mixed[Tin], /, *, f: FunctionRef, Tout: tuple[DType, ...]
) -> Mixed[Tout]:
    """Map the arguments of `f` and its results' gradients to the arguments' gradients."""
    raise NotImplementedError("Checking makes it a call.")
