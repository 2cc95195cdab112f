"""NodeDefs and their attrs, decoded."""

from collections import Counter
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias

from devices.errors import Error, invalid
from devices.names import DeviceSpec
from devices.shapes import UNKNOWN_SHAPE, Shape
from scheduler.formats import messages
from scheduler.formats.tensors import PaddingBudget, decode_dtype, decode_shape, decode_tensor
from scheduler.formats.wire import Malformed
from scheduler.graph.attributes import AttrPlaceholder, Attrs, FunctionRef, Unreadable
from scheduler.graph.nodes import Node, Output

_EncodedAttrs: TypeAlias = tuple[tuple[str, bytes], ...]

COLOCATION_ATTR = "_class"
COLOCATION_PREFIX = b"loc:@"

# Other attrs that begin with an underscore are notes that TensorFlow leaves for itself.
_MEANINGFUL_NOTES = frozenset({"_lower_using_switch_merge", "_noinline"})
_LAST_PRODUCER_OF_AMBIGUOUS_SCALARS = 21
_MAX_SHARED_ATTR_BYTES = 256  # Longer attrs are weights: seldom equal, and costly to keep as keys.


class NodeDecoder:
    """Decodes the nodes of one model. Nodes whose attrs are equal share them."""

    def __init__(self, producer: int) -> None:
        self._scalar_may_be_unknown = producer <= _LAST_PRODUCER_OF_AMBIGUOUS_SCALARS
        self._budget = PaddingBudget()
        self._shared_attrs: dict[_EncodedAttrs, Attrs] = {}
        self._shared_values: dict[bytes, Any] = {}

    def node(
        self, outline: Any, inputs: tuple[Output, ...], control_inputs: tuple[str, ...]
    ) -> Node:
        name, op, encoded = outline.name, outline.op, outline.attr
        if not name or not op:
            raise Malformed(f"the node {name!r:.200} has no op" if name else "a node has no name")
        try:
            device = DeviceSpec.parse(outline.device)
        except Error as error:
            raise error.at(node=name, op=op) from None
        kept = []
        colocate_with: tuple[str, ...] = ()
        for key in sorted(encoded):  # A map's own order differs from one process to the next.
            if _is_meaningful(key):
                kept.append((key, encoded[key]))
            elif key == COLOCATION_ATTR:
                colocate_with = _colocation(self.attr(encoded[key]))
        attrs = self._attrs(tuple(kept))
        if op == "Placeholder" and self._scalar_may_be_unknown:
            shape = attrs.get("shape")
            if isinstance(shape, Shape) and shape.dims == ():
                attrs = {**attrs, "shape": UNKNOWN_SHAPE}
        return Node(name, op, inputs, control_inputs, device, attrs, colocate_with)

    def _attrs(self, encoded: _EncodedAttrs) -> Attrs:
        if (attrs := self._shared_attrs.get(encoded)) is None:
            attrs = MappingProxyType({key: self.attr(value) for key, value in encoded})
            if all(value in self._shared_values for _, value in encoded):
                self._shared_attrs[encoded] = attrs
        return attrs

    def attr(self, encoded: bytes) -> Any:
        """The value of a serialized AttrValue."""
        if (value := self._shared_values.get(encoded)) is None:
            value = self.value(messages.AttrValue.FromString(encoded))
            if len(encoded) <= _MAX_SHARED_ATTR_BYTES:
                self._shared_values[encoded] = value
        return value

    def value(self, proto: Any) -> Any:
        """The value of an AttrValue. One with nothing set is an empty list."""
        kind = proto.WhichOneof("value") or "list"
        try:
            return self._decoder_of(kind)(getattr(proto, kind))
        except Error as error:
            return Unreadable(error.code, error.message)

    def _decoder_of(self, kind: str) -> Callable[[Any], Any]:
        match kind:
            case "list":
                return self._list
            case "tensor":
                return lambda proto: decode_tensor(proto, self._budget)
            case "type":
                return decode_dtype
            case "shape":
                return decode_shape
            case "func":
                return self._function_ref
            case "placeholder":
                return AttrPlaceholder
        return lambda plain: plain

    def _list(self, proto: Any) -> tuple[Any, ...]:
        match proto.ListFields():
            case []:
                return ()
            case [(field, items)]:
                return tuple(map(self._decoder_of(field.name), items))
        raise invalid("An attr's list has items of more than one kind.")

    def _function_ref(self, proto: Any) -> FunctionRef:
        keys = filter(_is_meaningful, sorted(proto.attr))
        return FunctionRef(proto.name, {key: self.value(proto.attr[key]) for key in keys})


def split_inputs(outline: Any) -> tuple[list[str], tuple[str, ...]]:
    """The names of a node's input tensors, and of its control inputs."""
    tensors, controls = [], []
    for name in outline.input[:]:  # A slice is one call; iterating is one for each item.
        if name.startswith("^"):
            controls.append(name[1:])
        else:
            tensors.append(name)
    return tensors, tuple(controls)


def check_unique(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        [(name, _)] = Counter(names).most_common(1)
        raise invalid(f"More than one node is named {name!r:.200}.")


def _is_meaningful(key: str) -> bool:
    return key[:1] != "_" or key in _MEANINGFUL_NOTES


def _colocation(entries: Any) -> tuple[str, ...]:
    return tuple(
        entry.removeprefix(COLOCATION_PREFIX).decode(errors="replace")
        for entry in (entries if isinstance(entries, tuple) else ())
        if isinstance(entry, bytes) and entry.startswith(COLOCATION_PREFIX)
    )
