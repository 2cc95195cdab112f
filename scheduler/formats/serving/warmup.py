"""A SavedModel's warm-up requests: a TFRecord file of PredictionLogs."""

import os
import struct
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from devices.errors import invalid
from devices.kernels.context import confined
from scheduler.formats.files import File, parsing
from scheduler.formats.serving.messages import PredictionLog
from scheduler.formats.wire import Malformed, checksum

WarmUpRequests = Sequence[tuple[str, bytes]]  # Each is a gRPC method's name, and its message.

MAX_RECORDS = 1000

_HEADER = struct.Struct("<QI")  # The record's length, and that number's checksum.
_FOOTER = struct.Struct("<I")  # The record's checksum.
_METHODS = {
    "classify_log": "Classify",
    "regress_log": "Regress",
    "multi_inference_log": "MultiInference",
    "predict_log": "Predict",
}


def read_warmup(folder: Path) -> WarmUpRequests:
    """Read the warm-up requests of the SavedModel in `folder`, which is a resolved path."""
    path = folder / "assets.extra" / "tf_serving_warmup_requests"
    if not os.path.lexists(path):
        return []
    file = File(confined(path, folder))
    with parsing(str(file)):
        logs = [*map(PredictionLog.FromString, islice(_records(file), MAX_RECORDS + 1))]
    if len(logs) > MAX_RECORDS:
        raise invalid(f"{file} has more than {MAX_RECORDS:,} records.")
    requests = []
    for number, log in enumerate(logs, 1):
        if (kind := log.WhichOneof("log_type")) is None:
            raise invalid(f"Record {number} of {file} is none of: {', '.join(_METHODS)}.")
        requests.append((_METHODS[kind], getattr(log, kind).request))
    return requests


def _records(file: File) -> Iterator[bytes]:
    offset = 0
    while header := file.read(offset, _HEADER.size):
        if header[8:] != _FOOTER.pack(checksum(header[:8])):
            raise Malformed("it is not an uncompressed TFRecord file")
        length, _ = _HEADER.unpack(header)
        data = file.read(offset + _HEADER.size, length + _FOOTER.size)
        if data[length:] != _FOOTER.pack(checksum(data[:length])):
            raise Malformed("a record's checksum is wrong")
        yield data[:length]
        offset += _HEADER.size + len(data)
