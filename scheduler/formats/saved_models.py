"""SavedModels, decoded: the meta graph for some tags, its signatures and its setup."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from devices.dtypes import STRING
from devices.errors import Code, Error
from devices.kernels.context import confined
from scheduler.formats import messages
from scheduler.formats.bundle import Bundle
from scheduler.formats.files import quoted, stamp_of
from scheduler.formats.graphs import decode_graph
from scheduler.formats.signatures import decode_signature
from scheduler.formats.tensors import PaddingBudget
from scheduler.formats.wire import Malformed
from scheduler.graph.definitions import ModelDef, SetupStep
from scheduler.graph.nodes import Node, Output

_DEFAULT_TAGS = frozenset({"serve"})
_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
_ASSET_COLLECTION = "saved_model_assets"
VARIABLE_OPS = frozenset({"VarHandleOp", "Variable", "VariableV2"})


def decode_saved_model(
    outline: Any, tags: frozenset[str] | None, folder: Path, label: str
) -> ModelDef:
    """Decode a SavedModelOutline from the resolved `folder`."""
    meta_graph = choose_meta_graph(outline.meta_graphs, tags, label)
    model = decode_graph(meta_graph.graph_def, folder.name, label)
    budget = PaddingBudget()
    try:
        signatures = {
            name: decode_signature(meta_graph.signature_def[name], budget)
            for name in sorted(meta_graph.signature_def)
            if name != _INIT_SIGNATURE
        }
        setup = _setup(meta_graph, model.nodes, folder)
    except Error as error:
        raise error.at(source=label) from None
    fed = (Path(os.fsdecode(name.item())) for step in setup for name in step.feeds.values())
    files = {Path(f"{path}.index") if path == _prefix(folder) else path for path in fed}
    stamps = {path: stamp_of(path) for path in files}
    return evolve(model, signatures=signatures, setup=setup, folder=folder, stamps=stamps)


def require_unchanged(model: ModelDef) -> None:
    """Fail if a model's files have changed, lest one export's graph run with another's weights."""
    for path, stamp in model.stamps.items():
        if stamp_of(path) != stamp:
            raise Error(
                Code.FAILED_PRECONDITION,
                f"{quoted(path)} has been changed or removed since its model was loaded. "
                "Load the model again.",
            )


def _prefix(folder: Path) -> Path:
    return folder / "variables" / "variables"


def choose_meta_graph(meta_graphs: Any, tags: frozenset[str] | None, label: str) -> Any:
    if not meta_graphs:
        raise Malformed("it has no meta graph")
    if tags is None and len(meta_graphs) == 1:
        return meta_graphs[0]
    wanted = _DEFAULT_TAGS if tags is None else tags
    tag_sets = [frozenset(meta_graph.meta_info_def.tags) for meta_graph in meta_graphs]
    if wanted not in tag_sets:
        raise Error(
            Code.NOT_FOUND,
            f"{label} has no meta graph with the tags {sorted(wanted)}. "
            f"Ask for one of its tag sets: {', '.join(str(sorted(found)) for found in tag_sets)}.",
        )
    return meta_graphs[tag_sets.index(wanted)]


def _setup(meta_graph: Any, nodes: Iterable[Node], folder: Path) -> tuple[SetupStep, ...]:
    assets = _asset_feeds(meta_graph, folder)
    saver, prefix = meta_graph.saver_def, _prefix(folder)
    steps = []
    if saver.restore_op_name and _is_to_be_restored(prefix, nodes):
        Bundle(prefix, lambda path: confined(path, folder)).check_shards()
        feeds = {**assets, Output.parse(saver.filename_tensor_name): _path_tensor(prefix)}
        steps.append(SetupStep("restore", feeds, (Output.parse(saver.restore_op_name).node,)))
    if init_op := _init_op(meta_graph):
        steps.append(SetupStep("init", assets, (Output.parse(init_op).node,)))
    return tuple(steps)


def _is_to_be_restored(prefix: Path, nodes: Iterable[Node]) -> bool:
    """Whether there is a checkpoint. Part of one counts, so that the rest is reported missing."""
    if os.path.lexists(f"{prefix}.index"):
        return True
    has_variables = any(node.op in VARIABLE_OPS for node in nodes)
    return has_variables and any(prefix.parent.glob(f"{prefix.name}.data-*"))


def _asset_feeds(meta_graph: Any, folder: Path) -> dict[Output, NDArray[Any]]:
    assets = meta_graph.asset_file_def or [
        messages.AssetFileDef.FromString(packed.value)
        for packed in meta_graph.collection_def[_ASSET_COLLECTION].any_list.value
    ]
    return {
        Output.parse(asset.tensor_info.name): _path_tensor(
            confined(folder / "assets" / asset.filename, folder)
        )
        for asset in assets
    }


def _init_op(meta_graph: Any) -> str | None:
    if _INIT_SIGNATURE in meta_graph.signature_def:
        outputs = meta_graph.signature_def[_INIT_SIGNATURE].outputs
        if _INIT_SIGNATURE not in outputs:
            raise Error(Code.FAILED_PRECONDITION, f"The signature {_INIT_SIGNATURE} names no op.")
        return str(outputs[_INIT_SIGNATURE].name)
    for collection in _INIT_COLLECTIONS:
        if collection in meta_graph.collection_def:
            names = meta_graph.collection_def[collection].node_list.value
            if len(names) != 1:
                raise Error(
                    Code.FAILED_PRECONDITION,
                    f"The collection {collection} must name one op, but names {len(names)}.",
                )
            return str(names[0])
    return None


def _path_tensor(path: Path) -> NDArray[Any]:
    tensor = np.array(os.fsencode(path), STRING)
    tensor.flags.writeable = False
    return tensor
