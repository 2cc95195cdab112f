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
from scheduler.formats.captures import with_copies_merged
from scheduler.formats.default_setup import default_initializers, default_saver
from scheduler.formats.files import quoted, stamp_of
from scheduler.formats.graphs import decode_graph
from scheduler.formats.object_graph import SavedFunctions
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
        assets = _assets(meta_graph, folder)
        model = _with_setup(model, meta_graph, dict(assets), folder)
    except Error as error:
        raise error.at(source=label) from None
    fed = (Path(os.fsdecode(name.item())) for step in model.setup for name in step.feeds.values())
    files = {Path(f"{path}.index") if path == _prefix(folder) else path for path in fed}
    stamps = {path: stamp_of(path) for path in files}
    if objects := meta_graph.object_graph_def:
        model = with_copies_merged(model)
        paths = [path for _, path in assets]
        model = evolve(model, saved_functions=SavedFunctions(objects, model, paths, label))
    return evolve(model, signatures=signatures, folder=folder, stamps=stamps)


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
    if tags is None and wanted not in tag_sets and frozenset() in tag_sets:
        wanted = frozenset()  # A Hub module's graph for inference has no tags.
    if wanted not in tag_sets:
        raise Error(
            Code.NOT_FOUND,
            f"{label} has no meta graph with the tags {sorted(wanted)}. "
            f"Ask for one of its tag sets: {', '.join(str(sorted(found)) for found in tag_sets)}.",
        )
    return meta_graphs[tag_sets.index(wanted)]


def _with_setup(
    model: ModelDef, meta_graph: Any, assets: dict[Output, NDArray[Any]], folder: Path
) -> ModelDef:
    saver, prefix, nodes = meta_graph.saver_def, _prefix(folder), model.nodes
    filename, restore_op = saver.filename_tensor_name, saver.restore_op_name
    has_checkpoint = _is_to_be_restored(prefix, nodes)
    if has_checkpoint and not restore_op and (added := default_saver(meta_graph, nodes)):
        filename, restore_op, nodes = added[0].name, added[-1].name, (*nodes, *added)
    steps = []
    if has_checkpoint and restore_op:
        Bundle(prefix, lambda path: confined(path, folder)).check_shards()
        feeds = {**assets, Output.parse(filename): _path_tensor(prefix)}
        steps.append(SetupStep("restore", feeds, (Output.parse(restore_op).node,)))
    init_ops = [init_op] if (init_op := _init_op(meta_graph)) else []
    if not init_ops and (not saver.restore_op_name or (folder / "tfhub_module.pb").exists()):
        init_ops = default_initializers(meta_graph)
    if init_ops:
        steps.append(SetupStep("init", assets, tuple(Output.parse(op).node for op in init_ops)))
    return evolve(model, nodes=nodes, setup=tuple(steps))


def _is_to_be_restored(prefix: Path, nodes: Iterable[Node]) -> bool:
    """Whether there is a checkpoint. Part of one counts, so that the rest is reported missing."""
    if os.path.lexists(f"{prefix}.index"):
        return True
    has_variables = any(node.op in VARIABLE_OPS for node in nodes)
    return has_variables and any(prefix.parent.glob(f"{prefix.name}.data-*"))


def _assets(meta_graph: Any, folder: Path) -> list[tuple[Output, NDArray[Any]]]:
    """The tensor that names each asset, and the path to feed it."""
    assets = meta_graph.asset_file_def or [
        messages.AssetFileDef.FromString(packed.value)
        for packed in meta_graph.collection_def[_ASSET_COLLECTION].any_list.value
    ]
    paths = (confined(folder / "assets" / asset.filename, folder) for asset in assets)
    tensors = (Output.parse(asset.tensor_info.name) for asset in assets)
    return [*zip(tensors, map(_path_tensor, paths), strict=True)]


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
