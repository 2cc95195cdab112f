"""A retrieval pipeline: embed a question, search an index in batches, and read SQLite.

Usage: python examples/retrieval.py

Each request is one call with a deadline. Its stages pass plain Python objects, and the searches of
concurrent requests are joined into one matrix product.
"""

import itertools
import sqlite3
import tempfile
import zlib
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import trio

import scheduler

WIDTH, RESULTS, DEADLINE = 256, 3, 5.0
COLOURS = "red green blue black white yellow purple orange".split()
MATERIALS = "oak steel glass wool leather copper marble bamboo".split()
THINGS = "chair table lamp shelf bench clock mirror basket".split()
TITLES = [" ".join(words) for words in itertools.product(COLOURS, MATERIALS, THINGS)]


@dataclass
class Hit:
    title: str
    score: float


def embedding(text: str) -> np.ndarray:
    """A stand-in for a text model: the sum of a random vector for each word."""
    seeds = [zlib.crc32(word.encode()) for word in text.lower().split()]
    total = sum(np.random.default_rng(seed).standard_normal(WIDTH, np.float32) for seed in seeds)
    return np.asarray(total / np.linalg.norm(total))


INDEX = np.stack([embedding(title) for title in TITLES])
INDEX.flags.writeable = False  # It never changes, so it can be packed once.


@scheduler.function
def search(queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scores = queries @ INDEX.T
    ids = np.argsort(-scores, axis=1)[:, :RESULTS]
    return ids, np.take_along_axis(scores, ids, axis=1)


def write_database(path: Path) -> None:
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE products (id INTEGER PRIMARY KEY, title TEXT)")
        database.executemany("INSERT INTO products VALUES (?, ?)", enumerate(TITLES))


def read_titles(path: Path, ids: list[int]) -> list[str]:
    with closing(sqlite3.connect(path)) as database:
        query = "SELECT title FROM products WHERE id = ?"
        return [database.execute(query, [number]).fetchone()[0] for number in ids]


async def open_pipeline(runtime: scheduler.Runtime, path: Path) -> Callable[[str], Awaitable[Any]]:
    """Give a function from a question to its hits."""
    rows = scheduler.Spec("float32", (None, WIDTH))
    nearest = await runtime.instantiate(search, rows, batching=scheduler.Batching())

    @scheduler.op(returns=rows)
    def embed(question: str) -> np.ndarray:
        return embedding(question)[None]

    @scheduler.op
    async def find(query: np.ndarray) -> list[tuple[int, float]]:
        ids, scores = await nearest(query)  # Other requests' searches join this one.
        return list(zip(ids[0].tolist(), scores[0].tolist(), strict=True))

    @scheduler.op
    async def describe(found: list[tuple[int, float]]) -> list[Hit]:
        ids, scores = zip(*found, strict=True)
        # SQLite blocks, so it gets a thread, which a request that is out of time leaves behind.
        titles = await trio.to_thread.run_sync(read_titles, path, [*ids], abandon_on_cancel=True)
        return [*map(Hit, titles, scores)]

    @scheduler.function
    def retrieve(question: str) -> Any:
        return describe(find(embed(question)))

    return await runtime.instantiate(retrieve)


async def ask_all(path: Path, questions: list[str], deadline: float) -> dict[str, list[Hit]]:
    """Ask all the questions at once. Those that miss their deadline are left out."""
    answers = {}

    async def ask(question: str) -> None:
        with trio.move_on_after(deadline):
            answers[question] = await retrieve(question)

    async with scheduler.open_runtime() as runtime, trio.open_nursery() as nursery:
        retrieve = await open_pipeline(runtime, path)
        for question in questions:
            nursery.start_soon(ask, question)
    return answers


def main() -> None:
    questions = [f"a {title}" for title in TITLES[::5]]
    with tempfile.TemporaryDirectory() as folder:
        write_database(path := Path(folder, "products.db"))
        answers = trio.run(ask_all, path, questions, DEADLINE)
    print(f"Answered {len(answers)} of {len(questions)} questions within {DEADLINE:g} s.")
    for question in sorted(answers)[:3]:
        print(f"{question}: {', '.join(f'{h.title} ({h.score:.2f})' for h in answers[question])}")


if __name__ == "__main__":
    main()
