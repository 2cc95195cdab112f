"""gRPC's server reflection: the descriptors of the services, for clients that have no stubs."""

from typing import Any

from devices.errors import Code
from scheduler.formats.messages import POOL
from scheduler.formats.serving.messages import ServerReflectionResponse

SERVICES = (
    "grpc.health.v1.Health",
    "grpc.reflection.v1.ServerReflection",
    "tensorflow.serving.ModelService",
    "tensorflow.serving.PredictionService",
)


def reflect(request: Any) -> Any:
    """Answer a ServerReflectionRequest."""
    response = ServerReflectionResponse(valid_host=request.host, original_request=request)
    error = response.error_response
    try:
        match request.WhichOneof("message_request"):
            case "list_services":
                for name in SERVICES:
                    response.list_services_response.service.add(name=name)
            case "file_by_filename":
                _add_with_imports(response, POOL.FindFileByName(request.file_by_filename))
            case "file_containing_symbol":
                _add_with_imports(response, _file_of(request.file_containing_symbol))
            case "all_extension_numbers_of_type":  # No message here has extensions.
                described = POOL.FindMessageTypeByName(request.all_extension_numbers_of_type)
                response.all_extension_numbers_response.base_type_name = described.full_name
            case "file_containing_extension":
                raise KeyError
            case _:
                error.error_code = Code.INVALID_ARGUMENT.value
                error.error_message = "The request asks for nothing."
    except KeyError:
        error.error_code = Code.NOT_FOUND.value
        error.error_message = "There is no such file, symbol or extension."
    return response


def _file_of(symbol: str) -> Any:
    service, _, method = symbol.rpartition(".")
    if service in SERVICES:  # Not every protobuf runtime finds a method by its symbol.
        return POOL.FindServiceByName(service).methods_by_name[method].containing_service.file
    return POOL.FindFileContainingSymbol(symbol)


def _add_with_imports(response: Any, file: Any) -> None:
    files = [file]
    for each in files:  # The list grows as the loop runs.
        files += [imported for imported in each.dependencies if imported not in files]
        response.file_descriptor_response.file_descriptor_proto.append(each.serialized_pb)
