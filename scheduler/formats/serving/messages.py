"""The message classes of `protos/serving/`, and their other forms."""

from pathlib import Path
from typing import Any

from google.protobuf import json_format, wrappers_pb2

from scheduler.formats.encoding import MAX_MESSAGE_BYTES
from scheduler.formats.files import File
from scheduler.formats.messages import add_descriptors, message_class
from scheduler.formats.text import text_to_binary

add_descriptors("serving.binpb", wrappers_pb2)

ClassificationResponse = message_class("serving.ClassificationResponse")
ExamplesRequest = message_class("serving.ExamplesRequest")
GetModelMetadataRequest = message_class("serving.GetModelMetadataRequest")
GetModelMetadataResponse = message_class("serving.GetModelMetadataResponse")
GetModelStatusRequest = message_class("serving.GetModelStatusRequest")
GetModelStatusResponse = message_class("serving.GetModelStatusResponse")
MultiInferenceRequest = message_class("serving.MultiInferenceOutline")
MultiInferenceResponse = message_class("serving.MultiInferenceResponse")
PredictRequest = message_class("serving.PredictRequest")
PredictResponse = message_class("serving.PredictResponse")
PredictionLog = message_class("serving.PredictionLog")
RegressionResponse = message_class("serving.RegressionResponse")
SignatureDefMap = message_class("serving.SignatureDefMap")

BatchingParameters = message_class("serving.BatchingParameters")
ModelServerConfig = message_class("serving.ModelServerConfig")
MonitoringConfig = message_class("serving.MonitoringConfig")
SSLConfig = message_class("serving.SSLConfig")

HealthCheckRequest = message_class("HealthCheckRequest", "grpc.health.v1")
HealthCheckResponse = message_class("HealthCheckResponse", "grpc.health.v1")
ServerReflectionRequest = message_class("ServerReflectionRequest", "grpc.reflection.v1")
ServerReflectionResponse = message_class("ServerReflectionResponse", "grpc.reflection.v1")


def read_text(kind: Any, path: Path) -> Any:
    file = File(path)
    return kind.FromString(text_to_binary(file.read(0, MAX_MESSAGE_BYTES), kind, str(file)))


def as_json(message: Any) -> dict[str, Any]:
    """A message as the REST API shows it: every field, even at its default, by its own name."""
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
