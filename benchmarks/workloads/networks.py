"""Keras models with random weights. The caller seeds Keras."""

from collections.abc import Callable

import keras
import numpy as np
from keras import layers

VOCABULARY = 10_000


def mlp() -> keras.Model:
    hidden = [layers.Dense(512, activation="relu") for _ in range(2)]
    return keras.Sequential([keras.Input((784,)), *hidden, layers.Dense(10)])


def lstm() -> keras.Model:
    return keras.Sequential([keras.Input((100, 64)), layers.LSTM(128), layers.Dense(10)])


def transformer() -> keras.Model:
    tokens = h = keras.Input((128, 256))
    for _ in range(4):
        h = layers.LayerNormalization()(h + layers.MultiHeadAttention(4, 64)(h, h))
        wide = layers.Dense(1024, activation="gelu")(h)
        h = layers.LayerNormalization()(h + layers.Dense(256)(wide))
    return keras.Model(tokens, h)


def transformer_int8() -> keras.Model:
    model = transformer()
    model.quantize("int8")
    return model


def transformer_float16() -> keras.Model:
    return _with_policy("mixed_float16", transformer)


def transformer_bfloat16() -> keras.Model:
    return _with_policy("bfloat16", transformer)


def unet_float16() -> keras.Model:
    return _with_policy("float16", unet)


def _with_policy(policy: str, make: Callable[[], keras.Model]) -> keras.Model:
    """The model computes in a narrow type, and takes and gives float32."""
    keras.config.set_dtype_policy(policy)
    inner = make()
    keras.config.set_dtype_policy("float32")
    x = keras.Input(inner.input_shape[1:])
    return keras.Model(x, keras.ops.cast(inner(x), "float32"))


def mobilenet() -> keras.Model:
    return _calibrated(keras.applications.MobileNetV2(weights=None, classifier_activation=None))


def resnet() -> keras.Model:
    return _calibrated(keras.applications.ResNet50(weights=None, classifier_activation=None))


def efficientnet() -> keras.Model:
    return _calibrated(keras.applications.EfficientNetB0(weights=None, classifier_activation=None))


def tagger() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((64,), dtype="int32"),
            layers.Embedding(VOCABULARY, 128),
            layers.Bidirectional(layers.GRU(96, return_sequences=True)),
            layers.Dense(17),
        ]
    )


def unet() -> keras.Model:
    def convolve_twice(h: keras.KerasTensor, width: int) -> keras.KerasTensor:
        for _ in range(2):
            h = layers.Conv2D(width, 3, padding="same", activation="relu")(h)
        return h

    image = h = keras.Input((128, 128, 3))
    skips = []
    for width in (16, 32, 64):
        skips.append(convolve_twice(h, width))
        h = layers.MaxPooling2D()(skips[-1])
    h = convolve_twice(h, 128)
    for skip in reversed(skips):
        width = skip.shape[-1]
        h = layers.Conv2DTranspose(width, 2, strides=2)(h)
        h = convolve_twice(layers.Concatenate()([h, skip]), width)
    return keras.Model(image, layers.Conv2D(4, 1)(h))


def _calibrated(model: keras.Model) -> keras.Model:
    """Fit batch norm to noise. Without that, signals vanish and any input gives one answer."""
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    noise = np.random.default_rng(0).standard_normal((8, *model.input_shape[1:]), np.float32)
    model(noise, training=True)
    return model
