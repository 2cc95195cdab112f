"""tf.Examples from protobuf's JSON form of them."""

import json
from typing import Any

from google.protobuf import json_format

from devices.errors import invalid
from devices.kernels import Tensor, kernel
from devices.kernels.texts import listed, shown, strings
from scheduler.formats import messages


@kernel("DecodeJSONExample", outputs="binary_examples", shaped_by="")
def decode_json_example(json_examples: Tensor[bytes], /) -> Tensor[bytes]:
    return strings(map(_serialized, listed(json_examples)), json_examples.shape)


def _serialized(text: bytes) -> bytes:
    example = messages.ExampleOutline()
    try:
        if (features := _sole_field(json.loads(text), "features")) is not None:
            example.features.SetInParent()
            for name, value in _object(_sole_field(features, "feature") or {}).items():
                feature = json_format.ParseDict(_object(value), messages.Feature())
                example.features.entries.add(key=name.encode(), value=feature.SerializeToString())
    except (ValueError, RecursionError, json_format.ParseError) as why:
        raise invalid(f"{shown(text)} is not an Example in JSON: {why!s:.200}") from None
    return bytes(example.SerializeToString())


def _sole_field(message: Any, name: str) -> Any:
    if others := _object(message).keys() - {name}:
        raise ValueError(f"{min(others)!r} is not the field {name!r}.")
    return message.get(name)


def _object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{value!r:.80} is not an object.")
    return value
