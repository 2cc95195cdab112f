"""StructuredValues, decoded: the nested arguments, results and defaults of saved functions."""

from collections import namedtuple
from functools import lru_cache
from typing import Any

from devices.dtypes import INT64
from devices.errors import Code, Error
from devices.shapes import UNKNOWN_SHAPE, Shape
from scheduler.formats.tensors import PaddingBudget, decode_dtype, decode_shape, decode_tensor
from scheduler.formats.wire import Malformed
from scheduler.graph.definitions import part_names
from scheduler.graph.saved_functions import CompositeType, TensorType

_MAX_RAGGED_RANK = 63


def decode_nest(proto: Any, budget: PaddingBudget) -> Any:
    kind = proto.WhichOneof("kind")
    if kind in (None, "none_value"):
        return None
    value = getattr(proto, kind)
    match kind:
        case "list_value":
            return [decode_nest(item, budget) for item in value.values]
        case "tuple_value":
            return tuple(decode_nest(item, budget) for item in value.values)
        case "dict_value":
            return {key: decode_nest(value.fields[key], budget) for key in sorted(value.fields)}
        case "named_tuple_value":
            cls = _named_tuple(value.name, tuple(pair.key for pair in value.values))
            return cls._make(decode_nest(pair.value, budget) for pair in value.values)
        case "tensor_spec_value" | "bounded_tensor_spec_value":
            return TensorType(decode_dtype(value.dtype), decode_shape(value.shape))
        case "type_spec_value":
            return _composite(value, budget)
        case "tensor_value" | "numpy_value":
            return decode_tensor(value, budget)
        case "tensor_shape_value":
            return decode_shape(value)
        case "tensor_dtype_value":
            return decode_dtype(value)
    return value


@lru_cache(maxsize=256)  # The traces of one function should give results of one class.
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    cls = namedtuple("Saved", fields, rename=True)  # type: ignore[misc]
    cls.__name__ = name if name.isidentifier() else cls.__name__
    return cls


def _composite(spec: Any, budget: PaddingBudget) -> CompositeType:
    if spec.type_spec_class not in (spec.SPARSE_TENSOR_SPEC, spec.RAGGED_TENSOR_SPEC):
        raise Error(
            Code.UNIMPLEMENTED,
            f"It takes or gives a {spec.type_spec_class_name!r:.80}, and only dense, sparse and "
            "ragged tensors can be passed.",
        )
    is_sparse = spec.type_spec_class == spec.SPARSE_TENSOR_SPEC
    match decode_nest(spec.type_state, budget):
        case (Shape(dims=dims) as shape, dtype) if is_sparse:
            rank = None if dims is None else len(dims)
            parts = [
                TensorType(INT64, Shape((None, rank))),
                TensorType(dtype, Shape((None,))),
                TensorType(INT64, Shape((rank,))),
            ]
        case (Shape(dims=dims) as shape, dtype, int(depth), splits) if (
            not is_sparse and 0 < depth <= _MAX_RAGGED_RANK
        ):
            inner = UNKNOWN_SHAPE if dims is None else Shape((None, *dims[depth + 1 :]))
            parts = [TensorType(dtype, inner), *[TensorType(splits, Shape((None,)))] * depth]
        case _:
            raise Malformed("the type of a sparse or ragged tensor makes no sense")
    names = part_names(is_sparse, len(parts))
    return CompositeType(is_sparse, shape, dict(zip(names, parts, strict=True)))
