"""Replace each fused op by the plain ops that it stands for.

This is done as a graph is checked, so no other pass meets one, and native code fuses the plain ops
as it does any others.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from attrs import evolve

from devices.dtypes import INT32, DType
from devices.errors import Code, Error, invalid
from devices.kernels import Trait, find_op
from scheduler.graph.builder import GraphBuilder
from scheduler.graph.editing import in_place_of
from scheduler.graph.graph import Graph
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import make_const
from scheduler.ops.deadness import ENTERS

# For each op that ends in `fused_ops`, the one that it starts with.
_HEADS = {
    "_FusedConv2D": "Conv2D",
    "_FusedConv3D": "Conv3D",
    "_FusedDepthwiseConv2dNative": "DepthwiseConv2dNative",
    "_FusedMatMul": "MatMul",
    "_MklFusedBatchMatMulV2": "BatchMatMulV2",
}
_ARGUMENTS = {"BiasAdd": 1, "Add": 1, "Mul": 1, "FusedBatchNorm": 4}  # Other steps take none.
_SQRT_HALF = math.sqrt(0.5)


def unfuse(graph: Graph) -> Graph:
    if not any(node.has(Trait.FUSED) for node in graph.nodes):
        return graph
    builder = GraphBuilder(graph.name, graph.by_name)
    has_frames = any(node.op in ENTERS for node in graph.nodes)
    for node in graph.nodes:
        if node.has(Trait.FUSED):
            try:
                results = _Expansion(builder, node, has_frames).results()
            except Error as error:
                raise node.blamed_for(error) from None
            op = "IdentityN" if results[1:] else "Identity"
            node = evolve(in_place_of(node, op, results, node.dtypes), control_inputs=())
        builder.keep(node)
    return builder.edited(graph)


class _Expansion:
    """Adds the nodes that stand for one fused node."""

    def __init__(self, builder: GraphBuilder, node: Node, has_frames: bool) -> None:
        self._builder, self._node, self._attrs = builder, node, node.attrs
        # In TensorFlow 1's loops, only a control edge puts a constant in its reader's frame.
        self._constants_after = (node.inputs[0].node,) if has_frames else ()

    def results(self) -> Sequence[Output]:
        x, *rest = self._node.inputs
        match op := self._node.op:
            case "FusedResizeAndPadConv2D":
                corners = self._attrs["resize_align_corners"]
                resized = self.op("ResizeBilinear", x, rest[0], align_corners=corners)
                y = self._pad_conv(self.op("Cast", resized, DstT=self._attrs["T"]), *rest[1:])
            case "FusedPadConv2D":
                y = self._pad_conv(x, *rest)
            case "_FusedBatchNormEx":
                return self._batch_norm(x, *rest)
            case "_MklLayerNorm":
                y = self._normalize(x, (-1,), *rest)
            case "_MklFusedInstanceNorm":
                y = self._steps(self._instance_norm(x, *rest), self._attrs["fused_ops"])
            case "_MklSwish" | "_MklFusedMish":
                y = self._activate(op, x)
            case "_UnaryOpsComposition":
                y = self._steps(x, self._attrs["op_names"])
            case "_TensorToHashBucketFast":
                y = self._like("StringToHashBucketFast", self.op("AsString", x)).outputs[0]
            case _:
                if margins := self._attrs.get("padding_list"):
                    x = self.op("Pad", x, self._constant(np.reshape(margins, (-1, 2)), INT32))
                head = self._like(_HEADS[op], x, rest[0]).outputs[0]
                y = self._steps(head, self._attrs["fused_ops"], rest[1:])
        return [y]

    def op(self, op: str, *inputs: Output | float, **attrs: Any) -> Output:
        """Add a node of one output. A number stands for a constant of the fused node's type."""
        values = [x if isinstance(x, Output) else self._constant(x) for x in inputs]
        return self._add(op, values, attrs).outputs[0]

    def _like(self, op: str, *inputs: Output, **attrs: Any) -> Node:
        """Add a node, with those of the fused node's attrs that its op takes too."""
        schema = find_op(op)
        assert schema is not None
        shared = {name: self._attrs[name] for name in schema.attrs if name in self._attrs}
        return self._add(op, inputs, shared | attrs)

    def _add(self, op: str, inputs: Sequence[Output], attrs: dict[str, Any]) -> Node:
        fused, dtypes = self._node, [*map(self._builder.dtype, inputs)]
        node = in_place_of(fused, op, inputs, dtypes, **attrs)
        # The first node waits for what the fused one did, and all the others follow from it.
        self._node = evolve(fused, control_inputs=()) if fused.inputs[0] in inputs else fused
        return self._builder.add(evolve(node, name=f"{fused.name}/{op}"))

    def _constant(self, value: Any, dtype: DType | None = None) -> Output:
        array = np.array(value).astype(dtype or self._attrs["T"])
        node = make_const(f"{self._node.name}/Const", array)
        return self._builder.add(evolve(node, control_inputs=self._constants_after)).outputs[0]

    def _pad_conv(self, x: Output, paddings: Output, filter: Output) -> Output:
        padded = self._like("MirrorPad", x, paddings).outputs[0]
        return self._like("Conv2D", padded, filter).outputs[0]

    def _batch_norm(self, x: Output, *others: Output) -> Sequence[Output]:
        y, *statistics = self._like("FusedBatchNormV3", x, *others[:4]).outputs
        for side_input in others[4:]:
            y = self.op("AddV2", y, side_input)
        return [self.op(self._attrs["activation_mode"], y), *statistics]

    def _instance_norm(self, x: Output, *factors: Output) -> Output:
        axes = self._attrs["reduction_axes"]
        shape = self._constant([-1] if 1 in axes else [-1, *[1] * len(axes)], INT32)
        return self._normalize(x, axes, *(self.op("Reshape", each, shape) for each in factors))

    def _normalize(self, x: Output, axes: Sequence[int], scale: Output, offset: Output) -> Output:
        op, over = self.op, self._constant(axes, INT32)
        centered = op("Sub", x, op("Mean", x, over, keep_dims=True))
        variance = op("Mean", op("Square", centered), over, keep_dims=True)
        normal = op("Mul", centered, op("Rsqrt", op("AddV2", variance, self._attrs["epsilon"])))
        return op("AddV2", op("Mul", normal, scale), offset)

    def _steps(self, y: Output, names: Sequence[str], args: Sequence[Output] = ()) -> Output:
        """Apply the named ops in turn. Each takes its other inputs from the front of `args`."""
        if (wanted := sum(_ARGUMENTS.get(name, 0) for name in names)) != len(args):
            raise invalid(f"The ops {list(names)} take {wanted} more inputs, not {len(args)}.")
        given = iter(args)
        for name in names:
            own = [next(given) for _ in range(_ARGUMENTS.get(name, 0))]
            if name == "BiasAdd":  # A bias that came from an Add may have axes of size 1.
                bias = self.op("Reshape", *own, self._constant([-1], INT32))
                is_last = self._attrs.get("data_format", "C")[-1] == "C"
                y = self.op(name, y, bias, data_format="NHWC" if is_last else "NCHW")
            elif name == "FusedBatchNorm":
                y = self._scale_and_shift(y, *own)
            else:
                y = self.op(name, y, *own) if own else self._activate(name, y)
        return y

    def _scale_and_shift(self, y: Output, *statistics: Output) -> Output:
        """Batch norm for inference. Unlike FusedBatchNorm, this takes any rank and any float."""
        op, axes = self.op, self._attrs.get("data_format", "C").partition("C")[2]
        shape = self._constant([-1, *[1] * len(axes)], INT32)
        scale, offset, mean, variance = (op("Reshape", each, shape) for each in statistics)
        factor = op("Mul", scale, op("Rsqrt", op("AddV2", variance, self._attrs["epsilon"])))
        return op("AddV2", op("Mul", op("Sub", y, mean), factor), offset)

    def _activate(self, name: str, x: Output) -> Output:
        if name in _GATES:
            return self.op("Mul", x, _GATES[name](self.op, x))
        if name == "LeakyRelu":
            return self.op(name, x, alpha=self._attrs.get("leakyrelu_alpha", 0.2))
        schema = find_op(name)
        if not (schema and schema.elementwise and len(schema.inputs) == 1):
            raise Error(Code.UNIMPLEMENTED, f"Cannot fuse an op named {name!r:.80}.")
        return self.op(name, x)


def _gelu_by_tanh(op: Callable[..., Output], x: Output) -> Output:
    cubic = op("AddV2", x, op("Mul", op("Mul", op("Square", x), x), 0.044715))
    return op("Mul", op("AddV2", op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi))), 1), 0.5)


# The activations that are no op of their own. Each multiplies its input by one of these gates.
_GATES: dict[str, Callable[[Callable[..., Output], Output], Output]] = {
    "GeluApproximate": _gelu_by_tanh,
    "GeluExact": lambda op, x: op("Mul", op("AddV2", op("Erf", op("Mul", x, _SQRT_HALF)), 1), 0.5),
    "_FusedHardSwish": lambda op, x: op("Mul", op("Relu6", op("AddV2", x, 3)), 1 / 6),
    "_MklFusedMish": lambda op, x: op("Tanh", op("Softplus", x)),
    "_MklSwish": lambda op, x: op("Sigmoid", x),
}
