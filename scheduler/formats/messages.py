"""The message classes of `protos/`. Their pool is private, so TensorFlow can be imported too."""

from pathlib import Path
from typing import Any

from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message_factory

# Give this to `text_format` as `descriptor_pool`, for the types inside an Any.
POOL = descriptor_pool.DescriptorPool()
# This keeps the classes alive. Protobuf would otherwise make them anew for every file.
_classes: list[type] = []


def add_descriptors(name: str, *imported: Any) -> None:
    """Add a file that tools/build_protos.py wrote, after protobuf's own modules that it imports."""
    for module in imported:
        POOL.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    descriptors = (Path(__file__).parent / "protos" / name).read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(descriptors).file:
        added = POOL.AddSerializedFile(file.SerializeToString())
        types = list(added.message_types_by_name.values())
        for described in types:  # The list grows as the loop runs.
            types += described.nested_types
            _classes.append(message_factory.GetMessageClass(described))


def message_class(name: str, package: str = "tensorflow") -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"{package}.{name}"))


add_descriptors("descriptors.binpb", any_pb2)

DataType = POOL.FindEnumTypeByName("tensorflow.DataType")

AssetFileDef = message_class("AssetFileDef")
AttrValue = message_class("AttrValue")
BundleEntryProto = message_class("BundleEntryProto")
BundleHeaderProto = message_class("BundleHeaderProto")
Feature = message_class("Feature")
FunctionDef = message_class("FunctionDef")
GraphDef = message_class("GraphDef")
MetaGraphDef = message_class("MetaGraphDef")
NameAttrList = message_class("NameAttrList")
NodeDef = message_class("NodeDef")
SavedModel = message_class("SavedModel")
SavedObjectGraph = message_class("SavedObjectGraph")
SignatureDef = message_class("SignatureDef")
TensorInfo = message_class("TensorInfo")
TensorProto = message_class("TensorProto")
TensorShapeProto = message_class("TensorShapeProto")
VariableDef = message_class("VariableDef")

# An outline reads the same bytes as TensorFlow's message, but leaves most of them unparsed.
ExampleOutline = message_class("ExampleOutline")
FeatureListOutline = message_class("FeatureListOutline")
FunctionOutline = message_class("FunctionOutline")
GraphOutline = message_class("GraphOutline")
MetaGraphOutline = message_class("MetaGraphOutline")
NodeOutline = message_class("NodeOutline")
SavedModelOutline = message_class("SavedModelOutline")
SequenceExampleOutline = message_class("SequenceExampleOutline")
