"""The group of subcommands, and the one place where a failure becomes a line and a status."""

import errno
from collections.abc import Sequence
from contextlib import redirect_stdout

import click

from scheduler.cli.inspect import inspect
from scheduler.cli.partition import partition
from scheduler.cli.predict import predict
from scheduler.cli.run import run
from scheduler.cli.serve import serve
from scheduler.text import printable

_STDOUT = 1


@click.group(commands=[inspect, partition, predict, run, serve], no_args_is_help=False)
@click.version_option(package_name="trioflow", message="%(prog)s %(version)s")
def trioflow() -> None:
    """Run TensorFlow models across devices, without TensorFlow."""


def execute(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit status."""
    try:
        # The stream is our own, so that the last flush fails here, and not as Python exits.
        with (
            open(_STDOUT, "w", errors="backslashreplace", closefd=False) as stdout,
            redirect_stdout(stdout),
            trioflow.make_context(
                "trioflow", list(arguments), help_option_names=["-h", "--help"]
            ) as context,
        ):
            trioflow.invoke(context)
    except click.exceptions.Exit as end:
        return end.exit_code
    except Exception as failure:
        click.echo(f"trioflow: {printable(_cause(failure))}", err=True)
        return failure.exit_code if isinstance(failure, click.ClickException) else 1
    return 0


def _cause(failure: Exception) -> str:
    if isinstance(failure, click.UsageError):
        command = failure.ctx.command_path if failure.ctx else "trioflow"
        return f"{failure.format_message()} See '{command} --help'."
    from devices.errors import Error

    match failure:
        case Error() | click.ClickException():
            return str(failure)
        case OSError(errno=errno.EPIPE | errno.ENOSPC | errno.EBADF):  # A file's would be an Error.
            return f"Cannot write to standard output: {failure.strerror}."
        case MemoryError():
            return "There is not enough memory."
    return f"{type(failure).__name__}: {failure}"
