"""What predict, classify and regress mean, in either protocol.

Where a client may match on TensorFlow Serving's words for an error, these start with the same.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devices.dtypes import FLOAT32, STRING, DType, name_of
from devices.errors import Code, Error, invalid
from scheduler.formats.tensors import Budget
from scheduler.serving.servable import Servable, Tensors
from scheduler.serving.version import Version

_METHOD_NAMES = {
    "prediction": "tensorflow/serving/predict",
    "classification": "tensorflow/serving/classify",
    "regression": "tensorflow/serving/regress",
}


def type_name(dtype: DType) -> str:
    """TensorFlow's name for a dtype."""
    name = name_of(dtype)
    return {"float16": "half", "float32": "float", "float64": "double"}.get(name, name)


def in_braces(names: Iterable[str]) -> str:
    return f"{{{','.join(sorted(names)):.400}}}"


async def predict(
    version: Version, signature: str, inputs: Tensors, output_filter: Sequence[str] = ()
) -> Tensors:
    if (servable := version.servables.get(signature)) is None:
        raise Error(Code.FAILED_PRECONDITION, f'Serving signature key "{signature}" not found.')
    if servable.streams:
        raise Error(Code.UNIMPLEMENTED, "This function streams, which only REST's predict can do.")
    if version.settings.check_method_names:
        _check_method_name(version, signature, "prediction")
    if inputs.keys() != servable.inputs.keys():
        _check_names(servable, inputs)
    for key, array in inputs.items():
        if array.dtype != (dtype := servable.inputs[key].dtype):
            given = type_name(array.dtype)
            raise invalid(f"Expects input {key} to be {type_name(dtype)} but {given} is provided")
    results = await version.run(signature, inputs, _outputs(servable, output_filter))
    for key, array in inputs.items():
        if not servable.inputs[key].partial_shape.admits(array.shape):
            _require_an_answer_for_each_row(servable, key, array, results)
    return results


def _check_method_name(version: Version, signature: str, task: str) -> None:
    """Predict takes any method's signature, and the other methods only their own."""
    is_predict = task == "prediction"
    allowed = [*_METHOD_NAMES.values()] if is_predict else [_METHOD_NAMES[task]]
    if (name := version.metadata.signature_def[signature].method_name) not in allowed:
        raise Error(
            Code.INTERNAL if is_predict else Code.INVALID_ARGUMENT,
            f"Expected {task} signature method_name to be {' or '.join(allowed)}. Was: {name:.200}",
        )


def _require_an_answer_for_each_row(
    servable: Servable, key: str, given: Any, results: Tensors
) -> None:
    """Refuse results in which an input of an undeclared shape has had its rows mixed up.

    TensorFlow Serving ignores declared shapes, so we run such an input too.
    """
    rows = len(given) if given.ndim else 1
    declared = servable.inputs[key].partial_shape
    wrong = [name for name, array in results.items() if (array.shape or (1,))[0] != rows]
    # An output with another declared first axis need not have rows, but some output must.
    first = (declared.dims or ())[:1]
    of_rows = [name for name in wrong if (servable.outputs[name].shape or ())[:1] == first]
    if first and (of_rows or len(wrong) == len(results) > 0):
        name = (of_rows or wrong)[0]
        raise invalid(
            f"Input {key} has the shape {list(given.shape)}, but is declared as {declared}. "
            f"Output {name} came out as {list(results[name].shape)}, which is not one answer for "
            f"each of the {rows} rows."
        )


def _check_names(servable: Servable, inputs: Tensors) -> None:
    extra = inputs.keys() - servable.inputs.keys()
    missing = servable.inputs.keys() - inputs.keys() - servable.defaults.keys()
    if extra and len(inputs) == len(servable.inputs):
        raise invalid(
            f"input tensor alias not found in signature: {min(extra):.200}. "
            f"Inputs expected to be in the set {in_braces(servable.inputs)}."
        )
    if extra or missing:
        raise invalid(
            f"input size does not match signature: {len(inputs)}!={len(servable.inputs)}. "
            f"Sent extra: {in_braces(extra)}. Missing but required: {in_braces(missing)}."
        )


def _outputs(servable: Servable, output_filter: Sequence[str]) -> tuple[str, ...]:
    if not output_filter:
        return tuple(servable.outputs)
    chosen: set[str] = set()
    for key in output_filter:
        if key not in servable.outputs:
            raise invalid(
                f"output tensor alias not found in signature: {key:.200} "
                f"Outputs expected to be in the set {in_braces(servable.outputs)}."
            )
        if key in chosen:
            raise invalid(f"duplicate output tensor alias: {key}")
        chosen.add(key)
    return tuple(key for key in servable.outputs if key in chosen)


def with_context(examples: Sequence[bytes], context: bytes, budget: Budget) -> NDArray[Any]:
    """Merge the context into each tf.Example. Two protobuf messages end to end are their union."""
    if not len(examples):
        raise invalid("Input is empty.")
    budget.spend(len(context) * len(examples))
    return np.array([context + example for example in examples], STRING)


async def classify(
    version: Version, signature: str, examples: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Run a classification signature, for labels and scores of shape [examples, classes]."""
    results = await _run(version, signature, examples, "classification", ["classes", "scores"])
    for key, array in results.items():
        _check_type(key, array, STRING if key == "classes" else FLOAT32)
        if array.ndim != 2 or len(array) != len(examples):
            raise invalid(
                f"Expected Tensor shape: [batch_size num_classes] with a batch size of "
                f"{len(examples)}, but {key} has the shape {list(array.shape)}"
            )
    shape, *others = {array.shape for array in results.values()}
    if others:
        raise invalid("Tensors class and score should match in dim_size(1).")
    labels = results.get("classes", np.full(shape, b"", STRING))
    return labels, results.get("scores", np.zeros(shape, FLOAT32))


async def regress(version: Version, signature: str, examples: NDArray[Any]) -> NDArray[Any]:
    """Run a regression signature, for one value for each example."""
    values = (await _run(version, signature, examples, "regression", ["outputs"]))["outputs"]
    _check_type("outputs", values, FLOAT32)
    if values.shape not in [(len(examples),), (len(examples), 1)]:
        raise invalid(
            "Expected output Tensor shape to be either [batch_size] or [batch_size, 1] with a "
            f"batch size of {len(examples)}, but got {list(values.shape)}"
        )
    return values.reshape(-1)


async def _run(
    version: Version, signature: str, examples: NDArray[Any], task: str, outputs: Sequence[str]
) -> Tensors:
    if (servable := version.servables.get(signature)) is None:
        raise invalid(f"No signature was found with the name: {signature:.200}")
    if version.settings.check_method_names:
        _check_method_name(version, signature, task)
    wanted = (
        f"A {task} signature takes {{inputs}} and gives {' or '.join(outputs)}, but "
        f"{signature!r} takes {in_braces(servable.inputs)} and gives {in_braces(servable.outputs)}."
    )
    offered = [key for key in outputs if key in servable.outputs]
    if [*servable.inputs] != ["inputs"] or not offered or len(servable.outputs) > len(outputs):
        raise invalid(wanted)
    return await predict(version, signature, {"inputs": examples}, offered)


def _check_type(key: str, array: NDArray[Any], dtype: DType) -> None:
    if array.dtype != dtype:
        raise invalid(f"Expected {key} Tensor of {type_name(dtype)}. Got: {type_name(array.dtype)}")
