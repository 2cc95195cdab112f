"""The picture, the JSON and the table."""

import json
from collections import defaultdict
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

import scheduler
from scheduler.text import printable
from scheduler.timeline import Call, Kernel, Transfer, Wait
from scheduler.timeline.chrome import chrome_json
from scheduler.timeline.log import Log
from scheduler.timeline.picture import WIDTH, picture
from scheduler.timeline.table import table
from scheduler.timeline.wording import duration
from tests.graphs import CPUS, Graph
from tests.simulation import fails

SVG = "{http://www.w3.org/2000/svg}"
HOSTILE = [
    "</title><script>alert(1)</script>",
    "\"'><img src=x onerror=y>&amp;]]>",
    "one\ntwo\r\u2028three",
    "\x00\x1b[2J\x07\u202e\udcff\ufffe",
]


def timeline_of(events):
    log = Log(10**6)
    for event in events:
        log.add(event)
    log.add(Call(0, log.latest, 0, "f", "returned"))
    return log.timeline(is_virtual=False)


def shapes(svg, tag):
    return list(ElementTree.fromstring(svg).iter(SVG + tag))


@pytest.mark.parametrize("name", HOSTILE)
async def test_names_stay_text(runtime, tmp_path, name):
    async def wait(x):
        await trio.sleep(0.001)
        return x

    def work(x):
        return x

    def function(x):
        return np.sin(waiting(working(x)))

    wait.__name__ = work.__name__ = function.__name__ = function.__qualname__ = name
    waiting, working = (scheduler.op(returns=lambda x: x)(op) for op in (wait, work))
    g = Graph()
    x = g.placeholder("x")
    y = g.Cos(g.Sin(x, name=name, device=CPUS[1]))
    with scheduler.trace() as trace:
        await runtime.run(g.subgraph([x], [y]), 1.0)
        await runtime.run(scheduler.function(function), 1.0)
    trace.save(tmp_path / "t.svg")
    trace.save(tmp_path / "t.json")

    svg = ElementTree.parse(tmp_path / "t.svg").getroot()
    assert {part.tag.removeprefix(SVG) for part in svg.iter()} <= set(
        "svg g rect path line text title".split()
    )
    assert not any(key.startswith("on") for part in svg.iter() for key in part.attrib)
    tooltips = [title.text.split("\n") for title in svg.iter(SVG + "title")]
    assert ["Sin", printable(name)] in [lines[:2] for lines in tooltips]
    assert f"async op: {printable(name)}_1" in [lines[0] for lines in tooltips]

    events = json.loads((tmp_path / "t.json").read_text("ascii"))["traceEvents"]
    named = {(event.get("cat"), event["name"]) for event in events}
    assert {("call", name), ("kernel", name), ("transfer", f"Send {name}")} <= named
    assert name in [event.get("args", {}).get("node") for event in events]

    lines = str(trace).split("\n")
    assert all(line.isprintable() for line in lines)
    assert sum(line.startswith(printable(name)) for line in lines) == 1


def test_ten_kernels_each_have_a_labelled_bar_in_its_place():
    svg = picture(
        timeline_of(Kernel(n, n + 1, 0, "CPU:0", f"n{n}", f"Op{n}", None) for n in range(10))
    )
    bars = [bar for bar in shapes(svg, "rect") if bar.findtext(SVG + "title", "").startswith("Op")]
    assert np.diff([float(bar.get("x")) for bar in bars]) == pytest.approx([79] * 9, abs=2)
    assert {f"Op{n}" for n in range(10)} <= {text.text for text in shapes(svg, "text")}


def test_a_crowded_picture_stays_small_and_keeps_the_long_kernel():
    def events():
        for n in range(10_000):
            yield Kernel(n, n + 0.5, 0, "CPU:0", "tiny", f"Op{n % 20}", None)
            yield Wait(n, n + 500, 0, "CPU:1", "recv", "tiny")
            yield Transfer(n, n + 1, 0, "CPU:0", "CPU:1", "tiny", 8)
        yield Kernel(10_000, 12_000, 0, "CPU:0", "slow", "MatMul", None)

    svg = picture(timeline_of(events()))
    assert len(svg) < 100_000 and float(ElementTree.fromstring(svg).get("height")) < 450
    assert "MatMul\nslow\ncall 0\n2,000 s" in [title.text for title in shapes(svg, "title")]


TIMES = st.tuples(st.floats(0, 1e-3), st.floats(0, 1e-4)).map(lambda t: (t[0], t[0] + t[1]))
DEVICES = st.sampled_from(["CPU:0", "CPU:1", "/job:worker/replica:0/task:1/device:CPU:0"])
EVENTS = st.one_of(
    st.builds(
        lambda t, d, op: Kernel(*t, 0, d, "n", op, None), TIMES, DEVICES, st.sampled_from(HOSTILE)
    ),
    st.builds(
        lambda t, d, why: Wait(*t, 0, d, why, ""), TIMES, DEVICES, st.sampled_from(["slot", "recv"])
    ),
    st.builds(lambda t, a, b: Transfer(*t, 0, a, b, "n", 4), TIMES, DEVICES, DEVICES),
)


@given(st.lists(EVENTS, max_size=30))
def test_any_timeline_is_drawn_within_its_card(events):
    timeline = timeline_of(events)
    for bar in shapes(picture(timeline), "rect"):
        assert 0 <= float(bar.get("x")) <= float(bar.get("x")) + float(bar.get("width")) <= WIDTH
    assert table(timeline).startswith("1 call in ")


@given(st.lists(EVENTS, max_size=30))
def test_in_json_no_row_overlaps_and_each_arrow_joins_two_spans(events):
    timeline = timeline_of(events)
    rows, arrows, processes = defaultdict(list), defaultdict(list), {}
    for event in json.loads(chrome_json(timeline))["traceEvents"]:
        row = event["pid"], event["tid"]
        if event["ph"] == "X":
            start = round(event["ts"] * 1000)
            rows[row].append((start, start + round(event["dur"] * 1000)))
        elif event["ph"] in "sf":
            assert rows[row][-1][0] == round(event["ts"] * 1000)
            arrows[event["id"]].append((event["ph"], event["pid"]))
        elif event["name"] == "process_name":
            processes[event["args"]["name"]] = event["pid"]
    assert sum(map(len, rows.values())) == 1 + len(events) + len(timeline.transfers)
    assert all(a[1] <= b[0] for row in rows.values() for a, b in pairwise(sorted(row)))
    assert [*arrows.values()] == [
        [("s", processes[t.source]), ("f", processes[t.target])] for t in timeline.transfers
    ]


def test_an_empty_trace_says_so(tmp_path):
    with scheduler.trace() as trace:
        pass
    assert str(trace) == "No call was made within the trace."
    assert "No call" in shapes(trace._repr_svg_(), "text")[0].text
    trace.save(str(tmp_path / "t.JSON"))
    assert "traceEvents" in json.loads((tmp_path / "t.JSON").read_text())


def test_a_file_that_cannot_be_written_is_named(tmp_path):
    with scheduler.trace() as trace:
        pass
    with fails("INVALID_ARGUMENT", r"t\.png.*\.svg.*\.json"):
        trace.save(tmp_path / "t.png")
    with fails("NOT_FOUND", "absent"):
        trace.save(tmp_path / "absent" / "t.svg")
    assert not list(tmp_path.iterdir())


def test_times_have_three_digits_and_the_unit_that_suits():
    seconds = [0, 4e-8, 1.234e-6, 0.0009996, 0.25, 61.0, 4000]
    assert [*map(duration, seconds)] == [
        "0",
        "40 ns",
        "1.23 µs",
        "1 ms",
        "250 ms",
        "61 s",
        "4,000 s",
    ]
