"""Run conformance cases with everything placed on GPU:0.

Usage: python tools/gpu_conformance.py FOLDER [SUITE ...] [-k REGEX] [--fake]

FOLDER holds the cases and their `run.py`, to which the other arguments go. With --fake the tests'
stand-in for CuPy takes the place of a card.
"""

import argparse
import base64
import runpy
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import scheduler
from scheduler import Runtime

GPU = "/device:GPU:0"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fake", action="store_true", help="need no GPU")
    args, rest = parser.parse_known_args()
    sys.path[:0] = [str(args.folder), str(Path(__file__).resolve().parents[1])]
    sys.argv[1:] = rest
    runner = runpy.run_path(str(args.folder / "run.py"))["main"]
    check = runner.__globals__["check"]

    def check_on_gpu(case, *others):
        """A pinned case's answer depends on its own devices, so it only has a GPU beside them."""
        if base64.b64encode(GPU.encode()).decode() in str(case["steps"]):
            return check(case, *others)  # It feeds that name as one that no device has.
        options = {} if case.get("pinned") else {"target": GPU, "placement": _on_the_gpu}
        open_runtime, instantiate = scheduler.open_runtime, Runtime.instantiate
        with (
            patch.object(scheduler, "open_runtime", lambda cpus: open_runtime([*cpus, GPU])),
            patch.object(Runtime, "instantiate", lambda *a, **k: instantiate(*a, **k, **options)),
        ):
            return check(case, *others)

    runner.__globals__["check"] = check_on_gpu
    with _fake_cupy() if args.fake else nullcontext():
        return runner()


def _on_the_gpu(node):
    return GPU


def _fake_cupy():
    from tests.gpu.fake_cupy import Machine, installed

    return installed(Machine(cards=1))


if __name__ == "__main__":
    sys.exit(main())
