"""A SavedModel's signatures, with each sparse or ragged tensor taken apart into plain ones."""

from collections.abc import Mapping
from typing import Any

from devices.dtypes import INT64
from devices.shapes import UNKNOWN_SHAPE, Shape
from scheduler.formats.tensors import PaddingBudget, decode_dtype, decode_shape, decode_tensor
from scheduler.graph.definitions import Composite, SignatureDef, TensorInfo, part_names
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Output

_SPARSE_PARTS = part_names(is_sparse=True)


def decode_signature(proto: Any, budget: PaddingBudget) -> SignatureDef:
    inputs, composite_inputs = _decode(proto.inputs)
    outputs, composite_outputs = _decode(proto.outputs)
    defaults = {k: decode_tensor(proto.defaults[k], budget) for k in inputs if k in proto.defaults}
    return SignatureDef(inputs, outputs, composite_inputs, composite_outputs, defaults)


def _decode(infos: Mapping[str, Any]) -> tuple[dict[str, TensorInfo], dict[str, Composite]]:
    tensors, composites, namer = {}, {}, Namer(infos)
    for key, info in sorted(infos.items()):
        if info.WhichOneof("encoding") in ("name", None):
            tensors[key] = _plain(info)
            continue
        shape, parts = _sparse(info) if info.HasField("coo_sparse") else _composite(info)
        keys = {name: namer.fresh(f"{key}.{name}") for name in parts}
        tensors |= {keys[name]: part for name, part in parts.items()}
        if "values" in parts:
            composites[key] = Composite("indices" in parts, shape, keys)
    return tensors, composites


def _plain(info: Any) -> TensorInfo:
    return TensorInfo(Output.parse(info.name), decode_dtype(info.dtype), _shape(info))


def _shape(info: Any) -> Shape:
    return decode_shape(info.tensor_shape) if info.HasField("tensor_shape") else UNKNOWN_SHAPE


def _sparse(info: Any) -> tuple[Shape, dict[str, TensorInfo]]:
    shape, names = _shape(info), info.coo_sparse
    rank = None if shape.dims is None else len(shape.dims)
    dtype = decode_dtype(info.dtype)
    parts = (
        TensorInfo(Output.parse(names.indices_tensor_name), INT64, Shape((None, rank))),
        TensorInfo(Output.parse(names.values_tensor_name), dtype, Shape((None,))),
        TensorInfo(Output.parse(names.dense_shape_tensor_name), INT64, Shape((rank,))),
    )
    return shape, dict(zip(_SPARSE_PARTS, parts, strict=True))


def _composite(info: Any) -> tuple[Shape, dict[str, TensorInfo]]:
    """A composite's shape and parts. Unless it is sparse or ragged, they are only numbered."""
    spec, parts = info.composite_tensor.type_spec, [*map(_plain, info.composite_tensor.components)]
    if spec.type_spec_class == spec.SPARSE_TENSOR_SPEC and len(parts) == len(_SPARSE_PARTS):
        names = _SPARSE_PARTS
    elif spec.type_spec_class == spec.RAGGED_TENSOR_SPEC and len(parts) > 1:
        names = part_names(False, len(parts))
    else:
        names = tuple(map(str, range(len(parts))))
    state = spec.type_state.tuple_value.values
    is_shaped = state and state[0].HasField("tensor_shape_value")
    shape = decode_shape(state[0].tensor_shape_value) if is_shaped else UNKNOWN_SHAPE
    return shape, dict(zip(names, parts, strict=True))
