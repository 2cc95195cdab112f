"""The arguments and options that subcommands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


def names_option(*declarations: str, metavar: str, help: str) -> Callable[[F], F]:
    """An option whose names may be separated by commas, or given by repeating it."""
    return click.option(
        *declarations, metavar=f"{metavar},...", multiple=True, callback=split_names, help=help
    )


def split_names(
    context: click.Context, option: click.Parameter, given: tuple[str, ...]
) -> list[str]:
    names = [name.strip() for text in given for name in text.split(",")]
    if "" in names:
        raise click.BadParameter("a name is empty.")
    return names


def _cluster(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
    jobs: dict[str, int] = {}
    for text in split_names(context, option, given):
        name, _, count = map(str.strip, text.partition("="))
        if not (count.isascii() and count.isdigit() and len(count) < 10):
            raise click.BadParameter(f"{text!r:.80} is not JOB=TASKS, such as worker=2.")
        if name in jobs:
            raise click.BadParameter(f"the job {name!r} is given twice.")
        jobs[name] = int(count)
    if not jobs:
        return None
    from devices.errors import Error
    from scheduler.cluster import RayCluster

    try:
        return RayCluster(jobs)
    except Error as error:
        raise click.BadParameter(error.message) from None


def _positive(context: click.Context, _: click.Parameter, seconds: float | None) -> float | None:
    if seconds is not None and not seconds > 0:  # Not click.FloatRange, which admits NaN.
        raise click.BadParameter(f"{seconds:g} is not a positive number of seconds.")
    return seconds


model_argument = click.argument("path", metavar="MODEL")
tags_option = names_option(
    "--tags", metavar="TAG", help="The SavedModel's tag set. Default: the only one, or serve."
)
ops_option = click.option(
    "--ops",
    metavar="MODULE",
    multiple=True,
    help="Import your own ops first, from a .py file or a module's name. It may be repeated.",
)
devices_option = names_option(
    "--devices", metavar="DEVICE", help="The devices, such as CPU:0,CPU:1. Default: CPU:0."
)
cluster_option = click.option(
    "--cluster",
    metavar="JOB=TASKS,...",
    multiple=True,
    callback=_cluster,
    help="Workers on Ray, such as worker=2, which adds /job:worker/task:0 and task:1.",
)
jit_option = click.option(
    "--jit/--no-jit", default=True, help="Use native code, the default, or NumPy alone."
)
precision_option = click.option(
    "--precision",
    type=click.Choice(["int8"]),
    help="Quantize large weights, which is quicker and less exact. Default: the model's own.",
)
timeout_option = click.option(
    "--timeout",
    metavar="SECONDS",
    type=float,
    callback=_positive,
    help="Give up after this long, loading included.",
)
placement_option = click.option(
    "--placement",
    type=click.Choice(["auto"]),
    help="Spread the nodes over threaded or remote devices. Default: where MODEL asks.",
)


def device_options(command: F) -> F:
    """Add --devices, --threaded and --placement."""
    help = "Give each CPU device a thread, and so a core."
    threaded_option = click.option("--threaded", is_flag=True, help=help)
    return devices_option(threaded_option(placement_option(command)))
