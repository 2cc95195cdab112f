"""Give quantized ops TensorFlow's quantized types, which a loaded graph has as plain integers."""

from collections.abc import Iterator, Sequence

from attrs import evolve

from devices.dtypes import QUANTIZED, DType, quantized
from devices.kernels import Arg, Trait
from scheduler.graph.editing import rewired
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import make_node


def with_quantized_types(nodes: Sequence[Node]) -> list[Node]:
    """Put a Bitcast on each edge that takes integers to a quantized op, or from one."""
    namer = Namer(node.name for node in nodes)
    written: list[Node] = []
    moved: dict[Output, Output] = {}

    def bitcast(like: Node, value: Output, old: DType, new: DType) -> Node:
        # Bitcast's kernel refuses the quantized types, so the node is made for the plain one.
        plain = old if old in QUANTIZED else new
        node = make_node(
            namer.fresh(f"{like.name}/Bitcast"), "Bitcast", [value], [plain], type=plain
        )
        return evolve(node, device=like.device, attrs={"T": old, "type": new}, dtypes=(new,))

    for node in nodes:
        if not node.has(Trait.QUANTIZED):
            written.append(node)
            continue
        names = [name for name, allowed in node.schema.allowed.items() if allowed == QUANTIZED]
        inputs = list(node.inputs)
        for slot, dtype in _typed_by(names, node.schema.inputs, node):
            written.append(bitcast(node, inputs[slot], dtype, quantized(dtype)))
            inputs[slot] = Output(written[-1].name)
        attrs = {**node.attrs, **{name: quantized(node.attrs[name]) for name in names}}
        written.append(evolve(node, inputs=tuple(inputs), attrs=attrs))
        for slot, dtype in _typed_by(names, node.schema.outputs, node):
            written.append(bitcast(node, node.outputs[slot], quantized(dtype), dtype))
            moved[node.outputs[slot]] = Output(written[-1].name)
    restoring = {value.node for value in moved.values()}
    return [node if node.name in restoring else rewired(node, moved) for node in written]


def _typed_by(names: Sequence[str], args: Sequence[Arg], node: Node) -> Iterator[tuple[int, DType]]:
    """The slots whose type is one of these attrs, with that type."""
    attrs = (arg.type_attr or "" for arg in args for _ in range(arg.count(node.attrs)))
    return ((slot, node.attrs[name]) for slot, name in enumerate(attrs) if name in names)
