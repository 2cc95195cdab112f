"""Check the promises on many generated schedules, with fresh seeds.

Usage: python tools/search_schedules.py 100000
       python tools/search_schedules.py 500 --only 'test_4.*threaded'
"""

import argparse
import faulthandler
import re
import secrets
import sys
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import pytest

PROMISES = Path(__file__).resolve().parent.parent / "tests" / "promises"
FEWEST, MOST = 20, 600  # Schedules in one round, for one property on one kind of device.
CHEAP = 0.008  # Seconds a schedule, at which it gets the most. At twice that it gets a quarter.
REPORT_EVERY = 5_000
PATIENCE = 600  # Seconds for one schedule. Past that it has hung, where no deadline can reach.


def find_properties() -> dict[str, pytest.Function]:
    """Through pytest, which makes their assertions show values."""
    found = {}

    class Finder:
        def pytest_itemcollected(self, item: pytest.Function) -> None:
            if hasattr(item.function, "check"):
                found[item.name] = item

    arguments = [str(PROMISES), "--collect-only", "-qq", "--hypothesis-profile=thorough"]
    if pytest.main(arguments, [Finder()]):
        sys.exit("The properties could not be collected.")
    return found


class Search:
    def __init__(self, properties: dict[str, pytest.Function]) -> None:
        self.properties = properties
        self.passed: Counter[str] = Counter()  # Schedules that ran to their end, by property.
        self._seconds: Counter[str] = Counter()  # Of the processor's.

    def run(self, total: int) -> None:
        while self.passed.total() < total:
            for name in self.properties:
                if count := min(self._share(name), total - self.passed.total()):
                    self.check(name, count, secrets.randbits(64))

    def _share(self, name: str) -> int:
        rate = self.passed[name] / self._seconds[name] if self._seconds[name] else 0
        return min(max(round(MOST * (CHEAP * rate) ** 2), FEWEST), MOST)

    def check(self, name: str, count: int, seed: int) -> None:
        def on_example() -> None:
            self.passed[name] += 1
            if (total := self.passed.total()) % REPORT_EVERY == 0:
                print(f"{total:,} schedules in {time.process_time():.0f} s", flush=True)
            faulthandler.dump_traceback_later(PATIENCE, exit=True)

        item, start = self.properties[name], time.process_time()
        try:
            item.function.check(item.callspec.params["kind"], count, seed, on_example)
        except (Exception, pytest.fail.Exception, BaseExceptionGroup):
            traceback.print_exc()
            sys.exit(
                f"{name} failed, after {self.passed.total():,} schedules had passed. To replay:\n"
                f"    python tools/search_schedules.py {count} --only '{re.escape(name)}' "
                f"--seed {seed}\nThreads may interleave otherwise, so that can take several tries."
            )
        self._seconds[name] += time.process_time() - start

    def report(self) -> None:
        for name, count in self.passed.items():
            print(f"{count:8,} {1e3 * self._seconds[name] / count:6.1f} ms  {name}")
        print(f"{self.passed.total():,} schedules passed, and none failed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("schedules", type=int, help="how many in all")
    parser.add_argument("--only", default="", help="a pattern for the names of properties")
    parser.add_argument("--seed", type=int, help="replay: give each property that many, from this")
    options = parser.parse_args()
    chosen = {name: p for name, p in find_properties().items() if re.search(options.only, name)}
    if not chosen:
        parser.error(f"no property's name matches {options.only!r}")
    warnings.simplefilter("error")
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    search = Search(chosen)
    if options.seed is None:
        search.run(options.schedules)
    else:
        for name in chosen:
            search.check(name, options.schedules, options.seed)
    search.report()


if __name__ == "__main__":
    main()
