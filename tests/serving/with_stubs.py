"""A client written for TensorFlow Serving. It writes a warm-up file, then reads an address."""

import sys

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    inference_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_log_pb2,
    prediction_service_pb2_grpc,
    regression_pb2,
)

REGRESS, CLASSIFY = "tensorflow/serving/regress", "tensorflow/serving/classify"
TIMEOUT = 60


def spec(signature=""):
    return {"name": "default", "signature_name": signature}


def predict_request(signature, x):
    return predict_pb2.PredictRequest(
        model_spec=spec(signature), inputs={"x": tf.make_tensor_proto(x)}
    )


def example(**features):
    listed = {name: {"float_list": {"value": [value]}} for name, value in features.items()}
    return {"features": {"feature": listed}}


EXAMPLES = {"examples": [example(x=1), example(x=2)]}
INPUT = {"example_list_with_context": {**EXAMPLES, "context": example(more=2)}}
REGRESSION = regression_pb2.RegressionRequest(model_spec=spec(REGRESS), input=INPUT)
CLASSIFICATION = classification_pb2.ClassificationRequest(
    model_spec=spec("scores"), input={"example_list": EXAMPLES}
)
TASKS = [(REGRESS, REGRESS), ("scores", CLASSIFY)]
MULTI = inference_pb2.MultiInferenceRequest(
    tasks=[{"model_spec": spec(name), "method_name": method} for name, method in TASKS], input=INPUT
)
COUNT = predict_request("count", np.zeros((1, 3), np.float32))


def write_warmup(path):
    logs = {"predict": COUNT, "regress": REGRESSION, "classify": CLASSIFICATION}
    with tf.io.TFRecordWriter(path) as writer:
        for kind, request in {**logs, "multi_inference": MULTI}.items():
            log = prediction_log_pb2.PredictionLog(**{f"{kind}_log": {"request": request}})
            writer.write(log.SerializeToString())


def values(result):
    return [regression.value for regression in result.regressions]


def scores(result):
    return [classification.classes[0].score for classification in result.classifications]


def check(channel):
    stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
    response = stub.Predict(predict_request("", [1.0, 2.0, 5.0]), TIMEOUT)
    assert response.outputs["y"].float_val == [3.5, 4.0, 5.5]
    assert response.model_spec.version.value == 123
    assert stub.Predict(COUNT, TIMEOUT).outputs["n"].float_val == [2]  # One was the warm-up.
    for dtype in "bool uint8 int32 int64 uint64 float16 float32 float64 complex64 string".split():
        x = np.arange(6).reshape(2, 3)
        x = x.astype(bytes).astype(object) if dtype == "string" else x.astype(dtype)
        y = stub.Predict(predict_request(dtype, x), TIMEOUT).outputs["y"]
        np.testing.assert_array_equal(tf.make_ndarray(y), x, strict=True)

    assert values(stub.Regress(REGRESSION, TIMEOUT).result) == [4.5, 5.0]
    assert scores(stub.Classify(CLASSIFICATION, TIMEOUT).result) == [3.5, 4.0]
    first, second = stub.MultiInference(MULTI, TIMEOUT).results
    assert values(first.regression_result) == scores(second.classification_result) == [4.5, 5.0]

    request = get_model_metadata_pb2.GetModelMetadataRequest(
        model_spec=spec(), metadata_field=["signature_def"]
    )
    signatures = get_model_metadata_pb2.SignatureDefMap()
    assert stub.GetModelMetadata(request, TIMEOUT).metadata["signature_def"].Unpack(signatures)
    assert signatures.signature_def["serving_default"].inputs["x"].dtype == tf.float32
    request = get_model_status_pb2.GetModelStatusRequest(model_spec=spec())
    response = model_service_pb2_grpc.ModelServiceStub(channel).GetModelStatus(request, TIMEOUT)
    [status] = response.model_version_status
    assert (status.version, status.state, status.status.error_code) == (123, status.AVAILABLE, 0)

    def code(request, timeout=TIMEOUT, **choice):
        request.model_spec.MergeFrom(type(request.model_spec)(**choice))
        return stub.Predict.future(request, timeout).code().name

    assert code(predict_request("", [1.0]), version={"value": 123}) == "OK"
    assert code(predict_request("", [1.0]), version={"value": 1}) == "NOT_FOUND"
    assert code(predict_request("", [1.0]), version_label="none") == "INVALID_ARGUMENT"
    assert code(predict_request("", [1])) == "INVALID_ARGUMENT"
    assert code(predict_request("spin", np.int64([[2**62]])), 0.05) == "DEADLINE_EXCEEDED"


if __name__ == "__main__":
    write_warmup(sys.argv[1])
    print("written", flush=True)
    with grpc.insecure_channel(input(), [("grpc.enable_http_proxy", 0)]) as channel:
        check(channel)
