"""The manual's examples run."""

import re
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "traces.md"


def test_the_examples_run_as_one_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    exec(compile("\n".join(examples), str(MANUAL), "exec"), {"__name__": "manual"})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["layers.json", "layers.svg"]
