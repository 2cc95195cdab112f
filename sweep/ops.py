"""Ops that no Keras layer writes, each with every combination of some attrs."""

import gzip
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from sweep.inputs import Draw, floats, integers, sentences
from sweep.recording import Builder, Cases, Program

raw = tf.raw_ops

IMAGES = floats(7, 9, 3)
BOTH = (False, True)
PADDINGS = ("SAME", "VALID")
MODES = ("MIN_COMBINED", "MIN_FIRST", "SCALED")
FLOAT8S = ("float8_e4m3fn", "float8_e5m2")

_CASES: dict[str, Builder] = {}


def cases() -> Cases:
    return _CASES


def combinations(
    function: Callable[..., Any], inputs: Sequence[Draw], choices: dict[str, Sequence[Any]]
) -> Iterator[tuple[str, Builder]]:
    """A named case for each way to give the function's keywords one of their choices."""

    def build(keywords: dict[str, Any], _: np.random.Generator) -> Program:
        return Program(keras, keras.layers.Identity(), partial(function, **keywords), inputs)

    for values in itertools.product(*choices.values()):
        name = ".".join(map(str, (function.__name__, *values)))
        yield name, partial(build, dict(zip(choices, values, strict=True)))


def case(*inputs: Draw, **choices: Sequence[Any]) -> Callable[[Callable[..., Any]], None]:
    return lambda function: _CASES.update(combinations(function, inputs, choices))


def _with_gradients(function: Callable[..., Any], *inputs: Any) -> Any:
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        output = function(*inputs)
        loss = tf.reduce_sum(tf.sin(output))
    return output, tape.gradient(loss, inputs, unconnected_gradients="zero")


def _plain(levels: Any, *ends: Any) -> Any:
    """Quantized levels as ordinary integers, and their range."""
    return tf.bitcast(levels, levels.dtype.name.removeprefix("q")), *ends


def _quint8(x: Any) -> Any:
    return raw.QuantizeV2(
        input=x,
        min_range=tf.reduce_min(x),
        max_range=tf.reduce_max(x),
        T="quint8",
        mode="MIN_FIRST",
    )


def _parts(sparse: Any) -> Any:
    return sparse.indices, sparse.values, sparse.dense_shape


# Quantized types


@case(floats(5, 3), dtype=("qint8", "quint8", "qint16", "quint16"), mode=MODES, narrow=BOTH)
def quantize(x: Any, dtype: str, mode: str, narrow: bool) -> Any:
    attrs = {"mode": mode, "narrow_range": narrow}
    levels, *ends = tf.quantization.quantize(x, -1.3, 2.1, dtype, **attrs)
    return _plain(levels, *ends), tf.quantization.dequantize(levels, *ends, **attrs)


@case(floats(5, 3), dtype=("qint8", "quint8"), mode=MODES[::2], axis=(1, 2))
def quantize_per_channel(x: Any, dtype: str, mode: str, axis: int) -> Any:
    low, high = (reduce(x, (0, 3 - axis)) for reduce in (tf.reduce_min, tf.reduce_max))
    levels, *ends = tf.quantization.quantize(x, low, high, dtype, mode, axis=axis)
    return _plain(levels, *ends), tf.quantization.dequantize(levels, *ends, mode, axis=axis)


@case(integers(100, 6), dtype=("qint8", "quint8", "qint32"), mode=MODES)
def dequantize_weights(x: Any, dtype: str, mode: str) -> Any:
    plain = dtype.removeprefix("q")
    limits = np.iinfo(plain)
    levels = np.linspace(limits.min, 0.99 * limits.max, 24).astype(plain).reshape(6, 4)
    weights = tf.constant(levels.view(tf.as_dtype(dtype).as_numpy_dtype), dtype)
    return tf.cast(x, "float32") @ tf.quantization.dequantize(weights, -0.7, 1.9, mode)


@case(floats(5, 3), axis=(-1, 2))
def uniform_quantize(x: Any, axis: int) -> Any:
    scales, zeros = (0.02, 3) if axis < 0 else ([0.02, 0.1, 0.005], [3, 0, -20])
    attrs = {"scales": scales, "zero_points": zeros, "quantization_axis": axis}
    attrs |= {"quantization_min_val": -127, "quantization_max_val": 127}
    levels = raw.UniformQuantize(input=x, Tout="qint8", **attrs)
    return _plain(levels), raw.UniformDequantize(input=levels, Tout="float32", **attrs)


def _narrowed(levels: Any, low: Any, high: Any) -> Any:
    wide = {"input": levels, "input_min": low, "input_max": high}
    start, end = raw.RequantizationRange(**wide)
    asked = raw.Requantize(
        **wide, requested_output_min=start, requested_output_max=end, out_type="quint8"
    )
    shrunk = raw.QuantizeDownAndShrinkRange(**wide, out_type="quint8")
    return _plain(levels, low, high), _plain(*asked), _plain(*shrunk)


@case(floats(6), floats(6), transpose=("a", "b"))
def quantized_matmul(x: Any, y: Any, transpose: str) -> Any:
    (a, min_a, max_a), (b, min_b, max_b) = _quint8(x), _quint8(y)
    attrs = {"min_a": min_a, "max_a": max_a, "min_b": min_b, "max_b": max_b}
    return _narrowed(*raw.QuantizedMatMul(a=a, b=b, **attrs, **{f"transpose_{transpose}": True}))


@case(IMAGES, floats(2, 3, 5), padding=PADDINGS, stride=(1, 2))
def quantized_conv(x: Any, w: Any, padding: str, stride: int) -> Any:
    names = "input", "min_input", "max_input", "filter", "min_filter", "max_filter"
    inputs = dict(zip(names, (*_quint8(x), *_quint8(w)), strict=True))
    strides = [1, stride, stride, 1]
    return _narrowed(*raw.QuantizedConv2D(**inputs, strides=strides, padding=padding))


@case(floats(6), floats(6), op=("Mul", "Add", "BiasAdd"))
def quantized_arithmetic(x: Any, y: Any, op: str) -> Any:
    first, second = ("input", "bias") if op == "BiasAdd" else "xy"
    names = [f"{end}{name}" for name in (first, second) for end in ("", "min_", "max_")]
    inputs = dict(zip(names, (*_quint8(x), *_quint8(y[0])), strict=True))
    attrs = {"out_type": "qint32"} if op == "BiasAdd" else {}
    return tf.quantization.dequantize(*getattr(raw, f"Quantized{op}")(**inputs, **attrs), MODES[1])


@case(IMAGES, op=("Relu", "Relu6"))
def quantized_activation(x: Any, op: str) -> Any:
    inputs = zip(("features", "min_features", "max_features"), _quint8(4 * x), strict=True)
    return _plain(*getattr(raw, f"Quantized{op}")(**dict(inputs)))


@case(IMAGES, op=("Max", "Avg"), padding=PADDINGS)
def quantized_pool(x: Any, op: str, padding: str) -> Any:
    inputs = dict(zip(("input", "min_input", "max_input"), _quint8(x), strict=True))
    pool = getattr(raw, f"Quantized{op}Pool")
    return _plain(*pool(**inputs, ksize=[1, 3, 2, 1], strides=[1, 2, 2, 1], padding=padding))


@case(floats(6), floats(4))
def quantized_concat(x: Any, y: Any) -> Any:
    values, mins, maxes = zip(_quint8(x), _quint8(3 * y), strict=True)
    levels, low, high = tf.quantization.quantized_concat(1, values, mins, maxes)
    return _plain(
        *raw.QuantizedReshape(tensor=levels, shape=[-1, 5], input_min=low, input_max=high)
    )


@case(floats(40), dtype=FLOAT8S, source=("float32", "float16", "bfloat16", "float64"))
def float8(x: Any, dtype: str, source: str) -> Any:
    narrow = tf.cast(tf.cast(x * tf.exp(3 * x), source), dtype)
    stored = tf.constant(np.array([0.3, -20]).astype(tf.as_dtype(dtype).as_numpy_dtype))
    return [tf.cast(tf.cast(y, source), "float32") for y in (tf.reshape(narrow, [-1, 8]), stored)]


# Gradients


@case(floats(3), bits=(3, 8), narrow=BOTH)
def fake_quant(x: Any, bits: int, narrow: bool) -> Any:
    ops, attrs = tf.quantization, {"num_bits": bits, "narrow_range": narrow}
    low, high = tf.constant([-0.7, 0.2, 0]), tf.constant([1.1, 0.9, 0])
    return [
        _with_gradients(partial(ops.fake_quant_with_min_max_args, min=-1, max=0.6, **attrs), x),
        _with_gradients(partial(ops.fake_quant_with_min_max_vars, **attrs), x, low[0], high[0]),
        _with_gradients(partial(ops.fake_quant_with_min_max_vars, **attrs), x, low[2], high[2]),
        _with_gradients(
            partial(ops.fake_quant_with_min_max_vars_per_channel, **attrs), x, low, high
        ),
    ]


@case(floats(5, 2))
def quantize_and_dequantize(x: Any) -> Any:
    rounded = partial(tf.quantization.quantize_and_dequantize_v2, range_given=True)
    return _with_gradients(rounded, x, tf.constant(-0.7), tf.constant(1.1))


@case(IMAGES, padding=PADDINGS, stride=(1, 2), include_batch_in_index=BOTH)
def max_pool_with_argmax(x: Any, stride: int, **attrs: Any) -> Any:
    return _with_gradients(lambda x: tf.nn.max_pool_with_argmax(x, 3, stride, **attrs)[0], x)


@case(IMAGES, floats(2, 3), padding=PADDINGS, stride=(1, 2), rate=(1, 2), ties=BOTH)
def dilation(x: Any, w: Any, padding: str, stride: int, rate: int, ties: bool) -> Any:
    def dilate(x: Any, w: Any) -> Any:
        return tf.nn.dilation2d(x, w, [1, stride, 1, 1], padding, "NHWC", [1, 1, rate, 1])

    return _with_gradients(dilate, *map(tf.round if ties else tf.identity, (x, w)))


@case(IMAGES, floats(4), method=("bilinear", "nearest"), height=(1, 5), width=(1, 4))
def crop_and_resize(x: Any, boxes: Any, method: str, height: int, width: int) -> Any:
    def crop(x: Any, boxes: Any) -> Any:
        which = tf.range(tf.shape(x)[0]) // 2
        return tf.image.crop_and_resize(x, boxes, which, [height, width], method, 0.5)

    return _with_gradients(crop, x, 0.5 + 0.4 * boxes)


@case(
    IMAGES,
    method=("bilinear", "bicubic", "lanczos3", "lanczos5", "gaussian", "mitchellcubic"),
    antialias=BOTH,
)
def resize(x: Any, **attrs: Any) -> Any:
    return _with_gradients(partial(tf.image.resize, size=[3, 14], **attrs), x)


# Sequences


@case(floats(12, 5), integers(13), beam_width=(1, 3, 100), merge_repeated=BOTH)
def ctc_beam_search(x: Any, lengths: Any, beam_width: int, merge_repeated: bool) -> Any:
    return raw.CTCBeamSearchDecoder(
        inputs=2 * tf.transpose(x, [1, 0, 2]),
        sequence_length=tf.maximum(tf.cast(lengths, "int32"), 2),
        beam_width=beam_width,
        top_paths=min(beam_width, 3),
        merge_repeated=merge_repeated,
    )


@case(floats(9, 5), integers(4, 4), preprocess_collapse_repeated=BOTH, ctc_merge_repeated=BOTH)
def ctc_loss(x: Any, labels: Any, **attrs: Any) -> Any:
    sparse = tf.sparse.from_dense(tf.maximum(tf.cast(labels, "int32"), [1, 0, 0, 0]))
    lengths = 9 - tf.range(tf.shape(x)[0]) % 3
    loss = partial(tf.compat.v1.nn.ctc_loss, sparse, time_major=False, **attrs)
    return _with_gradients(lambda x: loss(x, lengths), x)


@case(integers(3, 2, 70), integers(3, 3, 2), normalize=BOTH)
def edit_distance(a: Any, b: Any, normalize: bool) -> Any:
    a, b = tf.sparse.from_dense(a), tf.sparse.from_dense(b)
    return tf.edit_distance(a, b, normalize), tf.edit_distance(b, a, normalize)


# Matrices


@case(floats(4, 4), floats(4, 4))
def matrix_functions(x: Any, y: Any) -> Any:
    near_identity = 0.3 * tf.complex(x, y) + 3 * tf.eye(4, dtype="complex64")
    values, vectors = tf.linalg.eig(tf.complex(x, y))
    results = [
        tf.linalg.sqrtm(near_identity),
        tf.linalg.sqrtm(tf.math.real(near_identity)),
        tf.linalg.logm(near_identity),
        tf.sort(abs(tf.linalg.eigvals(x))),  # A real matrix's come in no fixed order.
        values,
        abs(vectors),  # Their phases are arbitrary.
    ]
    return [tf.stack([tf.math.real(z), tf.math.imag(z)]) for z in results]


@case(floats(3, 6), floats(6, 2), size=(1, 2, 6), partial_pivoting=BOTH)
def tridiagonal(bands: Any, rhs: Any, size: int, partial_pivoting: bool) -> Any:
    bands, rhs = bands[..., :size] + [[0], [6], [0]], rhs[:, :size]
    solved = tf.linalg.tridiagonal_solve(bands, rhs, partial_pivoting=partial_pivoting)
    return solved, tf.linalg.tridiagonal_matmul(bands, rhs)


# Images


@case(floats(7, 9, 4), floats(12, 4), depth=(1, 3, 4), has_colors=BOTH)
def draw_boxes(x: Any, boxes: Any, depth: int, has_colors: bool) -> Any:
    boxes = 0.4 * boxes + [0.3, 0.3, 0.7, 0.7]
    colors = x[0, 0, :5] if has_colors else None
    return tf.image.draw_bounding_boxes(x[..., :depth], boxes, colors)


@case(IMAGES, floats(2), op=("ExtractGlimpse", "ExtractGlimpseV2"), centered=BOTH, normalized=BOTH)
def glimpse(x: Any, offsets: Any, op: str, **attrs: Any) -> Any:
    offsets *= 0.5 if attrs["normalized"] else 4
    attrs |= {"uniform_noise": False, "noise": "zero"}
    return getattr(raw, op)(input=x, size=[3, 4], offsets=offsets, **attrs)


# Serialization


@case(integers(3, 2, 3), out_type=("string", "variant"))
def sparse_serialization(x: Any, out_type: str) -> Any:
    sparse = tf.sparse.from_dense(x)
    inputs = dict(
        zip(("sparse_indices", "sparse_values", "sparse_shape"), _parts(sparse), strict=True)
    )
    packed = [
        op(**inputs, out_type=out_type) for op in (raw.SerializeSparse, raw.SerializeManySparse)
    ]
    return [raw.DeserializeSparse(serialized_sparse=each, dtype=x.dtype) for each in packed]


@case(integers(3, 2, 3))
def map_over_sparse(x: Any) -> Any:
    spec = tf.SparseTensorSpec([3, 2], x.dtype)
    return _parts(tf.map_fn(tf.sparse.transpose, tf.sparse.from_dense(x), fn_output_signature=spec))


@case(integers(3, 2, 4))
def nested_map_over_ragged(x: Any) -> Any:
    def kept(row: Any) -> Any:
        return tf.map_fn(lambda y: y[y > 0], row, fn_output_signature=spec([None], ragged_rank=0))

    spec = partial(tf.RaggedTensorSpec, dtype=x.dtype)
    ragged = tf.map_fn(kept, x, fn_output_signature=spec([None, None], ragged_rank=1))
    return ragged.flat_values, ragged.nested_row_splits


@case(sentences, integers(1000))
def json_examples(texts: Any, numbers: Any) -> Any:
    form = """{"features": {"feature": {
        "n": {"int64List": {"value": ["@", -3]}}, "x": {"float_list": {"value": [@e-2]}},
        "text": {"bytes_list": {"value": ["@"]}}, "none": {}}}}"""
    number = tf.strings.as_string(numbers)
    a, b, c, d = form.split("@")
    json = tf.strings.join([a, number, b, number, c, tf.io.encode_base64(texts), d])
    features = {
        "n": tf.io.FixedLenFeature([2], "int64"),
        "x": tf.io.FixedLenFeature([], "float32"),
        "text": tf.io.FixedLenFeature([], "string"),
    }
    return tf.io.parse_example(tf.io.decode_json_example(json), features)


@case(integers(3), kind=("ZLIB", "GZIP"))
def decompress(picks: Any, kind: str) -> Any:
    compress = zlib.compress if kind == "ZLIB" else gzip.compress
    items = [compress(data) for data in (b"", b"a\0b", bytes(range(256)) * 999)]
    return tf.io.decode_compressed(tf.gather(items, picks), kind)
