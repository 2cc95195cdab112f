"""ONNX Runtime with its default settings, on what tf2onnx makes of the SavedModel."""

import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import onnxruntime

from benchmarks.engines.turns import Call, Turn, inexact, play_blocking
from benchmarks.workloads import INPUT, OUTPUT, SIGNATURE


def play(turns: Iterable[Turn]) -> None:
    play_blocking(load, turns)


def play_int8(turns: Iterable[Turn]) -> None:
    play_blocking(_load_int8, inexact(turns))


def load(folder: Path) -> Call:
    return _open(_converted(folder))


def _load_int8(folder: Path) -> Call:
    from onnxruntime.quantization import quantize_dynamic

    if not (model := folder / "int8.onnx").exists():
        # Its integer convolutions are slower than its float ones.
        ops, partial = ["MatMul", "Gather"], model.with_name("partial.onnx")
        quantize_dynamic(_converted(folder), partial, op_types_to_quantize=ops)
        partial.rename(model)
    return _open(model)


def _converted(folder: Path) -> Path:
    if not (model := folder / "model.onnx").exists():
        _convert(folder, model)
    return model


def _open(model: Path) -> Call:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    outputs = [OUTPUT]
    return lambda x: session.run(outputs, {INPUT: x})[0]


def _convert(folder: Path, model: Path) -> None:
    """In another process, to keep TensorFlow out of this one."""
    print(f"Converting {folder.name} to ONNX", file=sys.stderr)
    partial = model.with_suffix(".partial")
    options = [f"--saved-model={folder}", f"--signature_def={SIGNATURE}", f"--output={partial}"]
    done = subprocess.run(
        [sys.executable, "-m", "tf2onnx.convert", *options], capture_output=True, text=True
    )
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[-1]
        raise RuntimeError(f"tf2onnx failed: {last_line}")
    _spell_out_erfc(partial)
    partial.rename(model)


def _spell_out_erfc(path: Path) -> None:
    """tf2onnx leaves Keras's Erfc in the file, though ONNX has only Erf."""
    import onnx

    model, nodes = onnx.load(path, "protobuf"), []
    for node in model.graph.node:
        if node.op_type != "Erfc":
            nodes.append(node)
            continue
        one, erf = f"{node.name}/one", f"{node.name}/erf"
        model.graph.initializer.append(
            onnx.helper.make_tensor(one, onnx.TensorProto.FLOAT, (), [1])
        )
        nodes.append(onnx.helper.make_node("Erf", node.input, [erf]))
        nodes.append(onnx.helper.make_node("Sub", [one, erf], node.output))
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    onnx.save(model, path, "protobuf")
