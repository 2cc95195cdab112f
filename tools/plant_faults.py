"""Plant each fault in a copy of the scheduler, and see that a property of its promise fails.

Usage: python tools/plant_faults.py [PROMISE ...]
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from faults import FAULTS, Fault

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = ("devices", "rendezvous", "scheduler", "tests", "tools")
TRIES = 5  # For a race, which shows only if the threads meet in it.
PATIENCE = 600  # Seconds for one property. One that hangs has not caught anything.


def first_failure(copy: Path, faults: Iterable[Fault]) -> str | None:
    """Run the properties that answer for these faults, and name the one that fails."""
    chosen = " or ".join({f"(test_{fault.promise}_ and [{fault.kind}])" for fault in faults})
    command = [sys.executable, "-m", "pytest", "tests/promises", "-xq", "--tb=line", "-k", chosen]
    command += ["--hypothesis-profile=unshrunk"]
    command += [f"-ofaulthandler_timeout={PATIENCE}", "-ofaulthandler_exit_on_timeout=true"]
    environment = os.environ | {"PYTHONPATH": str(copy)}
    done = subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True)
    if failed := re.search(r"^FAILED \S+::test_\d+_(\w+)", done.stdout, re.MULTILINE):
        return failed[1].replace("_", " ")
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}The properties neither passed nor failed.")
    return None


def caught_by(copy: Path, fault: Fault) -> str | None:
    file = copy / fault.file
    original = file.read_bytes()
    file.write_text(fault.planted_in(copy), encoding="utf-8")
    tries = range(TRIES if fault.kind in ("threaded", "mixed") else 1)
    failure = next(filter(None, (first_failure(copy, [fault]) for _ in tries)), None)
    file.write_bytes(original)
    return failure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("promises", nargs="*", type=int, help="their numbers; all by default")
    promises = parser.parse_args().promises or {fault.promise for fault in FAULTS}
    if unknown := set(promises) - {fault.promise for fault in FAULTS}:
        parser.error(f"there is no fault for promise {min(unknown)}")
    faults, survivors = [fault for fault in FAULTS if fault.promise in promises], 0
    with tempfile.TemporaryDirectory() as name:
        copy = Path(name)
        for folder in FOLDERS:
            shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("*.pyc"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        try:
            for fault in faults:
                fault.planted_in(copy)
        except LookupError as error:
            sys.exit(f"{error} Bring tools/faults.py up to date.")
        if failure := first_failure(copy, faults):
            sys.exit(f"A property fails without any fault: {failure}.")
        print("| promise | devices | planted fault | the property that fails |")
        print("| --- | --- | --- | --- |", flush=True)
        for fault in faults:
            failure = caught_by(copy, fault)
            survivors += failure is None
            print(
                f"| {fault.promise} | {fault.kind} | {fault.what} | {failure or 'NONE'} |",
                flush=True,
            )
    print(f"\n{len(faults) - survivors} of {len(faults)} faults were caught.")
    sys.exit(survivors > 0)


if __name__ == "__main__":
    main()
