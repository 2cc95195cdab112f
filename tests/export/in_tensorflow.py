"""Run in TensorFlow's Python: open each file in a folder, and pickle what came of it.

A SavedModel NAME is called once for each dict of inputs in NAME.pickle, under both loaders.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

tf1 = tf.compat.v1


def eagerly(path, calls):
    model = tf.saved_model.load(path)
    signature = model.signatures["serving_default"]
    for inputs in calls:
        outputs = signature(**{key: tf.constant(value) for key, value in inputs.items()})
        yield {key: tensor.numpy() for key, tensor in outputs.items()}


def in_a_session(path, calls):
    """As TensorFlow Serving does: one CPU, and no soft placement."""
    with tf1.Session(graph=tf.Graph()) as session:
        signature = tf1.saved_model.load(session, ["serve"], path).signature_def["serving_default"]
        fetches = {key: info.name for key, info in signature.outputs.items()}
        for inputs in calls:
            yield session.run(fetches, {signature.inputs[k].name: v for k, v in inputs.items()})


def imported(path):
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(tf1.GraphDef.FromString(path.read_bytes()), name="")
    return [operation.name for operation in graph.get_operations()]


def called(loader, path):
    calls = pickle.loads(path.with_suffix(".pickle").read_bytes())
    return [
        {k: np.array(v, object if isinstance(v, bytes) else None) for k, v in outputs.items()}
        for outputs in loader(str(path), calls)
    ]


def in_turn(path):
    """Call one signature before and after another, under both loaders."""
    model = tf.saved_model.load(path)
    look_up, add = model.signatures["look up"], model.signatures["save/add"]
    three = tf.constant(3, tf.int64)
    before, _, after = look_up(i=three), add(x=tf.constant(3.0)), look_up(i=three)
    found = {"eagerly": [float(before["y"]), float(after["y"])]}
    with tf1.Session(graph=tf.Graph()) as session:
        signatures = tf1.saved_model.load(session, ["serve"], path).signature_def

        def call(name, key, output):
            own = signatures[name]
            return float(session.run(own.outputs[output].name, {own.inputs[key].name: 3}))

        calls = [("look up", "i", "y"), ("save/add", "x", "done"), ("look up", "i", "y")]
        return found | {"in_a_session": [call(*given) for given in calls][::2]}


def values_in(path):
    return sorted(variable.numpy().item() for variable in tf.saved_model.load(path).variables)


def attempt(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return repr(error)


def main(folder):
    outcomes = {(path.stem, "import"): attempt(imported, path) for path in folder.glob("*.pb")}
    outcomes["signatures"] = attempt(in_turn, str(folder / "several" / "signatures"))
    outcomes["variables"] = attempt(values_in, str(folder / "several" / "variables"))
    for path in (calls.with_suffix("") for calls in folder.glob("*.pickle")):
        for loader in (eagerly, in_a_session):
            outcomes[path.name, loader.__name__] = attempt(called, loader, path)
    (folder / "outcomes").write_bytes(pickle.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
