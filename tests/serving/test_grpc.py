"""The gRPC API, through grpcio and our own messages."""

import grpc
import numpy as np
import pytest

import scheduler
from devices.dtypes import STRING
from scheduler.formats.messages import TensorProto
from scheduler.formats.serving import messages
from scheduler.formats.tensors import PaddingBudget, decode_tensor
from tests.serving.conftest import MAX_MESSAGE_BYTES
from tests.serving.models import ECHOED, ENDLESS, REGRESS, predict_request
from tests.serving.servers import PATIENCE

X = np.float32([1, 2, 5])
EXAMPLES = {"example_list": {"examples": scheduler.make_examples([{"x": 1.0}, {"x": 2.0}])}}


def spec(signature="", name="default", **choice):
    return {"name": name, "signature_name": signature, **choice}


def examples_request(signature, given=EXAMPLES):
    return messages.ExamplesRequest(model_spec=spec(signature), input=given)


def multi_request(*tasks):
    listed = [{"model_spec": s, "method_name": f"tensorflow/serving/{m}"} for s, m in tasks]
    return messages.MultiInferenceRequest(tasks=listed, input=EXAMPLES)


def changed(request, **fields):
    request.MergeFrom(type(request)(**fields))
    return request


def tensor_request(*sizes, dtype=1, **fields):
    shape = {"dim": [{"size": size} for size in sizes]}
    tensor = TensorProto(dtype=dtype, tensor_shape=shape, **fields)
    return changed(predict_request(), inputs={"x": tensor})


@pytest.mark.parametrize("compression", list(grpc.Compression))
def test_predict(server, compression):
    response = server.grpc("Predict", predict_request(x=np.tile(X, 99)), compression=compression)
    assert response.outputs["y"].float_val == [3.5, 4.0, 5.5] * 99
    answered_by = response.model_spec
    assert (answered_by.name, answered_by.version.value) == ("default", 123)
    assert answered_by.signature_name == "serving_default"


@pytest.mark.parametrize("dtype", ECHOED)
@pytest.mark.parametrize("shape", [(), (2, 3), (0, 2)])
def test_each_type_comes_back_in_its_list(server, dtype, shape):
    x = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    x = x.astype(bytes).astype(STRING) if dtype == "string" else x.astype(dtype)
    y = server.grpc("Predict", predict_request(dtype, x=x)).outputs["y"]
    assert not y.tensor_content
    np.testing.assert_array_equal(decode_tensor(y, PaddingBudget()), x, strict=True)


def test_a_short_list_repeats_its_last_value(server):
    response = server.grpc("Predict", tensor_request(3, float_val=[2, 4]))
    assert response.outputs["y"].float_val == [4, 5, 5]


def test_large_messages(server):
    x = np.arange(MAX_MESSAGE_BYTES // 5, dtype=np.float32)
    y = server.grpc("Predict", predict_request("float32", x=x)).outputs["y"]
    np.testing.assert_array_equal(y.float_val, x)


@pytest.mark.parametrize(
    "fields",
    [
        {"float_val": range(99_999)},
        {"float_val": range(90_000)},
        {"float_val": range(99_999), "tensor_content": bytes(4 * 99_999)},
        {"double_val": range(99_999)},
        {"dtype": 2, "double_val": range(99_999)},
        {"dtype": 3, "tensor_content": bytes(range(4)) * 99_999},
        {"dtype": 3, "float_val": range(99_999), "int_val": [7]},
    ],
)
def test_a_large_tensor_means_what_protobuf_would_make_of_it(server, fields):
    request = tensor_request(99_999, **fields)
    x = decode_tensor(request.inputs["x"], PaddingBudget())
    request.model_spec.signature_name = x.dtype.name
    y = server.grpc("Predict", request).outputs["y"]
    np.testing.assert_array_equal(decode_tensor(y, PaddingBudget()), x, strict=True)
    again = request.SerializeToString() + predict_request(x.dtype.name, x=x[:2]).SerializeToString()
    assert decode_tensor(server.grpc("Predict", again).outputs["y"], PaddingBudget()).shape == (2,)


def test_an_output_filter_runs_only_what_it_needs(server):
    request = changed(predict_request("spin", x=[[ENDLESS]]), output_filter=["rows"])
    assert {k: y.int_val for k, y in server.grpc("Predict", request).outputs.items()} == {
        "rows": [1]
    }


def test_regress(server):
    [context] = scheduler.make_examples([{"more": 2.0}])
    given = {"example_list_with_context": {**EXAMPLES["example_list"], "context": context}}
    for examples, values in [(EXAMPLES, [3.5, 4.0]), (given, [4.5, 5.0])]:
        response = server.grpc("Regress", examples_request(REGRESS, examples))
        assert [regression.value for regression in response.result.regressions] == values
        assert response.model_spec.signature_name == REGRESS


def test_classify(server):
    examples = scheduler.make_examples([{"image": "a", "caption": "bc"}])
    request = examples_request("classify_objects", {"example_list": {"examples": examples}})
    [classification] = server.grpc("Classify", request).result.classifications
    assert [(c.label, c.score) for c in classification.classes] == [("a", 1), ("bc", 2)]


def test_multi_inference(server):
    request = multi_request((spec(REGRESS), "regress"), (spec("scores"), "classify"))
    first, second = server.grpc("MultiInference", request).results
    assert [r.value for r in first.regression_result.regressions] == [3.5, 4.0]
    assert [c.classes[0].score for c in second.classification_result.classifications] == [3.5, 4.0]
    assert (second.model_spec.signature_name, second.model_spec.version.value) == ("scores", 123)


def test_metadata_status_and_health(server):
    request = messages.GetModelMetadataRequest(model_spec=spec(), metadata_field=["signature_def"])
    signatures = messages.SignatureDefMap()
    assert server.grpc("GetModelMetadata", request).metadata["signature_def"].Unpack(signatures)
    assert signatures.signature_def["serving_default"].inputs["x"].name == "x:0"
    request = messages.GetModelStatusRequest(model_spec=spec())
    [status] = server.grpc("GetModelStatus", request).model_version_status
    assert (status.version, status.state, status.status.error_code) == (123, status.AVAILABLE, 0)
    for service in ("", "default", "tensorflow.serving.PredictionService"):
        response = server.grpc("Check", messages.HealthCheckRequest(service=service))
        assert response.status == response.SERVING


def test_a_thousand_calls_at_once_get_their_own_answers(server):
    stub = server.stub("Predict")
    calls = [stub.future(predict_request("int64", x=n), timeout=PATIENCE) for n in range(1000)]
    assert [call.result().outputs["y"].int64_val[0] for call in calls] == list(range(1000))


BAD, MISSING = "INVALID_ARGUMENT", "NOT_FOUND"
FAULTS = [
    ("Predict", b"\xff\xff", "INTERNAL", "does not parse"),
    ("Predict", b"", BAD, "Missing ModelSpec"),
    ("Predict", predict_request(name="é\n%"), MISSING, "for request: Latest(é\n%)"),
    ("Predict", predict_request(name="é" * 99_999), MISSING, "Latest(é"),
    ("Predict", changed(predict_request(), model_spec=spec(version={})), MISSING, "(default, 0)"),
    ("Predict", changed(predict_request(), model_spec=spec(version_label="a")), BAD, "label: a"),
    ("Predict", predict_request("no"), "FAILED_PRECONDITION", 'signature key "no" not found.'),
    ("Predict", predict_request(), BAD, "Missing but required: {x}"),
    ("Predict", predict_request(x=X, z=X), BAD, "Sent extra: {z}"),
    ("Predict", predict_request(z=X), BAD, "input tensor alias not found in signature: z"),
    ("Predict", predict_request(x=[1.0]), BAD, "to be float but double is provided"),
    ("Predict", tensor_request(2, tensor_content=b"123"), BAD, "tensor parsing error: x"),
    ("Predict", tensor_request(-1), BAD, "tensor parsing error: x"),
    ("Predict", tensor_request(dtype=20), BAD, "tensor parsing error: x"),
    ("Predict", tensor_request(2**40, 2**40), BAD, "tensor parsing error: x"),
    ("Predict", tensor_request(2**28, float_val=[1]), "RESOURCE_EXHAUSTED", "limit"),
    ("Predict", tensor_request(2**28, float_val=[1, 2]), "RESOURCE_EXHAUSTED", "limit"),
    ("Predict", tensor_request(2**30, 0), "RESOURCE_EXHAUSTED", "limit"),
    ("Predict", tensor_request(9999, dtype=7, string_val=[b"a" * 9999]), "RESOURCE_EXHAUSTED", ""),
    ("Predict", b"\0" * (3 * MAX_MESSAGE_BYTES), "RESOURCE_EXHAUSTED", "limit of 4,194,304"),
    ("Predict", changed(predict_request(x=X), output_filter=["z"]), BAD, "in signature: z"),
    ("Predict", changed(predict_request(x=X), output_filter=["y", "y"]), BAD, "duplicate"),
    ("Regress", examples_request(REGRESS, {}), BAD, "Input is empty."),
    ("Regress", examples_request(REGRESS, {"example_list": {"examples": [b"\xff"]}}), BAD, ""),
    ("Regress", examples_request("scores"), "INVALID_ARGUMENT", "gives outputs"),
    ("Classify", examples_request("no"), BAD, "No signature was found with the name: no"),
    ("MultiInference", multi_request(), BAD, "at least one task"),
    ("MultiInference", multi_request((spec("no"), "regress")), BAD, "not found in model graph"),
    ("MultiInference", multi_request((spec(), "predict")), "UNIMPLEMENTED", "method_name"),
    ("MultiInference", multi_request(*[(spec(REGRESS), "regress")] * 2), BAD, "Duplicate"),
    (
        "MultiInference",
        multi_request((spec(), "regress"), (spec(name="other"), "regress")),
        BAD,
        "the same model",
    ),
    ("GetModelMetadata", messages.GetModelMetadataRequest(model_spec=spec()), BAD, "signature_def"),
    ("GetModelStatus", messages.GetModelStatusRequest(model_spec=spec(name="a")), MISSING, "any"),
    ("Check", messages.HealthCheckRequest(service="other"), MISSING, "'other'"),
]


@pytest.mark.parametrize("method, message, code, cause", FAULTS, ids=range(len(FAULTS)))
def test_bad_input(server, method, message, code, cause):
    got, details = server.grpc_failure(method, message)
    assert got == code and cause in details, details


def test_a_refusal_leaves_the_other_calls_on_its_connection_alone(server):
    slow = server.stub("Predict").future(predict_request("spin", x=[[ENDLESS]]))
    server.wait_for_in_flight(1)
    reload = server.channel.unary_unary(
        "/tensorflow.serving.ModelService/HandleReloadConfigRequest"
    )
    assert reload.future(b"").code() == grpc.StatusCode.UNIMPLEMENTED
    assert server.grpc_failure("Predict", b"\0" * 3 * MAX_MESSAGE_BYTES)[0] == "RESOURCE_EXHAUSTED"
    assert server.grpc("Predict", predict_request(x=X)).outputs["y"].float_val == [3.5, 4.0, 5.5]
    assert slow.cancel()
    server.wait_for_in_flight(0)


def test_expired_calls_stop(server):
    request = predict_request("spin", x=[[ENDLESS]])
    calls = [server.stub("Predict").future(request, timeout=0.05) for _ in range(200)]
    admitted = (call for call in calls if "this deadline" not in call.details())
    assert {call.code() for call in admitted} == {grpc.StatusCode.DEADLINE_EXCEEDED}
    server.wait_for_in_flight(0)
