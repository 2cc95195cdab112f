import numpy as np
import pytest

from devices import dtypes
from devices.kernels import Arg
from devices.names import DeviceSpec
from devices.shapes import UNKNOWN_SHAPE, Shape
from scheduler.formats import encode_graph, messages, read_model
from scheduler.formats.encoding import encode_attr
from scheduler.graph.attributes import AttrPlaceholder, Unreadable
from scheduler.graph.definitions import ModelDef, Reference
from scheduler.graph.nodes import Node, Output
from tests.formats.samples import GRAPH, attr, binary, contents, fails


def test_nodes():
    model = read_model(binary(GRAPH))
    x, w, words, call = model.nodes
    assert dict(x.attrs) == {"dtype": dtypes.FLOAT32, "shape": Shape((None, 2))}
    assert w.device == DeviceSpec(job="ps", type="GPU", id=1)
    assert w.attrs["value"].tolist() == [1.5, 2, 2]
    assert words.attrs["value"].tolist() == [b"a", b"bc"]
    assert (call.name, call.op) == ("call", "PartitionedCall")
    assert call.inputs == (Output("x"), Output("w"), Output("x", 12))
    assert (call.control_inputs, call.colocate_with) == (("words",), ("w",))
    assert list(call.attrs) == ["Tin", "_noinline", "f"]
    assert (call.attrs["f"].name, dict(call.attrs["f"].attrs)) == ("F", {"N": 2})
    assert (model.gradients, model.function_nodes, model.folder) == ({"F": "G"}, 3, None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r's: "a\377"', b"a\xff"),
        ("i: 0", 0),
        ("f: 0.1", float(np.float32(0.1))),
        ("b: false", False),
        ("type: DT_HALF_REF", dtypes.FLOAT16),
        ("type: DT_RESOURCE", dtypes.RESOURCE),
        ("type: DT_VARIANT", dtypes.VARIANT),
        ("type: DT_QUINT8", dtypes.UINT8),
        ("type: DT_FLOAT8_E5M2", np.dtype("float8_e5m2")),
        ("type: DT_INT4", dtypes.named("int4")),
        ("type: 77", dtypes.named("type_77")),
        ("shape {}", Shape(())),
        ("shape { unknown_rank: true }", UNKNOWN_SHAPE),
        ('placeholder: "T"', AttrPlaceholder("T")),
        ("", ()),
        ("list {}", ()),
        ("list { i: [1, -2] }", (1, -2)),
        ("list { shape {} shape { dim { size: 0 } } }", (Shape(()), Shape((0,)))),
    ],
)
def test_attrs(text, expected):
    value = attr(text)
    assert (value, type(value)) == (expected, type(expected))


def test_a_list_of_two_kinds_is_unreadable():
    assert isinstance(attr("list { i: 1 f: 2 }"), Unreadable)


@pytest.mark.parametrize(("producer", "expected"), [(21, UNKNOWN_SHAPE), (22, Shape(()))])
def test_a_scalar_placeholder_was_once_an_unknown_one(producer, expected):
    node = 'node { name: "%s" op: "%s" attr { key: "shape" value { shape {} } } }'
    graph = node % ("x", "Placeholder") + node % ("v", "Variable")
    x, v = read_model(binary(f"{graph} versions {{ producer: {producer} }}")).nodes
    assert (x.attrs["shape"], v.attrs["shape"]) == (expected, Shape(()))


def test_nodes_share_equal_attrs():
    graph = ModelDef("", tuple(Node(name, "Op", attrs={"axes": (1, 2)}) for name in "ab"))
    a, b = read_model(encode_graph(graph)).nodes
    assert a.attrs is b.attrs


@pytest.mark.parametrize(
    ("graph", "code", "fragment"),
    [
        ('node { name: "a" op: "X" } ' * 2, "INVALID_ARGUMENT", "named 'a'"),
        ('node { name: "a" op: "X" device: "cpu" }', "INVALID_ARGUMENT", "node 'a'"),
        ('node { name: "a" }', "DATA_LOSS", "no op"),
        ("versions { producer: 1 }", "DATA_LOSS", "no nodes"),
    ],
)
def test_bad_graphs(graph, code, fragment):
    with fails(code, fragment):
        read_model(binary(graph))


def test_functions():
    functions = read_model(binary(GRAPH)).functions
    f = functions["F"]
    assert f is functions["F"]
    assert (list(functions), functions.get("G")) == (["F"], None)
    assert f.inputs == (Arg("xs", None, "T", "N"), Arg("flag", dtypes.BOOL))
    assert f.outputs == (Arg("second", type_attr="T"), Arg("first", type_list_attr="Ts"))
    assert f.returns == (Reference("u", "idx", 0), Reference("u", "y"))
    assert f.control_returns == ("u", "check", "extra")
    assert ([*f.attr_types], f.attr_defaults) == (["T", "N", "Ts"], {"T": dtypes.FLOAT32})
    assert f.attr_types == {"T": "type", "N": "int", "Ts": "list(type)"}
    assert f.noinline
    assert f.is_stateful
    unique, check, _ = f.body
    assert (unique.inputs, check.inputs) == ((Reference("xs", None, 1),), (Reference("flag"),))
    assert (unique.node.inputs, unique.node.control_inputs) == ((), ("check",))
    assert unique.node.attrs["T"] == AttrPlaceholder("T")


@pytest.mark.parametrize(
    ("old", "new", "fragment"),
    [
        ('name: "extra"', 'name: "u"', "named 'u'"),
        ('"xs:1"', '"xs:a:b"', "'xs:a:b'"),
        ('key: "first"', 'key: "third"', "output 'first'"),
        ("type: DT_BOOL", "", "'flag' has no type"),
    ],
)
def test_a_bad_function_fails_only_when_it_is_used(old, new, fragment):
    functions = read_model(binary(GRAPH.replace(old, new))).functions
    assert "F" in functions
    with fails("INVALID_ARGUMENT", fragment, "function 'F'"):
        functions["F"]


def test_a_function_may_be_repeated_but_not_redefined():
    graph = messages.GraphDef.FromString(binary(GRAPH))
    copy = graph.library.function.add()
    copy.CopyFrom(graph.library.function[0])
    assert read_model(graph.SerializeToString()).function_nodes == 3
    copy.node_def[0].op = "Other"
    with fails("INVALID_ARGUMENT", "named 'F'"):
        read_model(graph.SerializeToString())


def test_a_graph_round_trips():
    model = read_model(binary(GRAPH))
    encoded = encode_graph(model)
    assert contents(read_model(encoded)) == contents(model)
    graph = messages.GraphDef.FromString(encoded)
    assert graph.versions.producer > 1000
    assert list(graph.node[3].input) == ["x", "w", "x:12", "^words"]
    declared = graph.library.function[0].signature.attr
    assert [attr.type for attr in declared] == ["type", "int", "list(type)"]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("é", r's: "\303\251"'),
        (True, "b: true"),
        (0, "i: 0"),
        ((), "list {}"),
        ((0.5, 1.0), "list { f: [0.5, 1] }"),
        (Shape(()), "shape {}"),
        (dtypes.named("qint8"), "type: DT_QINT8"),
    ],
)
def test_encoded_attrs(value, text):
    assert encode_attr(value).SerializeToString() == binary(text, messages.AttrValue)


@pytest.mark.parametrize("value", [None, (1, b"a"), ((1,),), 2**63, np.dtype("U1")])
def test_a_value_that_no_attr_holds_is_refused(value):
    with fails("INVALID_ARGUMENT", "node 'n'"):
        encode_graph(ModelDef("", (Node("n", "Op", attrs={"a": value}),)))
