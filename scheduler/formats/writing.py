"""Write the files of a SavedModel.

It has no object graph, as in TensorFlow 1. Every loader takes that form: a graph, its signatures,
and a saver that restores the variables.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from devices.dtypes import STRING
from scheduler.formats import messages
from scheduler.formats.bundle import write_bundle
from scheduler.formats.encoding import fill_graph, serialized
from scheduler.formats.files import accessing
from scheduler.formats.tensors import encode_dtype, encode_shape, encode_tensor
from scheduler.graph.definitions import ModelDef, SignatureDef, TensorInfo
from scheduler.graph.nodes import Node, Output

SOFT_PLACEMENT = b"\x38\x01"  # A ConfigProto whose field 7, allow_soft_placement, is true.

# By the name of its handle's node: a variable's value, or a table's keys and values.
Values = Mapping[str, tuple[NDArray[Any], ...]]

_PREFIX, _SAVE, _RESTORE = "save/filename", "save/control_dependency", "save/restore_all"
# The ops that write and read a variable (one array) and a table (two), with their type attrs.
_ACCESSORS = {
    1: (("AssignVariableOp", ["dtype"]), ("ReadVariableOp", ["dtype"])),
    2: (("LookupTableImportV2", ["Tin", "Tout"]), ("LookupTableExportV2", ["Tkeys", "Tvalues"])),
}


def write_saved_model(folder: Path, encoded: bytes, values: Values) -> None:
    """Write what `encode_saved_model` gave, and the checkpoint, into an empty folder."""
    with accessing(folder, "write"):
        (folder / "saved_model.pb").write_bytes(encoded)
        (folder / "variables").mkdir()
    if values:
        write_bundle(folder / "variables" / "variables", _checkpoint(values))


def encode_saved_model(model: ModelDef, values: Values) -> bytes:
    """The content of saved_model.pb. No node of the model may be in the scope "save/"."""
    saved_model = messages.SavedModel(saved_model_schema_version=1)
    meta_graph = saved_model.meta_graphs.add(meta_info_def={"tags": ["serve"]})
    for name, signature in model.signatures.items():
        meta_graph.signature_def[name].MergeFrom(encode_signature(signature))
    if values:
        model = evolve(model, nodes=(*model.nodes, *_saver(values)))
        saver = meta_graph.saver_def
        saver.filename_tensor_name, saver.save_tensor_name = f"{_PREFIX}:0", f"{_SAVE}:0"
        saver.restore_op_name, saver.version = _RESTORE, saver.V2
    for name in (name for name, contents in values.items() if len(contents) == 1):
        meta_graph.collection_def["variables"].bytes_list.value.append(_variable(name))
    fill_graph(meta_graph.graph_def, model)
    return serialized(saved_model)


def encode_signature(signature: SignatureDef) -> Any:
    return messages.SignatureDef(
        inputs={key: _info(info) for key, info in signature.inputs.items()},
        outputs={key: _info(info) for key, info in signature.outputs.items()},
        defaults={key: encode_tensor(value) for key, value in signature.defaults.items()},
        method_name="tensorflow/serving/predict",
    )


def _info(info: TensorInfo) -> Any:
    dtype, shape = encode_dtype(info.dtype), encode_shape(info.shape)
    return messages.TensorInfo(name=str(info.tensor), dtype=dtype, tensor_shape=shape)


def _variable(name: str) -> bytes:
    return serialized(
        messages.VariableDef(
            variable_name=f"{name}:0",
            initializer_name=f"save/assign/{name}",
            snapshot_name=f"save/read/{name}:0",
            is_resource=True,
        )
    )


def _checkpoint(values: Values) -> dict[str, NDArray[Any]]:
    return {
        name + suffix: array
        for name, contents in values.items()
        for suffix, array in zip(
            (":keys", ":values") if contents[1:] else ("",), contents, strict=True
        )
    }


def _saver(values: Values) -> Iterator[Node]:
    checkpoint = _checkpoint(values)
    constants = {
        _PREFIX: b"model",
        "save/tensor_names": [key.encode() for key in checkpoint],
        "save/shape_and_slices": [b""] * len(checkpoint),
    }
    for name, value in constants.items():
        yield Node(name, "Const", attrs={"dtype": STRING, "value": np.array(value, STRING)})
    where = tuple(map(Output, constants))
    dtypes = {"dtypes": tuple(array.dtype for array in checkpoint.values())}
    yield Node("save/RestoreV2", "RestoreV2", where, attrs=dtypes)
    reads: list[Output] = []
    for name, contents in values.items():
        restored = [Output("save/RestoreV2", len(reads) + n) for n in range(len(contents))]
        ops = zip(("assign", "read"), _ACCESSORS[len(contents)], (restored, []), strict=True)
        for verb, (op, type_attrs), inputs in ops:
            attrs = {attr: array.dtype for attr, array in zip(type_attrs, contents, strict=True)}
            yield Node(f"save/{verb}/{name}", op, (Output(name), *inputs), attrs=attrs)
        reads += (Output(f"save/read/{name}", n) for n in range(len(contents)))
    yield Node(_RESTORE, "NoOp", control_inputs=tuple(f"save/assign/{name}" for name in values))
    yield Node("save/SaveV2", "SaveV2", (*where, *reads), attrs=dtypes)
    yield Node(_SAVE, "Identity", where[:1], ("save/SaveV2",), attrs={"T": STRING})
