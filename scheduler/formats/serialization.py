"""The ops that turn a tensor into a serialized TensorProto, and back."""

from typing import TypeVar

import numpy as np

from devices.dtypes import ARRAYS, DType, name_of
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.texts import strings, text
from devices.shapes import checked_shape
from scheduler.formats import messages
from scheduler.formats.examples.columns import parse
from scheduler.formats.tensors import PaddingBudget, decode_dtype, decode_tensor, encode_tensor

out_type = TypeVar("out_type")


@kernel("SerializeTensor", outputs="serialized", shaped_by="", T=ARRAYS)
def serialize_tensor(tensor: Tensor[T], /) -> Tensor[bytes]:
    # C order spells out a broadcast value, as TensorFlow does. It would otherwise be written once.
    return strings([encode_tensor(np.asarray(tensor, order="C")).SerializeToString()], ())


@kernel("ParseTensor", out_type=ARRAYS)
def parse_tensor(serialized: Tensor[bytes], /, *, out_type: DType) -> Tensor[out_type]:
    proto = parse(messages.TensorProto, text(serialized, "serialized"), "TensorProto")
    if (dtype := decode_dtype(proto.dtype)) != out_type:
        raise invalid(f"The tensor is of type {name_of(dtype)}, not {name_of(out_type)}.")
    tensor = decode_tensor(proto, PaddingBudget())
    checked_shape(tensor.shape, dtype)
    return tensor
