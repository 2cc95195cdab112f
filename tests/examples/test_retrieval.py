"""examples/retrieval.py finds the right rows, in batches, and keeps its deadline."""

import runpy
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.batching.calls import counting_runs

SCRIPT = str(Path(__file__).parents[2] / "examples" / "retrieval.py")


@pytest.fixture
def example(tmp_path):
    script = runpy.run_path(SCRIPT)
    script["write_database"](tmp_path / "products.db")
    return script


def test_it_runs(capsys):
    runpy.run_path(SCRIPT, run_name="__main__")
    assert capsys.readouterr().out.startswith("Answered 103 of 103 questions")


async def test_each_title_finds_itself_and_the_searches_are_batched(example, tmp_path):
    titles = example["TITLES"][::8]
    with counting_runs() as runs:
        answers = await example["ask_all"](tmp_path / "products.db", titles, 60)
    assert [answers[title][0].title for title in titles] == titles
    assert 0 < sum(run.name == "search" for run in runs) < len(titles) / 2


async def test_a_locked_database_costs_no_more_than_the_deadline(example, tmp_path):
    with closing(sqlite3.connect(tmp_path / "products.db")) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        assert await example["ask_all"](tmp_path / "products.db", ["oak", "lamp"], 0.3) == {}
