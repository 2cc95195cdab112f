"""Every example in the docs runs, and every link leads somewhere."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from devices.dtypes import FLOAT32
from scheduler.formats import encode_graph
from tests.cluster.helpers import require_loopback_only
from tests.graphs import Graph

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *ROOT.glob("examples/*/*.md")]
PATIENCE = 300

FAKE_GPU = """
from tests.gpu.fake_cupy import Machine, installed
(fake := installed(Machine())).__enter__()
"""
# Commands for work on Trioflow itself, which take minutes or need TensorFlow or a card.
FOR_DEVELOPERS = re.compile(r"python -m (benchmarks|sweep)|python (tools|examples)/|pytest")


def blocks(page, *languages):
    pattern = rf"^```(?:{'|'.join(languages)})\n(.*?)^```"
    return re.findall(pattern, page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def pages_with(*languages):
    found = [page for page in PAGES if blocks(page, *languages)]
    return pytest.mark.parametrize("page", found, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture
def run(tmp_path):
    """Run a command beside the examples, and the files that stand for a reader's own."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    g = Graph()
    g.Neg(g.Tanh(g.placeholder("x"), name="logits", device="/cpu:1"), name="c")
    (tmp_path / "frozen.pb").write_bytes(encode_graph(g.definition()))
    g = Graph()
    always = g.function(FLOAT32, name="always")(lambda f, x: True)
    step = g.function(FLOAT32, name="step")(lambda f, x: f.Sin(x, name="sine"))
    g.while_(always, step, g.placeholder("x"), name="loop")
    (tmp_path / "endless.pb").write_bytes(encode_graph(g.definition()))

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        options = {"capture_output": True, "text": True, "timeout": PATIENCE}
        return subprocess.run(command, cwd=tmp_path, env=environment, **options)

    return run


@pages_with("python")
def test_a_pages_python_runs_as_one_script(page, run):
    script = "\n".join(blocks(page, "python"))
    if "RayCluster" in script:
        require_loopback_only()
        pytest.importorskip("ray")
    if '"GPU:0"' in script:
        script = FAKE_GPU + script
    # Under another name, or a server would start. tests/serving starts that one, and calls it.
    done = run(sys.executable, "-c", f"__name__ = 'manual'\n{script}")
    assert done.returncode == 0, done.stderr
    for shown in blocks(page, "text"):
        assert without_numbers(shown) in without_numbers(done.stdout)


def without_numbers(text):
    return re.sub(r"[0-9.]*[0-9]", "N", text)


def commands(page):
    """Each with what the page shows it to print, if anything."""
    for block in blocks(page, "sh"):
        yield from ((line, None) for line in block.replace("\\\n", "").splitlines())
    for block in blocks(page, "console"):
        yield from re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.MULTILINE)


@pages_with("sh", "console")
def test_a_pages_commands_run(page, run):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for line, shown in commands(page):
        program, *arguments = shlex.split(line, comments=True)
        if program == "pip":
            assert {*re.findall(r"\.\[(\w+)\]", line)} <= extras.keys()
        elif program == "python3":  # .ci/run runs these, which make an environment.
            assert page.name == "README.md" and line.startswith("python3 -m venv .venv && ")
        elif program in ("curl", "jupyter") or arguments[0] == "serve":
            assert page.name in ("serving.md", "README.md")  # tests/serving; the notebooks' tool.
        elif FOR_DEVELOPERS.match(line):
            target = arguments[1] if arguments[0] == "-m" else arguments[0]
            assert (ROOT / target).exists()
        else:
            assert program == "trioflow", line
            done = run(sys.executable, "-m", "scheduler.cli", *arguments)
            if shown and "--timeout" in arguments:  # Where it had got to varies.
                assert done.stderr.partition("It was")[0] == shown.partition("It was")[0]
            else:
                assert done.returncode == 0, done.stderr
                assert shown in (None, done.stdout)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*\]\([^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in anchors, f"{path}#{anchor}"
