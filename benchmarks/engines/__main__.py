"""An engine's process: `python -m benchmarks.engines NAME`.

It reads a workload's folder from each line of its input, and writes a line of JSON for each.
"""

import sys
from importlib import import_module

from benchmarks.engines import ENGINES, VARIANTS
from benchmarks.engines.turns import Turn, open_requests


def main(name: str) -> None:
    requests, engine = open_requests(), (ENGINES | VARIANTS)[name]
    play = getattr(import_module(f"benchmarks.engines.{engine.module}"), engine.function)
    play(Turn(folder, replies) for folder, replies in requests)


if __name__ == "__main__":
    main(*sys.argv[1:])
