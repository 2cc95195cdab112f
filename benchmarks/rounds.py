"""Take measurements in turn, and keep the best round of each, since noise only ever adds."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import click

from benchmarks.report import Figure

Key = TypeVar("Key")
Reading = Mapping[str, float]  # In seconds and bytes.

UNITS = {"": 1, "s": 1, "ms": 1e-3, "µs": 1e-6, "MiB": 2**20, "ppm": 1e-6}
MAX_REASON_LENGTH = 300


class Rounds:
    """The readings of one measurement. A failure in any round voids them all."""

    def __init__(self) -> None:
        self._readings: list[Reading] = []
        self._failure = ""

    def take(self, measure: Callable[[], Reading]) -> None:
        if not self._failure:
            try:
                self._readings.append(measure())
            except Exception as error:
                self._failure = " ".join(str(error).split())[:MAX_REASON_LENGTH] or repr(error)

    def best(self, quantity: str, unit: str) -> Figure:
        return self._pick(min, quantity, unit)

    def worst(self, quantity: str, unit: str) -> Figure:
        """For a bound that must always hold."""
        return self._pick(max, quantity, unit)

    def _pick(self, choose: Callable[[Sequence[float]], float], quantity: str, unit: str) -> Figure:
        if self._failure:
            return Figure(reason=self._failure)
        values = tuple(reading[quantity] / UNITS[unit] for reading in self._readings)
        return Figure(choose(values), unit, values)


def interleave(measures: Mapping[Key, Callable[[], Reading]], rounds: int) -> dict[Key, Rounds]:
    results = {key: Rounds() for key in measures}
    for number in range(1, rounds + 1):
        click.echo(f"  round {number} of {rounds}", err=True)
        for key, measure in measures.items():
            results[key].take(measure)
    return results
