"""Small networks, after Grappler or optimize_for_inference has fused their ops."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.grappler import tf_optimizer
from tensorflow.python.tools import optimize_for_inference_lib

from sweep.inputs import floats
from sweep.ops import BOTH, IMAGES, PADDINGS, combinations
from sweep.recording import BadRecipe, Cases

ACTIVATIONS = ("identity", "relu", "relu6", "elu", "leaky_relu")


def cases() -> Cases:
    recipes: list[tuple[Any, ...]] = [
        (dense, [floats(6)], {"activation": (*ACTIVATIONS, "tanh"), "transpose_b": BOTH}),
        (conv, [IMAGES], {"activation": ACTIVATIONS, "padding": PADDINGS, "norm": BOTH}),
        (unary_chain, [floats(6)], {}),
        (pad_conv, [IMAGES], {"mode": ("REFLECT", "SYMMETRIC"), "padding": PADDINGS}),
        (resize_conv, [IMAGES], {"align_corners": BOTH, "pads": BOTH}),
    ]
    return {name: build for recipe in recipes for name, build in combinations(*recipe)}


def dense(x: Any, activation: str, transpose_b: bool) -> Any:
    def layer(x: Any) -> Any:
        product = tf.matmul(x, _weights(6, 6), transpose_b=transpose_b)
        return _activate(activation, tf.nn.bias_add(product, _weights(6)))

    return _fused(_grappler, layer, x)


def conv(x: Any, activation: str, padding: str, norm: bool) -> Any:
    def layer(x: Any) -> Any:
        y = tf.nn.conv2d(x, _weights(3, 2, 3, 5), [2, 1], padding)
        if not norm:
            return _activate(activation, tf.nn.bias_add(y, _weights(5)))
        statistics = abs(_weights(4, 5))
        y, *_ = tf.compat.v1.nn.fused_batch_norm(y, *statistics, epsilon=0.1, is_training=False)
        return _activate(activation, y)

    return _fused(_grappler, layer, x)


def unary_chain(x: Any) -> Any:
    return _fused(_grappler, lambda x: tf.sqrt(tf.nn.relu6(tf.exp(tf.sin(x)))), x)


def pad_conv(x: Any, mode: str, padding: str) -> Any:
    def layer(x: Any) -> Any:
        padded = tf.pad(x, [[0, 0], [2, 1], [0, 3], [0, 0]], mode)
        return tf.nn.conv2d(padded, _weights(3, 2, 3, 5), 2, padding)

    return _fused(_for_inference, layer, x[:1])


def resize_conv(x: Any, align_corners: bool, pads: bool) -> Any:
    def layer(x: Any) -> Any:
        y = tf.compat.v1.image.resize_bilinear(x, [11, 5], align_corners)
        y = tf.pad(y, [[0, 0], [1, 1], [2, 2], [0, 0]], "REFLECT") if pads else y
        return tf.nn.conv2d(y, _weights(3, 3, 3, 2), 1, "SAME")

    return _fused(_for_inference, layer, x[:1])


def _weights(*shape: int) -> Any:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _activate(name: str, x: Any) -> Any:
    functions = {"identity": tf.identity, "leaky_relu": partial(tf.nn.leaky_relu, alpha=0.3)}
    return (functions.get(name) or getattr(tf.nn, name))(x)


def _fused(optimizer: Callable[[Any], Any], function: Callable[[Any], Any], x: Any) -> Any:
    """Apply the graph that an optimizer makes of a function."""
    with tf.Graph().as_default() as graph, tf.device("/cpu:0"):
        tf.identity(function(tf.compat.v1.placeholder(x.dtype, x.shape, "x")), "y")
    optimized = optimizer(graph)
    if not any(node.op.startswith(("_", "Fused")) for node in optimized.node):
        raise BadRecipe("Nothing was fused.")
    return tf.graph_util.import_graph_def(optimized, {"x": x}, ["y:0"])


def _grappler(graph: Any) -> Any:
    graph.add_to_collection("train_op", graph.get_operation_by_name("y"))
    meta_graph = tf.compat.v1.train.export_meta_graph(graph=graph)
    return tf_optimizer.OptimizeGraph(tf.compat.v1.ConfigProto(), meta_graph)


def _for_inference(graph: Any) -> Any:
    """TensorFlow's kernels for these ops are right only for a batch's first image."""
    return optimize_for_inference_lib.fuse_resize_and_conv(graph.as_graph_def(), ["y"])
