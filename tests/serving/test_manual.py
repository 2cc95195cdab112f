"""The manual's examples work, and its flags are the command's."""

import json
import re
from pathlib import Path

from scheduler.cli.serve import serve
from scheduler.serving import Batching
from scheduler.serving.settings import read_batching, read_model_configs
from tests.serving.servers import serving

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs" / "serving.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)


def test_the_app(monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(*blocks("python"), names := {"__name__": "manual"})
    images = json.loads(Path("examples/digits/images.json").read_text())
    with serving(names["app"]) as server:
        assert server.ok("/v1/models/score:predict", {"instances": [3, 5]})["predictions"] == [3, 5]
        rows = server.ok("/v1/models/digits:predict", {"instances": images})["predictions"]
        assert [row["digit"] for row in rows] == [3, 1, 4]


def test_the_files(tmp_path):
    for name, text in zip(["models", "batching"], blocks("textproto"), strict=True):
        (tmp_path / name).write_text(text)
    ranker = read_model_configs(tmp_path / "models")["ranker"]
    assert (ranker.versions, ranker.labels) == ((7, 8), {"stable": 7, "canary": 8})
    assert read_batching(tmp_path / "batching") == Batching(
        max_batch_size=32,
        batch_timeout_micros=2000,
        num_batch_threads=1,
        max_enqueued_batches=10,
        allowed_batch_sizes=[8, 32],
        pad_variable_length_inputs=True,
    )


def test_every_flag_is_listed():
    moving = (ROOT / "docs" / "from-tensorflow-serving.md").read_text()
    for option in serve.params[1:]:
        assert option.opts[0] in (moving if option.hidden else MANUAL)
