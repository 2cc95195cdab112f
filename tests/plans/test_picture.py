"""A plan's picture, and names that must stay text in it and in print."""

import runpy
from itertools import combinations
from xml.etree import ElementTree

import numpy as np
import pytest

import scheduler
from devices.dtypes import FLOAT32
from scheduler import Code, pictures
from tests.graphs import Graph
from tests.plans.planning import plan_of

SVG = "{http://www.w3.org/2000/svg}"

NAMES = {
    "\"quoted\" 'too'": "\"quoted\" 'too'",
    "</text><script>a()</script>": "</text><script>a()</script>",
    "]]>&amp;<!--": "]]>&amp;<!--",
    "two\nlines\r\t": "two\\nlines\\r\\t",
    "\0\x1b[2J\x9b\u202e": "\\x00\\x1b[2J\\x9b\\u202e",
    "\ufffe\u2028{0}%s": "\\ufffe\\u2028{0}%s",
    "層/é": "層/é",
}


def drawn(plan):
    svg = ElementTree.fromstring(plan._repr_svg_().encode())
    tags = {element.tag.removeprefix(SVG) for element in svg.iter()}
    assert tags <= {"svg", "g", "rect", "path", "text", "title"}
    return svg


def texts(svg, tag="text"):
    return [element.text for element in svg.iter(SVG + tag)]


def chain(length, devices=2, name="node"):
    g = Graph()
    y = x = g.placeholder("x", shape=(2,))
    for number in range(length):
        y = g.Sin(y, name=f"{name}{number}", device=f"/cpu:{number * devices // length}")
    return g.subgraph([x], [y])


@pytest.mark.parametrize(("name", "shown"), NAMES.items(), ids=range(len(NAMES)))
async def test_names_stay_text(name, shown):
    g = Graph()

    @g.function(FLOAT32, name=name, noinline=True)
    def callee(f, x):
        return f.Sin(x, name=name, device="/gpu:0")

    y = g.Cos(x := g.placeholder("x"), name=name, device="/cpu:1")
    model_function = g.subgraph([x], [g.call(callee, y)])
    model_function.name = f"{name}!"
    plan = await plan_of(model_function)
    assert [node.name for node in plan.nodes].count(name) == 2

    printed = str(plan).split("\n")
    assert all(line.isprintable() for line in (*printed, repr(plan)))
    assert sum(shown in line for line in printed) == 7  # A headline, 2 titles and 4 rows.

    svg = drawn(plan)
    assert texts(svg).count(shown) == 2
    assert f"{shown} on CPU:1, Cos: asked for" in texts(svg, "title")
    assert svg.get("aria-label") == printed[0]


@pytest.mark.parametrize(("name", "shown"), NAMES.items(), ids=range(len(NAMES)))
async def test_names_stay_text_when_collapsed(name, shown):
    svg = drawn(await plan_of(chain(60, name=name)))
    assert all(text.isprintable() for text in texts(svg))
    assert any(f"{shown}0 on CPU:0" in tooltip for tooltip in texts(svg, "title"))


async def test_an_ops_escapes_read_forwards_in_its_box():
    @scheduler.op(returns=lambda x: x, name="two\nlines")
    def user_op(x):
        return x

    async with scheduler.open_runtime() as runtime:
        instance = await runtime.instantiate(scheduler.function(lambda x: user_op(x)))
        await instance(1.0)
        assert "two\\nlines: default" in texts(drawn(instance.plan))


async def test_a_small_plan_shows_every_node_and_transfer():
    shown = texts(drawn(await plan_of(chain(8))))
    assert {f"node{number}" for number in range(8)} <= set(shown)
    assert shown.count("float32[2], 8 B") == 2


@pytest.mark.parametrize(("length", "devices"), [(8, 2), (1500, 1), (300, 20)])
async def test_any_plan_fits_a_page_and_accounts_for_all_its_nodes(length, devices):
    names = [f"CPU:{number}" for number in range(devices)]
    svg = drawn(await plan_of(chain(length, devices), devices=names))
    width, height = float(svg.get("width")), float(svg.get("height"))
    assert width <= 1200 and height <= 1200

    _, *frames = svg.iter(SVG + "rect")
    boxes = [[float(frame.get(key)) for key in ("x", "y", "width", "height")] for frame in frames]
    assert all(x + w <= width and y + h <= height for x, y, w, h in boxes)
    for (x, y, w, h), (other_x, other_y, *_) in combinations(boxes, 2):
        assert abs(x - other_x) > w or abs(y - other_y) > h

    counts = [
        int(text.split()[0].replace(",", "")) for text in texts(svg)[1:] if " nodes: " in text
    ]
    assert sum(counts) + len(boxes) - len(counts) == length + 2


CODE = """\
import numpy as np, scheduler

def halved(x):
    return x / 2

@scheduler.function
def model(x, w):
    for _ in range(3):
        h = np.sort(x @ w)  # </text><script>&amp;
        x = halved(h + 1)
    with scheduler.device("CPU:1"):
        y = np.sin(x)
        y = halved(y)
    return y
"""


async def traced(function, *arguments):
    async with scheduler.open_runtime(["CPU:0", "CPU:1"]) as runtime:
        instance = await runtime.instantiate(function)
        await instance(*arguments)
        return instance.plan


def boxes_of(plan):
    """Each box's label, details and tooltip."""
    groups = (g for g in drawn(plan).iter(SVG + "g") if g.find(SVG + "rect") is not None)
    return [(*texts(group), *texts(group, "title")) for group in groups]


async def test_traced_code_has_a_box_for_each_line_on_each_device(tmp_path):
    (file := tmp_path / "a:b.py").write_text(CODE)
    plan = await traced(runpy.run_path(str(file))["model"], np.eye(2), np.eye(2))
    boxes = boxes_of(plan)
    assert [label for label, _, _ in boxes] == [
        "2 arguments",
        "9: h = np.sort(x @ w)  # </text><script>&amp;",
        "10: x = halved(h + 1)",
        "4: return x / 2",
        "12: y = np.sin(x)",
        "4: return x / 2",
        "return",
    ]
    assert boxes[0][1] == "x, w"
    label, details, tooltip = boxes[1]
    ops = [node.op for node in plan.nodes if node.source == f"{file}:9"]
    assert details.startswith(f"{len(ops)} nodes: 3 MatMul")
    place, counts, *_ = tooltip.split("\n")
    assert place == f"{file}, {label}"
    assert set(counts.split(", ")) == {f"{ops.count(op)} {op}" for op in ops}
    assert texts(drawn(plan)).count("float64[2, 2], 32 B") == len(plan.transfers) == 2


async def test_code_with_no_file_is_labelled_by_its_numbers():
    exec(compile(CODE, "<nowhere>", "exec"), names := {"__name__": "nowhere"})
    plan = await traced(names["model"], np.eye(2), np.eye(2))
    assert [label for label, _, _ in boxes_of(plan)][1:3] == ["line 9", "line 10"]


async def test_long_code_is_collapsed_and_keeps_the_start_of_its_lines(tmp_path):
    body = f"    x = np.sin(x)  # {'and so on ' * 20}\n" * 100
    (file := tmp_path / "long.py").write_text(f"import numpy as np\ndef f(x):\n{body}    return x")
    plan = await traced(scheduler.function(runpy.run_path(str(file))["f"]), 1.0)
    boxes = boxes_of(plan)
    assert len(boxes) <= 14
    assert all(": x = np.sin(x)  # and" in label and label.endswith("…") for label, _, _ in boxes)
    assert sum(int(details.split()[1]) + 1 for _, details, _ in boxes) == 100  # "and 7 more lines"


async def test_saving(tmp_path):
    plan = await plan_of(chain(2, name="層"))
    plan.save(tmp_path / "plan.SVG")
    plan.save(str(tmp_path / "plan.txt"))
    assert (tmp_path / "plan.SVG").read_bytes().decode().strip() == plan._repr_svg_()
    assert (tmp_path / "plan.txt").read_text("utf-8").strip() == str(plan)
    for name, code in [("plan.png", Code.INVALID_ARGUMENT), ("missing/plan.svg", Code.NOT_FOUND)]:
        with pytest.raises(scheduler.Error, match=name) as caught:
            plan.save(tmp_path / name)
        assert caught.value.code is code


@pytest.mark.parametrize("text", ["short", "a/long/scoped/name" * 1000, "層" * 30, "\n" * 30])
@pytest.mark.parametrize("width", [0, 10, 100])
def test_fitted_text_fits_and_keeps_its_end(text, width):
    fitted = pictures.fitted(text, width)
    assert pictures.text_width(fitted) <= width
    assert text.replace("\n", "\\n").endswith(fitted.removeprefix("…"))
