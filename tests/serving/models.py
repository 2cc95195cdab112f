"""A SavedModel with a signature for each thing that the server's tests need."""

import struct

import numpy as np

from devices.dtypes import FLOAT32, INT32, INT64, STRING
from devices.shapes import Shape
from scheduler.formats.serving import messages
from scheduler.formats.tensors import encode_tensor
from scheduler.formats.wire import checksum
from scheduler.formats.writing import encode_saved_model, write_saved_model
from scheduler.functions.values import as_dtype
from tests.graphs import Graph

REGRESS = "tensorflow/serving/regress"
ECHOED = "bool uint8 int32 int64 uint64 float16 float32 float64 complex64 string".split()
ENDLESS = 2**62  # As the signature "spin"'s number of trips.


def write_graph(folder, g, **variables):
    folder.mkdir(parents=True)
    values = {name: (np.asarray(value),) for name, value in variables.items()}
    write_saved_model(folder, encode_saved_model(g.definition(), values), values)
    return folder


def half_plus(g):
    """Adds the default signature, `x / 2 + b`, and returns that function."""
    b = g.read(_variable(g, "b"))

    def apply(x):
        return g.AddV2(g.Mul(x, 0.5), b)

    x = g.placeholder("x", shape=(None, 1))
    g.signature("serving_default", {"x": x}, {"y": apply(x)})
    return apply


def write_half_plus(folder, b):
    half_plus(g := Graph())
    return write_graph(folder, g, b=np.float32(b))


def write_everything(folder):
    g = Graph()
    _examples(g, half_plus(g))
    for name in ECHOED:
        x = g.placeholder(name, as_dtype(name))
        g.signature(name, {"x": x}, {"y": x})
    named = {
        "tag": g.placeholder("tag", STRING, (None,)),
        "signal": g.placeholder("signal", INT32, (None, 5)),
        "sensor": g.placeholder("sensor", INT32, (None, 2, 2)),
    }
    g.signature("named", named, named)
    g.signature("bytes", {"x": named["tag"]}, {"x_bytes": named["tag"]})
    size = g.placeholder("size", INT32, (None,))
    g.signature("fill", {"size": size}, {"y": g.Fill(size, 1.0)})
    g.signature("read", {"x": named["tag"]}, {"y": g.ReadFile(g.Reshape(named["tag"], _ints()))})
    three = g.placeholder("three", shape=(None, 3))
    softmax = {"shape": g.Shape(three), "y": g.Softmax(three)}
    g.signature("softmax", {"x": three}, softmax)
    count = _variable(g, "count")
    counted = g.AssignAddVariableOp(count, 1.0, dtype=FLOAT32)
    g.signature("count", {"x": three}, {"n": g.read(count, after=[counted]), "x": three})
    _spin(g)
    return write_graph(folder, g, b=np.float32(3), count=np.float32(0))


def _variable(g, name):
    return g.VarHandleOp(name=name, shared_name=name, dtype=FLOAT32, shape=Shape(()))


def _ints(*values):
    return np.array(values, INT32)


def _strings(*values):
    return np.array(values, STRING)


def _examples(g, apply):
    examples = g.placeholder("examples", STRING, (None,))

    def feature(name, default):
        none = _strings()
        return g.ParseExampleV2(
            *(examples, none, none, _strings(name), none, default),
            num_sparse=0,
            sparse_types=(),
            ragged_value_types=(),
            ragged_split_types=(),
            dense_shapes=(Shape((1,)),),
        )

    x = g.AddV2(feature(b"x", np.empty(0, FLOAT32)), feature(b"more", np.zeros(1, FLOAT32)))
    g.signature(REGRESS, {"inputs": examples}, {"outputs": apply(x)})
    g.signature("scores", {"inputs": examples}, {"scores": apply(x)})
    classes = g.ConcatV2(feature(b"image", _strings()), feature(b"caption", _strings()), 1)
    scores = g.Cast(g.StringLength(classes), DstT=FLOAT32)
    g.signature("classify_objects", {"inputs": examples}, {"classes": classes, "scores": scores})


def _spin(g):
    """Loops as often as its largest input, refuses a negative one, and tells its batch's size."""

    @g.function(INT64)
    def is_positive(f, n):
        return f.Greater(n, np.int64(0))

    @g.function(INT64)
    def decrement(f, n):
        return f.Sub(n, np.int64(1))

    x = g.placeholder("trips", INT64, (None, None))
    is_valid = g.Assert(g.GreaterEqual(g.Min(x, _ints(0, 1)), np.int64(0)), "negative")
    left = g.while_(is_positive, decrement, g.Max(x, _ints(0, 1), after=[is_valid]))
    rows = g.Slice(g.Shape(x), _ints(0), _ints(1))
    g.signature("spin", {"x": x}, {"y": g.AddV2(x, left), "rows": g.Tile(rows, rows)})


def predict_request(signature="", name="default", **inputs):
    tensors = {key: encode_tensor(np.asarray(value)) for key, value in inputs.items()}
    spec = {"name": name, "signature_name": signature}
    return messages.PredictRequest(model_spec=spec, inputs=tensors)


def write_warmup(folder, *requests):
    """Each is a PredictRequest, a whole PredictionLog, or None for a record with no type."""
    records = b""
    for request in requests:
        log = messages.PredictionLog() if request is None else request
        if isinstance(log, messages.PredictRequest):
            log = messages.PredictionLog(predict_log={"request": log.SerializeToString()})
        for part in (struct.pack("<Q", log.ByteSize()), log.SerializeToString()):
            records += part + struct.pack("<I", checksum(part))
    (folder / "assets.extra").mkdir(exist_ok=True)
    (path := folder / "assets.extra" / "tf_serving_warmup_requests").write_bytes(records)
    return path
