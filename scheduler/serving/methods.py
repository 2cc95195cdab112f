"""The methods that run a model, from a request message to a response message."""

import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from attrs import frozen
from numpy.typing import NDArray

from devices.dtypes import STRING
from devices.errors import Code, Error, invalid
from devices.kernels.operands import MAX_RANK
from scheduler.formats.serving import messages
from scheduler.formats.serving.requests import MAP_KEY, MAP_VALUE, Request
from scheduler.formats.tensors import decode_dtype, decode_tensor, tensor_pieces
from scheduler.formats.wire import as_field
from scheduler.serving import inference
from scheduler.serving.budget import ITEM_BYTES, RequestBudget, TooLarge, outputs_too_large
from scheduler.serving.servable import DEFAULT_SIGNATURE, Tensors
from scheduler.serving.sizes import convert, size_of, sizes_of
from scheduler.serving.version import Version

Pieces = list[bytes]  # End to end, they are a message.

_OUTPUTS = messages.PredictResponse.DESCRIPTOR.fields_by_name["outputs"].number
_LISTING_COST = 4  # A byte of a tensor may take as long to list as this many take to parse.


def model_spec(request: Any) -> Any:
    if not request.HasField("model_spec"):
        raise invalid("Missing ModelSpec")
    return request.model_spec


def _signature(request: Any) -> str:
    return request.model_spec.signature_name or DEFAULT_SIGNATURE


def _answered_by(version: Version, request: Any) -> dict[str, Any]:
    number = {"value": version.number}
    return {"name": version.name, "version": number, "signature_name": _signature(request)}


async def _predict(version: Version, received: Request, budget: RequestBudget) -> Pieces:
    request = received.message
    inputs = await convert(received.size, _decode_inputs, received, budget)
    results = await inference.predict(version, _signature(request), inputs, request.output_filter)
    size = size_of(results.values())
    budget.hold(size)
    return await convert(_LISTING_COST * size, _encode_outputs, version, request, results, budget)


def _encode_outputs(
    version: Version, request: Any, results: Tensors, budget: RequestBudget
) -> Pieces:
    head = messages.PredictResponse(model_spec=_answered_by(version, request))
    pieces = [head.SerializeToString()]
    for key, array in results.items():
        tensor = tensor_pieces(array, as_content=version.settings.tensor_content)
        budget.hold(sum(map(len, tensor)))
        entry = as_field(MAP_KEY, [key.encode()]) + as_field(MAP_VALUE, tensor)
        pieces += as_field(_OUTPUTS, entry)
    return pieces


def _hold_answer(size: int, budget: RequestBudget) -> None:
    if size > budget.limit:
        raise outputs_too_large(budget.limit)
    budget.hold(size)


def _decode_inputs(received: Request, budget: RequestBudget) -> Tensors:
    inputs = {}
    for key, proto in received.message.inputs.items():
        if decode_dtype(proto.dtype) == STRING:
            sizes = (dim.size for dim in proto.tensor_shape.dim[:MAX_RANK])
            if math.prod(sizes) * ITEM_BYTES > budget.limit:
                raise TooLarge(budget.limit // ITEM_BYTES, "strings")
        try:
            inputs[key] = decode_tensor(proto, budget, "tensor", received.raw_values.get(key))
        except Error as error:
            code = Code.INVALID_ARGUMENT if error.code is Code.UNIMPLEMENTED else error.code
            raise Error(code, f"tensor parsing error: {key:.200}. {error.message}") from None
    for size in sizes_of(inputs.values()):
        budget.spend(size)
    return inputs


def _examples(request: Any, budget: RequestBudget) -> NDArray[Any]:
    given = getattr(request.input, request.input.WhichOneof("kind") or "example_list")
    return inference.with_context(given.examples, given.context, budget)


async def _classify_into(
    result: Any, version: Version, task: Any, examples: NDArray[Any], budget: RequestBudget
) -> None:
    def fill() -> None:
        for row in zip(labels.tolist(), scores.tolist(), strict=True):
            classes = result.classifications.add().classes
            for label, score in zip(*row, strict=True):
                classes.add(label=label.decode(errors="replace"), score=score)

    labels, scores = await inference.classify(version, _signature(task), examples)
    _hold_answer(ITEM_BYTES * scores.size, budget)
    await convert(ITEM_BYTES * scores.size, fill)


async def _regress_into(
    result: Any, version: Version, task: Any, examples: NDArray[Any], budget: RequestBudget
) -> None:
    def fill() -> None:
        for value in values.tolist():
            result.regressions.add(value=value)

    values = await inference.regress(version, _signature(task), examples)
    _hold_answer(ITEM_BYTES * values.size, budget)
    await convert(ITEM_BYTES * values.size, fill)


async def _one_task(
    response_class: Any, fill: Any, version: Version, received: Request, budget: RequestBudget
) -> Pieces:
    request = received.message
    examples = await convert(received.size, _examples, request, budget)
    response = response_class(model_spec=_answered_by(version, request))
    await fill(response.result, version, request, examples, budget)
    return [await convert(budget.held, response.SerializeToString)]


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


async def _multi_inference(version: Version, received: Request, budget: RequestBudget) -> Pieces:
    request, signatures = received.message, set[str]()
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
    examples = await convert(received.size, _examples, request, budget)
    response = messages.MultiInferenceResponse()
    for task in request.tasks:
        result = response.results.add(model_spec=_answered_by(version, task))
        fill, field = _TASKS[task.method_name]
        await fill(getattr(result, field), version, task, examples, budget)
    return [await convert(budget.held, response.SerializeToString)]


@frozen
class Method:
    request_class: Any
    answer: Callable[[Version, Request, RequestBudget], Awaitable[Pieces]]
    model_spec: Callable[[Any], Any] = model_spec


METHODS = {
    "Predict": Method(messages.PredictRequest, _predict),
    "Classify": Method(messages.ExamplesRequest, _classify),
    "Regress": Method(messages.ExamplesRequest, _regress),
    "MultiInference": Method(messages.MultiInferenceRequest, _multi_inference, _first_tasks_spec),
}
