"""The methods that run a model, from a request message to a response message."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from devices.errors import Code, Error, invalid
from scheduler.formats.serving import messages
from scheduler.formats.tensors import Budget, decode_tensor, encode_tensor, fill_listed
from scheduler.serving import inference
from scheduler.serving.servable import DEFAULT_SIGNATURE, Tensors
from scheduler.serving.sizes import convert, size_of, sizes_of
from scheduler.serving.version import Version

_MESSAGE_BYTES = 64  # A small message takes about as long to make as this many bytes of a tensor.


def model_spec(request: Any) -> Any:
    if not request.HasField("model_spec"):
        raise invalid("Missing ModelSpec")
    return request.model_spec


def _signature(request: Any) -> str:
    return request.model_spec.signature_name or DEFAULT_SIGNATURE


def _answered_by(version: Version, request: Any) -> dict[str, Any]:
    number = {"value": version.number}
    return {"name": version.name, "version": number, "signature_name": _signature(request)}


async def _predict(version: Version, request: Any, size: int, budget: Budget) -> Any:
    inputs = await convert(size, _decode_inputs, request, budget)
    results = await inference.predict(version, _signature(request), inputs, request.output_filter)
    response = messages.PredictResponse(model_spec=_answered_by(version, request))
    fill = _fill_content if version.settings.tensor_content else fill_listed
    await convert(size_of(results.values()), _fill_outputs, response, results, fill)
    return response


def _decode_inputs(request: Any, budget: Budget) -> Tensors:
    inputs = {}
    for key, proto in request.inputs.items():
        try:
            inputs[key] = decode_tensor(proto, budget, "tensor")
        except Error as error:
            code = Code.INVALID_ARGUMENT if error.code is Code.UNIMPLEMENTED else error.code
            raise Error(code, f"tensor parsing error: {key:.200}. {error.message}") from None
    for size in sizes_of(inputs.values()):
        budget.spend(size)
    return inputs


def _fill_outputs(response: Any, results: Tensors, fill: Callable[[Any, Any], None]) -> None:
    for key, array in results.items():
        fill(response.outputs[key], array)


def _fill_content(proto: Any, array: NDArray[Any]) -> None:
    proto.CopyFrom(encode_tensor(np.asarray(array, order="C")))  # A broadcast would be one value.


def _examples(request: Any, budget: Budget) -> NDArray[Any]:
    given = getattr(request.input, request.input.WhichOneof("kind") or "example_list")
    return inference.with_context(given.examples, given.context, budget)


async def _classify_into(result: Any, version: Version, task: Any, examples: NDArray[Any]) -> None:
    def fill() -> None:
        for row in zip(labels.tolist(), scores.tolist(), strict=True):
            classes = result.classifications.add().classes
            for label, score in zip(*row, strict=True):
                classes.add(label=label.decode(errors="replace"), score=score)

    labels, scores = await inference.classify(version, _signature(task), examples)
    await convert(_MESSAGE_BYTES * scores.size, fill)


async def _regress_into(result: Any, version: Version, task: Any, examples: NDArray[Any]) -> None:
    def fill() -> None:
        for value in values.tolist():
            result.regressions.add(value=value)

    values = await inference.regress(version, _signature(task), examples)
    await convert(_MESSAGE_BYTES * values.size, fill)


async def _one_task(
    response_class: Any, fill: Any, version: Version, request: Any, size: int, budget: Budget
) -> Any:
    examples = await convert(size, _examples, request, budget)
    response = response_class(model_spec=_answered_by(version, request))
    await fill(response.result, version, request, examples)
    return response


_classify = partial(_one_task, messages.ClassificationResponse, _classify_into)
_regress = partial(_one_task, messages.RegressionResponse, _regress_into)
_TASKS = {
    "tensorflow/serving/classify": (_classify_into, "classification_result"),
    "tensorflow/serving/regress": (_regress_into, "regression_result"),
}


def _first_tasks_spec(request: Any) -> Any:
    if not request.tasks:
        raise invalid("A MultiInferenceRequest needs at least one task.")
    return model_spec(request.tasks[0])


async def _multi_inference(version: Version, request: Any, size: int, budget: Budget) -> Any:
    signatures: set[str] = set()
    for task in request.tasks:
        if task.model_spec.name != request.tasks[0].model_spec.name:
            raise invalid("All ModelSpecs in a MultiInferenceRequest must access the same model.")
        if (signature := _signature(task)) in signatures:
            raise invalid(f"Duplicate evaluation of signature: {signature}")
        if signature not in version.servables:
            raise invalid(f"Requested signature not found in model graph: {signature:.200}")
        if (method := task.method_name) not in _TASKS:
            raise Error(Code.UNIMPLEMENTED, f"Unsupported signature method_name: {method:.200}")
        signatures.add(signature)
    examples = await convert(size, _examples, request, budget)
    response = messages.MultiInferenceResponse()
    for task in request.tasks:
        result = response.results.add(model_spec=_answered_by(version, task))
        fill, field = _TASKS[task.method_name]
        await fill(getattr(result, field), version, task, examples)
    return response


@frozen
class Method:
    request_class: Any
    answer: Callable[[Version, Any, int, Budget], Awaitable[Any]]  # The int is the request's size.
    model_spec: Callable[[Any], Any] = model_spec


METHODS = {
    "Predict": Method(messages.PredictRequest, _predict),
    "Classify": Method(messages.ExamplesRequest, _classify),
    "Regress": Method(messages.ExamplesRequest, _regress),
    "MultiInference": Method(messages.MultiInferenceRequest, _multi_inference, _first_tasks_spec),
}
