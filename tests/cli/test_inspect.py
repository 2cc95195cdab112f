from xml.etree import ElementTree

import pytest

from tests.cli.models import (
    meta_graph,
    node,
    placeholder,
    signature,
    write_graph,
    write_saved_model,
)

NODES = [
    placeholder("x", sizes=[-1, 2]),
    node("neg", "Neg", "x", device="/gpu:1"),
    node("odd", "Odd", "x"),
    node("strange", "Strange", "odd"),
]


def test_each_signature_has_its_own_needs(succeeds):
    signatures = [
        signature("bad", {"x": "x:0"}, {"y": "strange:0"}),
        signature("good", {"x": "x:0"}, {"negative": "neg:0", "x": "x:0"}, sizes=[-1, 2]),
    ]
    assert succeeds("inspect", write_saved_model(meta_graph(NODES, signatures))).splitlines() == [
        "signature bad",
        "  inputs:",
        "    x  float32[...]",
        "  outputs:",
        "    y  float32[...]",
        "  requested devices: none",
        "  ops: Odd(1), Strange(1)",
        "  unsupported ops: Odd, Strange",
        "    Odd, Strange: Supply them with @scheduler.op(name=...), feed their outputs with",
        "      model.subgraph(), or export the model without them.",
        "",
        "signature good",
        "  inputs:",
        "    x  float32[?, 2]",
        "  outputs:",
        "    negative  float32[?, 2]",
        "    x         float32[?, 2]",
        "  requested devices: /device:GPU:1",
        "  ops: Neg(1)",
        "  unsupported ops: none",
    ]


def test_a_graph_shows_its_placeholders_and_ends(succeeds):
    graph = write_graph(*NODES, node("step", "NoOp", "^odd"), node("save/all", "NoOp", "^x"))
    assert succeeds("inspect", graph).splitlines() == [
        "graph of 6 nodes, with no signatures",
        "  placeholders (--input):",
        "    x  float32[?, 2]",
        "  likely outputs (--fetch):",
        "    neg      Neg",
        "    strange  Strange, needs unsupported Odd, Strange",
        "  likely targets (--target):",
        "    step  NoOp, needs unsupported Odd",
        "  requested devices: /device:GPU:1",
        "  ops: Neg(1), NoOp(2), Odd(1), Placeholder(1), Strange(1)",
        "  unsupported ops: Odd, Strange",
        "    Odd, Strange: Supply them with @scheduler.op(name=...), feed their outputs with",
        "      model.subgraph(), or export the model without them.",
    ]


def test_a_long_list_of_outputs_is_cut_short(succeeds):
    graph = write_graph(placeholder("x"), *(node(f"y{n}", "Neg", "x") for n in range(100)))
    assert "and 70 more" in succeeds("inspect", graph)


def test_names_stay_text(succeeds):
    name = "a\nb\x1b[2J\u202e\x9b"
    nodes = [placeholder(name), node(f"{name}2", name, name)]
    call = signature(name, {name: f"{name}:0"}, {name: f"{name}2:0"})
    for model in [write_graph(*nodes), write_saved_model(meta_graph(nodes, [call]))]:
        out = succeeds("inspect", model)
        assert out.replace("\n", "").isprintable() and "\nb" not in out
        assert "unsupported ops: a\\nb\\x1b[2J\\u202e\\x9b" in out


def test_a_model_that_cannot_be_read(fails):
    assert "no saved_model.pb" in fails("inspect", ".")


def test_the_plan_of_a_signature(succeeds):
    good = signature("good", {"x": "x:0"}, {"y": "neg:0"}, sizes=[-1, 2])
    out = succeeds("inspect", write_saved_model(meta_graph(NODES, [good])), "--plan")
    assert out.startswith("Plan of good: 3 nodes on CPU:0; 0 transfers, 1 move\n")
    assert "neg  /device:GPU:1 -> CPU:0  no such device" in out


def test_the_plan_of_a_graph_feeds_its_placeholders(succeeds):
    graph = write_graph(placeholder("x", sizes=[3]), node("y", "Neg", "x", device="/cpu:1"))
    out = succeeds("inspect", graph, "--fetch", "y", "--devices", "CPU:0,CPU:1")
    assert "x:0  CPU:0 -> CPU:1  float32[3], 12 B" in out


@pytest.mark.parametrize(("flags", "used"), [([], "CPU:0;"), (["--threaded"], "CPU:0, CPU:1;")])
def test_auto_splits_only_between_threads(succeeds, flags, used):
    x = placeholder("x", sizes=[1000, 1000])
    graph = write_graph(x, node("a", "Tanh", "x"), node("b", "Sigmoid", "x"))
    options = ["--fetch=a,b", "--devices=CPU:0,CPU:1", "--placement=auto", *flags]
    assert f"4 nodes on {used}" in succeeds("inspect", graph, *options)


def test_the_picture_and_the_source(succeeds):
    graph = write_graph(*NODES)
    assert succeeds("inspect", graph, "--fetch=neg", "--picture=plan.svg") == ""
    assert "neg" in ElementTree.parse("plan.svg").getroot().itertext()
    source = succeeds("inspect", graph, "--fetch=neg", "--source")
    assert "def Subgraph(run, x):" in source and compile(source, "source", "exec")


@pytest.mark.parametrize(
    ("options", "status", "complaint"),
    [
        (["--plan"], 1, "--fetch"),
        (["--fetch=strange"], 1, "Odd"),
        (["--fetch=nothing"], 1, "no node 'nothing'"),
        (["--fetch=neg", "--devices=TPU:0"], 1, "TPU:0"),
        (["--fetch=neg", "--picture=missing/plan.svg"], 1, "Cannot write"),
        (["--fetch=neg", "--picture=plan.png"], 2, "does not end in .svg"),
        (["--fetch=neg", "--placement=best"], 2, "auto"),
        (["--fetch=neg", "--signature=good"], 2, "either"),
    ],
)
def test_a_plan_that_cannot_be_made(fails, options, status, complaint):
    assert complaint in fails("inspect", write_graph(*NODES), *options, status=status)
