"""The REST API, starting with the examples of TensorFlow Serving's own page on it."""

import gzip
import json
import math
from pathlib import Path

import numpy as np
import pytest

from scheduler.serving import App
from tests.serving.conftest import MAX_MESSAGE_BYTES
from tests.serving.models import REGRESS
from tests.serving.servers import PREDICT, serving

MODEL = "/v1/models/default"
ROWS = [
    {"tag": "foo", "signal": [1, 2, 3, 4, 5], "sensor": [[1, 2], [3, 4]]},
    {"tag": "bar", "signal": [3, 4, 1, 2, 5], "sensor": [[4, 5], [6, 8]]},
]
COLUMNS = {key: [row[key] for row in ROWS] for key in ROWS[0]}


@pytest.mark.parametrize("path", [MODEL, f"{MODEL}/versions/123", "/V1/Models/default?x=1"])
def test_status(server, path):
    status = {"error_code": "OK", "error_message": ""}
    version = {"version": "123", "state": "AVAILABLE", "status": status}
    assert server.ok(path) == {"model_version_status": [version]}


def test_metadata(server):
    answer = server.ok(f"{MODEL}/versions/123/metadata")
    assert answer == server.ok(f"{MODEL}/metadata")
    assert answer["model_spec"] == {"name": "default", "signature_name": "", "version": "123"}
    signature = answer["metadata"]["signature_def"]["signature_def"]["serving_default"]
    shape = {"dim": [{"size": "-1", "name": ""}, {"size": "1", "name": ""}], "unknown_rank": False}
    assert signature["inputs"] == {"x": {"name": "x:0", "dtype": "DT_FLOAT", "tensor_shape": shape}}
    assert signature["method_name"] == "tensorflow/serving/predict"
    assert signature["defaults"] == {}


@pytest.mark.parametrize("path", [PREDICT, f"{MODEL}/versions/123:predict"])
def test_predict(server, path):
    assert server.ok(path, {"instances": [1.0, 2.0, 5.0]}) == {"predictions": [3.5, 4.0, 5.5]}


@pytest.mark.parametrize(
    "signature, key, given, answer",
    [
        ("string", "instances", ["foo", "bar", "baz"], None),
        ("int32", "instances", [[[1, 2]], [[3, 4]]], None),
        ("named", "instances", ROWS, None),
        ("named", "inputs", COLUMNS, None),
        ("named", "inputs", {**COLUMNS, "tag": ["one"]}, None),
        ("named", "inputs", {**COLUMNS, "other": 1}, COLUMNS),
        ("", "instances", [{"x": [2]}, {"x": [4]}], [[4.0], [5.0]]),
        ("", "inputs", {"x": [[2]]}, [[4.0]]),
        ("", "inputs", 2, 4.0),
        ("", "inputs", [[], []], None),
        ("bool", "inputs", [True, False], None),
        ("uint8", "inputs", [0, 255], None),
        ("int64", "inputs", [-(2**63), 2**63 - 1], None),
        ("uint64", "inputs", 2**64 - 1, None),
        ("float16", "inputs", [0.5, 2], [0.5, 2.0]),
        ("float32", "inputs", [1.1, -10.0, 0, 1e-30, 1111111], [1.1, -10.0, 0.0, 1e-30, 1111111.0]),
        ("float64", "inputs", [[0.1 + 0.2]], None),
        ("string", "inputs", 'é\0"null"\n', None),
        ("string", "instances", [{"b64": "aW1hZ2UgYnl0ZXM="}, "b"], ["image bytes", "b"]),
        ("string", "inputs", {"b64": "_-8"}, {"b64": "/+8="}),
        ("bytes", "instances", ["image bytes"], [{"b64": "aW1hZ2UgYnl0ZXM="}]),
    ],
)
def test_forms_and_types(server, signature, key, given, answer):
    result = server.ok(PREDICT, {"signature_name": signature, key: given})
    expected = {"predictions" if key == "instances" else "outputs": answer or given}
    assert json.dumps(result, sort_keys=True) == json.dumps(expected, sort_keys=True)


def test_nan_and_infinity(server):
    text = server.fetch(PREDICT, '{"inputs": [[1.0, -Infinity], [NaN, Infinity]]}')[2]
    assert text == b'{"outputs":[[3.5,-Infinity],[NaN,Infinity]]}'
    answer = server.ok(
        f"{MODEL}:regress", {"signature_name": REGRESS, "examples": [{"x": math.nan}]}
    )
    assert math.isnan(*answer["results"])


def test_every_float_reads_back_the_same(server):
    numbers = np.random.default_rng(0).integers(0, 2**32, 100_000, np.uint32).view(np.float32)
    status, answer = server.call("float32", numbers.tolist())
    assert status == 200
    np.testing.assert_array_equal(np.array(answer["outputs"], np.float32), numbers)


def test_regress(server):
    request = {"signature_name": REGRESS, "examples": [{"x": 1.0}, {"x": [2.0]}]}
    assert server.ok(f"{MODEL}:regress", request) == {"results": [3.5, 4.0]}
    request["context"] = {"more": 2.0}
    assert server.ok(f"{MODEL}:regress", request) == {"results": [4.5, 5.0]}


def test_classify(server):
    examples = [
        {"image": {"b64": "aW1hZ2UgYnl0ZXM="}, "caption": "seaside"},
        {"image": {"b64": "YXdlc29tZSBpbWFnZSBieXRlcw=="}, "caption": "mountains"},
    ]
    request = {"signature_name": "classify_objects", "examples": examples}
    assert server.ok(f"{MODEL}:classify", request)["results"] == [
        [["image bytes", 11.0], ["seaside", 7.0]],
        [["awesome image bytes", 19.0], ["mountains", 9.0]],
    ]
    request = {"signature_name": "scores", "examples": [{"x": 0.2}]}
    assert server.ok(f"{MODEL}:classify", request) == {"results": [[["", 3.1]]]}


def test_code_for_the_declared_shape_never_answers_another(server):
    for x in [[[0, 0, 0]]] * 20 + [[[0, 0]], [0, 0, 0, 0], [[[0]]]]:
        shape = list(np.shape(x))
        y = np.full(shape, 1 / shape[-1])
        status, answer = server.call("softmax", x)
        assert (status, answer["outputs"]["shape"]) == (200, shape)
        np.testing.assert_allclose(answer["outputs"]["y"], y, rtol=1e-6, strict=True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_windows_saves_it(server, encoding):
    assert server.ok(PREDICT, '{\r\n"inputs": 2}\r\n'.encode(encoding)) == {"outputs": 4.0}


def test_gzip(server):
    def post(data):
        return server.rest(PREDICT, data, {"Content-Encoding": "gzip"})

    data = gzip.compress(b'{"inputs": 2}')
    assert post(data) == (200, {"outputs": 4.0})
    assert post(data[:-9])[0] == post(b"{}")[0] == 400
    assert post(gzip.compress(b" " * (MAX_MESSAGE_BYTES + 1)))[0] == 413


def call(signature, inputs, key="inputs"):
    return {"signature_name": signature, key: inputs}


def rows(signature, instances):
    return call(signature, instances, "instances")


def examples(*given, signature=REGRESS):
    return call(signature, list(given), "examples")


FAULTS = [
    ("/v1/models/half:predict", {}, 404, "Servable not found for request: Latest(half)"),
    (f"{MODEL}/versions/1:predict", {}, 404, "for request: Specific(default, 1)"),
    (f"{MODEL}/labels/a:predict", {}, 400, "Unrecognized servable version label: a"),
    ("/v1/models/half", None, 404, "Could not find any versions of model half"),
    ("/v1/models/%22%0A%ff", None, 404, 'model "\n'),
    ("/v1/models/half/metadata", None, 404, "Latest(half)"),
    (f"{MODEL}/versions/1", None, 404, "Could not find version 1 of model default"),
    ("/v1/models", None, 400, "Missing model name"),
    (PREDICT, None, 400, f"Malformed request: GET {PREDICT}"),
    (f"{MODEL}:train", {}, 400, "Malformed request: POST"),
    (f"{MODEL}/versions/{'9' * 5000}", None, 400, "Malformed request"),
    ("/", None, 404, "nothing at /"),
    (PREDICT, "", 400, "JSON Parse error: The document is empty"),
    (PREDICT, '{"instances": [1,]}', 400, "JSON Parse error: "),
    (PREDICT, b'{"inputs": "\xff"}', 400, "not UTF-8 at offset: 12"),
    (PREDICT, '{"inputs": ' + "9" * 5000 + "}", 400, "too many digits"),
    (PREDICT, "[" * 1_000_000, 400, "nested too deeply"),
    (PREDICT, '{"inputs": ' + "[" * 65 + "]" * 65 + "}", 400, "at most 64 levels"),
    (PREDICT, " " * (MAX_MESSAGE_BYTES + 1), 413, "limit of 4,194,304 bytes"),
    (PREDICT, dict.fromkeys(range(99_999), 0), 429, "more than 16,384 members"),
    (PREDICT, '{"inputs": [' + "1," * 99_999, 400, "ends too soon"),
    (PREDICT, [1], 400, "Is not object"),
    (PREDICT, {}, 400, "Missing 'inputs' or 'instances' key"),
    (PREDICT, {"inputs": 1, "instances": [1]}, 400, "only one of"),
    (PREDICT, call(1, 1), 400, "'signature_name' key must be a string value."),
    (PREDICT, call("no", 1), 400, 'Serving signature name: "no" not found in signature def'),
    (PREDICT, rows("", 1), 400, "to be a list"),
    (PREDICT, rows("", []), 400, "No values in 'instances' array"),
    (PREDICT, rows("", [[1, 2], [3]]), 400, "unexpected size: 1 at level: 1 expected size: 2"),
    (PREDICT, rows("", [[1], 2]), 400, "incorrect level"),
    (PREDICT, rows("", [1, [2]]), 400, "list at unexpected level"),
    (PREDICT, rows("", ["1"]), 400, "Type: String is not of expected type: float"),
    (PREDICT, rows("", [1.0, True]), 400, "Type: Boolean is not of expected type: float"),
    (PREDICT, rows("", [None]), 400, "Type: Null is not of expected type: float"),
    (PREDICT, rows("", [1e39]), 400, "out of the range of float"),
    (PREDICT, rows("", [{"z": 1}]), 400, "keys must be equal to: {x}"),
    (PREDICT, rows("", [{"x": 1}, 1]), 400, "element: 1 of 'instances'"),
    (PREDICT, rows("named", [1]), 400, "instances is a plain list"),
    (PREDICT, rows("named", [ROWS[0], {"tag": "a"}]), 400, "element: 1 of 'instances'"),
    (PREDICT, call("named", [1]), 400, "inputs is a plain value/list"),
    (PREDICT, call("named", {"tag": ["a"]}), 400, "Missing named input: sensor"),
    (PREDICT, call("int32", [1.0]), 400, "Type: Number is not of expected type: int32"),
    (PREDICT, call("uint8", [256]), 400, "out of the range of uint8"),
    (PREDICT, call("uint64", [-1]), 400, "out of the range of uint64"),
    (PREDICT, call("bool", [1]), 400, "expected type: bool"),
    (PREDICT, call("string", [1]), 400, "expected type: string"),
    (PREDICT, call("string", ["\ud800"]), 400, "not valid Unicode"),
    (PREDICT, call("string", [{"b64": "?é"}]), 400, "Unable to base64 decode"),
    (PREDICT, call("string", [{"b64": 1}]), 400, "not formatted correctly for base64"),
    (PREDICT, call("complex64", 1), 501, "complex64"),
    (PREDICT, rows("softmax", [[1, 2, 3]]), 400, "inconsistent batch size"),
    (PREDICT, call("spin", [[-1]]), 400, "negative"),
    (PREDICT, call("fill", [10_000, 10_000]), 429, "for one tensor"),
    (PREDICT, call("fill", [2_000_000]), 429, "The outputs are past"),
    (PREDICT, call("fill", [2**30, 0]), 429, "The outputs are past"),
    (PREDICT, call("read", ["missing.txt"]), 404, "'missing.txt'"),
    (f"{MODEL}:regress", {}, 400, "'examples'"),
    (f"{MODEL}:regress", examples(), 400, "'examples'"),
    (f"{MODEL}:regress", examples(1), 400, "Example must be JSON object"),
    (f"{MODEL}:regress", examples({"x": [1.0, "a"]}), 400, "element type in feature: x"),
    (f"{MODEL}:regress", examples({"x": [[1.0]]}), 400, "element type in feature: x"),
    (f"{MODEL}:regress", examples({"x": 2**63}), 400, "range of int64"),
    (f"{MODEL}:regress", examples({"x": 1}), 400, "'x'"),
    (f"{MODEL}:regress", examples({}), 400, "'x'"),
    (f"{MODEL}:regress", examples({}, signature="no"), 400, "No signature was found"),
    (f"{MODEL}:regress", examples({}, signature=""), 400, "takes {x} and gives {y}"),
    (f"{MODEL}:classify", examples({}), 400, "gives classes or scores"),
    (f"{MODEL}:regress", examples(*[{}] * 999) | {"context": {"a": "a" * 9999}}, 413, "limit"),
]


@pytest.mark.parametrize("path, body, status, cause", FAULTS, ids=range(len(FAULTS)))
def test_bad_input(server, everything, path, body, status, cause):
    got, answer = server.rest(path, body)
    assert (got, list(answer)) == (status, ["error"]), answer
    assert cause in answer["error"]
    assert len(answer["error"]) < 500 and everything.name not in answer["error"]


@pytest.mark.parametrize("after", [b"\0", b"\r\n\r\n--boundary--", b"}\xff"])
def test_bytes_after_the_json_are_ignored(server, after):
    assert server.ok(PREDICT, b'{"inputs": 2}' + after) == {"outputs": 4}


def test_an_encoding_that_is_no_compression_is_ignored(server):
    def answer(encoding, body=b'{"inputs": 2}'):
        return server.rest(PREDICT, body, {"Content-Encoding": encoding})

    assert answer("UTF-8") == answer("x-gzip", gzip.compress(b'{"inputs": 2}')) == answer("")
    assert answer("")[0] == 200 and answer("br")[0] == 501


def test_a_name_may_hold_an_escaped_slash(everything):
    with serving(App({"a/b:%41": everything})) as server:
        assert server.ok("/v1/models/a%2Fb%3A%2541:predict", {"inputs": 2}) == {"outputs": 4}
        assert server.states("a%2fb%3a%2541") == {123: "AVAILABLE"}


def test_health_and_metrics(server):
    assert server.ok("/healthz") == server.ok("/readyz") == {"status": "ok"}
    labels = {"model": "default", "method": "Predict", "protocol": "REST"}

    def counts():
        statuses = ("OK", "INVALID_ARGUMENT")
        requests = [server.metric("requests_total", status=s, **labels) for s in statuses]
        return np.array([*requests, server.metric("request_seconds_count", **labels)])

    before = counts()
    for x in (1, 2, "3"):
        server.call("", x)
    server.rest("/v1/models/made-up:predict", {})
    assert list(counts() - before) == [2, 1, 2]
    status, content_type, page = server.fetch("/monitoring/prometheus/metrics")
    assert status == 200 and content_type.startswith("text/plain")
    assert b"trioflow_loads_total" in page and b"made-up" not in page


def test_rows_that_a_reshape_has_mixed_are_refused():
    with serving(App({"default": Path(__file__).parents[2] / "examples/digits"})) as server:
        status, answer = server.rest(PREDICT, {"instances": np.zeros((2, 4, 8)).tolist()})
        assert status == 400 and "[2, 4, 8]" in answer["error"] and "[?, 8, 8]" in answer["error"]
        assert (
            len(server.ok(PREDICT, {"instances": np.zeros((2, 64)).tolist()})["predictions"]) == 2
        )
