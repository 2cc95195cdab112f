"""What a model file defines, as plain values: nothing here is checked or instantiated yet."""

from collections.abc import Hashable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from attrs import field, frozen
from numpy.typing import NDArray

from devices.dtypes import DType
from devices.kernels import Arg
from devices.shapes import Shape
from scheduler.graph.attributes import Attrs
from scheduler.graph.nodes import Node, Output
from scheduler.graph.saved_functions import SavedFunctionDef

# How the names of the ops that write a part of a variable begin.
SCATTERS = ("ResourceScatter", "ResourceSparseApply", "ResourceStridedSliceAssign")


@frozen
class Reference:
    """Tensors as a function's body names them: `arg`, `arg:1`, `node:out` or `node:out:1`."""

    source: str
    port: str | None = None  # The name of a node's output; None for an argument.
    index: int | None = None  # None for every tensor of that output or argument.


@frozen(eq=False)
class Statement:
    """A node of a function's body. Its `inputs` stay empty until the function's attrs are known."""

    node: Node
    inputs: tuple[Reference, ...] = ()


@frozen(eq=False)
class FunctionDef:
    name: str
    inputs: tuple[Arg, ...]
    outputs: tuple[Arg, ...]
    body: tuple[Statement, ...]
    returns: tuple[Reference, ...]  # One for each of `outputs`.
    control_returns: tuple[str, ...] = ()  # Names of nodes.
    attr_types: Mapping[str, str] = field(factory=dict)  # Such as "type" or "list(int)".
    attr_defaults: Attrs = field(factory=dict)
    noinline: bool = False
    is_stateful: bool = False


@frozen
class TensorInfo:
    tensor: Output
    dtype: DType
    shape: Shape


@frozen
class Composite:
    """A sparse or a ragged tensor of a signature."""

    is_sparse: bool
    shape: Shape
    keys: Mapping[str, str]  # Each part's name, such as "indices", to its key in the signature.


def part_names(is_sparse: bool, count: int = 3) -> tuple[str, ...]:
    """What the `count` parts of a composite tensor are called, in TensorFlow's order."""
    if is_sparse:
        return "indices", "values", "dense_shape"
    return "values", "row_splits", *(f"row_splits_{depth}" for depth in range(1, count - 1))


@frozen
class SignatureDef:
    """A signature's inputs and outputs, by key. Each part of a composite tensor has its own."""

    inputs: Mapping[str, TensorInfo]
    outputs: Mapping[str, TensorInfo]
    composite_inputs: Mapping[str, Composite] = field(factory=dict)
    composite_outputs: Mapping[str, Composite] = field(factory=dict)
    # For the inputs that a call may leave out.
    defaults: Mapping[str, NDArray[Any]] = field(factory=dict, eq=False)


@frozen(eq=False)
class SetupStep:
    """A step that runs before a model's first call: the restore op, or the init op."""

    name: str
    feeds: Mapping[Output, NDArray[Any]]
    targets: tuple[str, ...]


@frozen(eq=False)
class ModelDef:
    name: str
    nodes: tuple[Node, ...]
    functions: Mapping[str, FunctionDef] = field(factory=dict)
    gradients: Mapping[str, str] = field(factory=dict)  # A function's name to its gradient's.
    signatures: Mapping[str, SignatureDef] = field(factory=dict)
    # The functions of TensorFlow 2's object graph, by their paths.
    saved_functions: Mapping[str, SavedFunctionDef] = field(factory=dict)
    setup: tuple[SetupStep, ...] = ()
    folder: Path | None = None  # This resolved path is all that the model may read.
    unpacked: object = None  # An archive's files last as long as this does.
    # The files that its setup reads, each with what it was like as the model was loaded.
    stamps: Mapping[Path, Hashable] = field(factory=dict)
    function_nodes: int = 0  # How many nodes `functions` has, without decoding them.
    functions_scatter: bool = False

    @cached_property
    def scatters(self) -> bool:
        """Whether the model may change a part of a variable in place."""
        return self.functions_scatter or any(node.op.startswith(SCATTERS) for node in self.nodes)
