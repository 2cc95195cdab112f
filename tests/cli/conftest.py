from pathlib import Path

import pytest

import scheduler
from scheduler.cli.command import execute
from tests.cli.tables import read_lines


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def succeeds(capfd):
    """Run the command in this process, and return what it printed."""

    def run(*arguments):
        status = execute(list(map(str, arguments)))
        out, err = capfd.readouterr()
        assert (status, err) == (0, "")
        return out

    return run


@pytest.fixture
def fails(capfd):
    """Run the command in this process, and return its one line of complaint."""

    def run(*arguments, status=1):
        assert execute(list(map(str, arguments))) == status
        out, err = capfd.readouterr()
        assert out == ""
        assert err.startswith("trioflow: ") and err.endswith("\n") and err[:-1].isprintable()
        return err

    return run


@pytest.fixture
def command_for(monkeypatch):
    """The command line that predicts with a model that is in memory."""

    def command(model, source, *options, output="out.jsonl"):
        monkeypatch.setattr(scheduler, "load", lambda *_, **__: model)
        return "predict", "model", "--no-jit", "--input", source, "--output", output, *options

    return command


@pytest.fixture
def predicts(command_for, succeeds):
    """Predict, and give the rows of the output."""

    def run(*arguments):
        succeeds(*command_for(*arguments))
        return read_lines()

    return run


@pytest.fixture
def refuses(command_for, fails):
    """Give the complaint of a prediction, which must leave nothing behind."""

    def run(*arguments, status=1, **options):
        before = sorted(Path().iterdir())
        message = fails(*command_for(*arguments, **options), status=status)
        assert sorted(Path().iterdir()) == before
        return message

    return run
