"""Model files: the only place that knows protobuf. Importing it declares the ops that do."""

from devices.kernels.registry import add_families
from scheduler.formats import restore as restore
from scheduler.formats.bundle import write_bundle
from scheduler.formats.encoding import encode_graph
from scheduler.formats.reading import read_model

add_families(
    "scheduler.formats.examples.parsing",
    "scheduler.formats.examples.sequences",
    "scheduler.formats.serialization",
    "scheduler.formats.sparse_serialization",
    "scheduler.formats.examples.from_json",
)

__all__ = ["encode_graph", "read_model", "write_bundle"]
