"""examples/generate.py gives each of its clients its own text, and stops for those that leave."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
TEXT = "a device is a queue, a run is a nursery, and every send meets its recv in a rendezvous. "


def test_fifty_clients_get_their_own_texts_and_no_run_outlives_them():
    done = subprocess.run(
        [sys.executable, ROOT / "examples/generate.py"],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    *lines, last = done.stdout.splitlines()
    assert (done.returncode, done.stderr, last) == (0, "", "No run is left.")
    expected = [(2 * TEXT)[20 + n :][: 60 if n % 5 else 10] for n in range(50)]
    assert [line.partition("|")[2] for line in lines] == expected
