"""The manual's example runs, and prints what the manual says."""

import re
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "placement.md"


def test_the_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = dict(re.findall(r"```(python|text)\n(.*?)```", MANUAL.read_text(), re.DOTALL))
    exec(compile(blocks["python"], str(MANUAL), "exec"), {"__name__": "manual"})
    assert capsys.readouterr().out == blocks["text"]
    assert (tmp_path / "towers.svg").exists()
