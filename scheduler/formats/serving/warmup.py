"""A SavedModel's warm-up requests: a TFRecord file of PredictionLogs."""

import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from devices.errors import invalid
from devices.kernels.context import confined
from scheduler.formats.files import File, accessing, parsing
from scheduler.formats.records import read_records
from scheduler.formats.serving.messages import PredictionLog

# Each is a record's number, a gRPC method's name, and its message.
WarmUpRequests = Sequence[tuple[int, str, bytes]]

MAX_RECORDS = 1000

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
    with parsing(str(file)), accessing(file.path), file.path.open("rb") as stream:
        logs = [*map(PredictionLog.FromString, islice(read_records(stream), MAX_RECORDS + 1))]
    if len(logs) > MAX_RECORDS:
        raise invalid(f"{file} has more than {MAX_RECORDS:,} records.")
    requests = []
    for number, log in enumerate(logs, 1):
        if (kind := log.WhichOneof("log_type")) in _METHODS:
            requests.append((number, _METHODS[kind], getattr(log, kind).request))
        elif kind:  # One with no type is skipped, as in TensorFlow Serving.
            raise invalid(f"Record {number} of {file} is a {kind}, which can't be replayed.")
    return requests
