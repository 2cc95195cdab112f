"""Small models for the tests of this folder."""

from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format

from devices.errors import Error
from devices.kernels import Context, find_op
from scheduler.formats import messages, read_model, write_bundle
from scheduler.graph.attributes import fingerprint

DATA = Path(__file__).resolve().parent / "data"

GRAPH = r"""
node { name: "x" op: "Placeholder"
  attr { key: "dtype" value { type: DT_FLOAT } }
  attr { key: "shape" value { shape { dim { size: -1 } dim { size: 2 } } } }
  attr { key: "_output_shapes" value { list { shape { unknown_rank: true } } } }
}
node { name: "w" op: "Const" device: "/job:ps/gpu:1"
  attr { key: "value" value { tensor {
    dtype: DT_FLOAT tensor_shape { dim { size: 3 } } float_val: [1.5, 2]
  } } }
}
node { name: "words" op: "Const"
  attr { key: "value" value { tensor {
    dtype: DT_STRING tensor_shape { dim { size: 2 } } tensor_content: "\001\002abc"
  } } }
}
node { name: "call" op: "PartitionedCall" input: ["x", "w:0", "x:12", "^words"]
  attr { key: "f" value { func { name: "F" attr { key: "N" value { i: 2 } } } } }
  attr { key: "Tin" value { list { type: [DT_FLOAT_REF, DT_STRING] } } }
  attr { key: "_class" value { list { s: ["loc:@w", "other"] } } }
  attr { key: "_noinline" value { b: true } }
}
library {
  function {
    signature { name: "F"
      input_arg { name: "xs" type_attr: "T" number_attr: "N" }
      input_arg { name: "flag" type: DT_BOOL }
      output_arg { name: "second" type_attr: "T" }
      output_arg { name: "first" type_list_attr: "Ts" }
      is_stateful: true
      control_output: ["z", "a"]
      attr { name: "T" type: "type" default_value { type: DT_FLOAT } }
      attr { name: "N" type: "int" }
      attr { name: "Ts" type: "list(type)" }
    }
    node_def { name: "u" op: "Unique" input: ["xs:1", "^check"]
      attr { key: "T" value { placeholder: "T" } }
    }
    node_def { name: "check" op: "Assert" input: "flag" }
    node_def { name: "extra" op: "NoOp" }
    ret { key: "first" value: "u:y" }
    ret { key: "second" value: "u:idx:0" }
    control_ret { key: "a" value: "check" }
    control_ret { key: "b" value: "extra" }
    control_ret { key: "z" value: "u" }
    attr { key: "_noinline" value { b: true } }
  }
  gradient { function_name: "F" gradient_func: "G" }
}
versions { producer: 1000 }
"""

META_GRAPH = """
meta_info_def { tags: "serve" }
graph_def {
  node { name: "v" op: "VarHandleOp" }
  node { name: "x" op: "Placeholder" }
}
saver_def { filename_tensor_name: "prefix:0" restore_op_name: "restore_all" }
asset_file_def { tensor_info { name: "asset:0" } filename: "words.txt" }
signature_def { key: "__saved_model_init_op" value {
  outputs { key: "__saved_model_init_op" value { name: "init" } }
} }
signature_def { key: "predict" value {
  inputs { key: "any" value { name: "x:0" dtype: DT_FLOAT } }
  inputs { key: "scalar" value { name: "s:1" dtype: DT_STRING tensor_shape {} } }
  inputs { key: "sparse" value { dtype: DT_FLOAT coo_sparse {
    indices_tensor_name: "parts:0" values_tensor_name: "parts:1" dense_shape_tensor_name: "parts:2"
  } } }
  outputs { key: "y" value { name: "y" dtype: DT_INT32_REF tensor_shape { dim { size: -1 } } } }
} }
"""


def binary(text, message_class=messages.GraphDef):
    return text_format.Parse(
        text, message_class(), descriptor_pool=messages.POOL
    ).SerializeToString(deterministic=True)


def meta_graph(text=META_GRAPH):
    return messages.MetaGraphDef.FromString(binary(text, messages.MetaGraphDef))


def write_saved_model(folder, *meta_graphs):
    model = messages.SavedModel(
        saved_model_schema_version=1, meta_graphs=meta_graphs or [meta_graph()]
    )
    (folder / "variables").mkdir(parents=True, exist_ok=True)
    (folder / "saved_model.pb").write_bytes(model.SerializeToString(deterministic=True))
    write_bundle(folder / "variables/variables", {"v": np.arange(3.0)})
    return folder


def attr(text):
    """The decoded value of an AttrValue."""
    graph = f'node {{ name: "n" op: "Op" attr {{ key: "a" value {{ {text} }} }} }}'
    return read_model(binary(graph)).nodes[0].attrs["a"]


def restore(prefix, name, dtype, slice_spec=b"", folder=None):
    return restore_all(prefix, [name], [dtype], [slice_spec], folder)[0]


def restore_all(prefix, names, dtypes, slice_specs, folder=None):
    strings = (np.array(value, object) for value in (bytes(prefix), names, slice_specs))
    attrs = {
        "dtypes": tuple(map(np.dtype, dtypes)),
        "context": Context({}, "restore", folder or prefix.parent),
    }
    with pytest.raises(StopIteration) as ended:  # A small checkpoint is read with no wait.
        next(find_op("RestoreV2").run(*strings, **attrs))
    return ended.value.value


def contents(model):
    """All that a model's graph says, in a form that `==` can compare."""

    def of_node(node):
        edges = (node.inputs, node.control_inputs, node.colocate_with)
        return (node.name, node.op, node.device, *edges, fingerprint(node.attrs))

    def of_function(f):
        body = [(of_node(statement.node), statement.inputs) for statement in f.body]
        attrs = ([*f.attr_types.items()], fingerprint(f.attr_defaults), f.noinline, f.is_stateful)
        return (f.name, f.inputs, f.outputs, body, f.returns, f.control_returns, *attrs)

    functions = [of_function(function) for function in model.functions.values()]
    return [of_node(node) for node in model.nodes], functions, dict(model.gradients)


@contextmanager
def fails(code, *fragments):
    """Expect an `Error` whose one line has each fragment."""
    with pytest.raises(Error) as caught:
        yield
    text = str(caught.value)
    assert caught.value.code.name == code, text
    assert len(text.splitlines()) == 1
    for fragment in fragments:
        assert str(fragment) in text
