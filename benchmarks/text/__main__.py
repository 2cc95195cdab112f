"""An engine's process for the text section: `python -m benchmarks.text NAME`.

Each line of its input is a model's folder, with the number of texts in a call as one more part.
"""

import statistics
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from itertools import islice
from pathlib import Path
from time import monotonic, perf_counter
from typing import Any, TextIO

from benchmarks.engines.turns import open_requests, replying
from benchmarks.text import CALLS, batches
from benchmarks.workloads import SIGNATURE

Requests = Iterable[tuple[Path, TextIO]]

_batches = cache(batches)  # So that each turn goes on where the last one stopped.


class Laps:
    """Times the body of `for x in laps: laps.answer = call(x)`, after one call to warm up."""

    answer: Mapping[str, Any]

    def __init__(self, request: Path, reply: dict[str, float | str]) -> None:
        self._folder, self._size, self._reply = request.parent, int(request.name), reply

    def __iter__(self) -> Iterator[Any]:
        laps, checksum = [], 0
        for x in list(islice(_batches(self._folder, self._size), 1 + CALLS[self._size])):
            start = perf_counter()
            yield x
            laps.append(perf_counter() - start)
            for _, array in sorted(self.answer.items()):
                checksum = zlib.crc32(repr(array.tolist()).encode(), checksum)
        median = statistics.median(laps[1:])
        self._reply.update(median=median, checksum=checksum, first_answer_at=monotonic())


async def _play_trioflow(requests: Requests) -> None:
    import scheduler

    calls: dict[Path, scheduler.Instance] = {}
    async with scheduler.open_runtime() as runtime:
        for request, replies in requests:
            with replying(replies) as reply:
                if (folder := request.parent) not in calls:
                    function = scheduler.load(folder).signatures[SIGNATURE]
                    calls[folder] = await runtime.instantiate(function)
                call = calls[folder]
                for x in (laps := Laps(request, reply)):
                    laps.answer = await call(x=x)


def _play_tensorflow(requests: Requests) -> None:
    import tensorflow as tf
    import tensorflow_text  # noqa: F401  This declares its ops.

    load: Callable[[str], Any] = cache(tf.saved_model.load)
    for request, replies in requests:
        with replying(replies) as reply:
            # This is cheaper to call than the signature is.
            call = getattr(load(str(request.parent)), SIGNATURE).get_concrete_function()
            for x in (laps := Laps(request, reply)):
                outputs = call(tf.constant(x))
                laps.answer = {f"output_{n}": output.numpy() for n, output in enumerate(outputs)}


def main(engine: str) -> None:
    requests = open_requests()
    if engine == "trioflow":
        import trio

        trio.run(_play_trioflow, requests)
    else:
        _play_tensorflow(requests)


if __name__ == "__main__":
    main(*sys.argv[1:])
