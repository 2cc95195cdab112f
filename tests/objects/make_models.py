"""Write the models of `data/`, and TensorFlow's answers. It needs TensorFlow and tf_keras.

Usage: python tests/objects/make_models.py
"""

import json
import os
import shutil
import tempfile
from collections import namedtuple
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

DATA = Path(__file__).resolve().parent / "data"
X = np.arange(6, dtype=np.float32).reshape(2, 3)
Pair = namedtuple("Pair", "a b")
S = tf.TensorSpec


class Head(tf.Module):
    def __init__(self, k):
        self.w, self.c = tf.Variable(X.T * k), tf.constant([k, -k])

    @tf.function(input_signature=[S([None, 3])])
    def embed(self, x):
        return x @ self.w + self.c


class Tree(tf.Module):
    def __init__(self):
        self.head, self.heads, self.named = Head(1.0), [Head(2.0)], {"a.b/c": Head(3.0)}
        self.alias, self.n = self.head, tf.Variable(0, name="n")
        self.asset = tf.saved_model.Asset("words.txt")
        words = tf.lookup.TextFileInitializer("words.txt", tf.string, -2, tf.int64, -1)
        self.fixed = tf.lookup.StaticHashTable(words, -1)
        table = tf.lookup.experimental.MutableHashTable
        self.tables = [table(tf.string, tf.int32, -1) for _ in range(2)]
        for number, table in enumerate(self.tables):
            table.insert(["b"], [7 + number])

    @tf.function
    def __call__(self, x, training=False, scale=1.0):
        return self.head.embed(x) * (2.0 if training else 1.0) * scale

    @tf.function
    def nested(self, d, *rest, mode="sum", **more):
        return {"pair": Pair(d["a"] - d["b"][0], [d["b"][1], None]), "rest": rest, "more": more}

    @tf.function
    def untraced_default(self, x, training=None, mode="same"):
        return (x + bool(training)) * (2 if mode == "double" else 1)

    @tf.function
    def rows(self, x):
        return tf.constant(x.shape[0] or -1)

    @tf.function
    def double(self, x):
        return x + x

    @tf.function(input_signature=[S([None], tf.string)])
    def look(self, words):
        found = [table.lookup(words) for table in (self.fixed, *self.tables)]
        return *found, tf.io.read_file(self.asset)

    @tf.function(input_signature=[S([], tf.int32)])
    def bump(self, by=1):
        self.n.assign_add(by)

    @tf.function(input_signature=[tf.RaggedTensorSpec([None, None], tf.float32)])
    def ragged(self, r):
        return r * 2, r.to_sparse()

    @tf.function(input_signature=[tf.IndexedSlicesSpec([None])])
    def slices(self, s):
        return s.values


def tree():
    m = Tree()
    for constants in ({"training": True}, {}, {"scale": 3.0}):
        m.__call__.get_concrete_function(S([None, 3]), **constants)
    for constants in (
        {"training": True},
        {"training": False},
        {"training": False, "mode": "double"},
    ):
        m.untraced_default.get_concrete_function(S([]), **constants)
    d = {"b": [S([]), S([], tf.int32)], "a": S([])}
    m.nested.get_concrete_function(d)
    m.nested.get_concrete_function(d, S([]), mode="max", z=S([]), c=S([]))
    for shape in ([4, 3], [None, 3]):
        m.rows.get_concrete_function(S(shape))
    for dtype in (tf.int32, tf.float32, tf.float64, tf.string):
        m.double.get_concrete_function(S(None, dtype))
    m.bare = tf.function(lambda a, k, b: a - k * b).get_concrete_function(S([]), 2.0, S([]))
    m.wrapped = tf.compat.v1.wrap_function(lambda a, b: a - b, [S([]), S([])])
    tf.saved_model.save(m, "tree", signatures={})
    outer = tf.Module()
    outer.inner = inner = tf.saved_model.load("tree")
    outer.count = tf.function(lambda: {"n": inner.n + 0}, input_signature=[])
    del inner.slices
    tf.saved_model.save(outer, "saved_again", signatures=outer.count)
    loaded = tf.saved_model.load("tree")
    return loaded(X)


def keras_3():
    layers = keras.layers
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2), layers.BatchNormalization()])
    model.compile("adam", "mse")
    model.fit(X, X[:, :2], verbose=0)
    model.embed = tf.function(lambda x: model(x), input_signature=[S([None, 3])])
    tf.saved_model.save(model, "keras_3")
    loaded = tf.saved_model.load("keras_3")
    return loaded.embed(X)


def keras_2():
    x = tf_keras.Input((3,))
    model = tf_keras.Model({"x": x}, {"y": tf_keras.layers.BatchNormalization()(x)})
    model.save("keras_2")
    loaded = tf.saved_model.load("keras_2")
    return loaded({"x": X}, training=True)["y"]


def hub():
    """As `hub.create_module_spec` exports: no saver, no init op, and a graph with no tags."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 3])
        parts = v1.fixed_size_partitioner(2)
        w = v1.get_variable("w", [3, 2], partitioner=parts, use_resource=False)
        b = v1.get_variable("b", [2], use_resource=True)
        words = tf.lookup.KeyValueTensorInitializer(["a", "b"], [10.0, 20.0])
        y = x @ w + b + v1.lookup.StaticHashTable(words, 0.0).lookup(tf.constant(["b", "a"]))
        graph = v1.train.export_meta_graph()
        graph.signature_def["default"].CopyFrom(
            v1.saved_model.predict_signature_def({"x": x}, {"default": y})
        )
        graph.signature_def["other"].CopyFrom(graph.signature_def["default"])
        session.run(v1.global_variables_initializer())
        Path("hub/variables").mkdir(parents=True)
        saver = v1.train.Saver()
        saver.save(session, "hub/variables/variables", write_meta_graph=False, write_state=False)
    saved = SavedModel(saved_model_schema_version=1, meta_graphs=[graph, graph])
    saved.meta_graphs[0].meta_info_def.tags.append("train")
    Path("hub/saved_model.pb").write_bytes(saved.SerializeToString())
    Path("hub/tfhub_module.pb").write_bytes(b"\x08\x03")
    loaded = tf.saved_model.load("hub", tags=[])
    outer = tf.Module()  # This loses the reference variables' values, for TensorFlow too.
    outer.inner = loaded
    outer.f = tf.function(lambda x: loaded.signatures["default"](x), [S([None, 3])])
    tf.saved_model.save(outer, "hub_in_module")
    return loaded.signatures["default"](tf.constant(X))["default"]


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    Path("words.txt").write_text("a\nb\n")
    answers = {make.__name__: make().numpy().tolist() for make in (tree, keras_3, keras_2, hub)}
    (DATA / "answers.json").write_text(json.dumps(answers) + "\n")
    for name in (*answers, "saved_again", "hub_in_module"):
        shutil.make_archive(str(DATA / name), "gztar", name)
