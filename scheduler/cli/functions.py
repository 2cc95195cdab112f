"""How the subcommands that run nothing are told which of a model's functions to take."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from scheduler.cli.options import F, names_option
from scheduler.cli.run import choose_signature

if TYPE_CHECKING:
    from scheduler.functions.model import Model
    from scheduler.functions.signature import Signature
    from scheduler.functions.subgraph import Subgraph

_OPTIONS = (
    click.option(
        "--signature",
        metavar="NAME",
        help="The function. Default: serving_default, or the only one.",
    ),
    names_option("--feed", "feeds", metavar="TENSOR", help="Tensors that the caller will give."),
    names_option(
        "--fetch", "fetches", metavar="TENSOR", help="Tensors to compute, as for a GraphDef."
    ),
    names_option("--target", "targets", metavar="NODE", help="Nodes to run for their effects."),
)


def function_options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def check_function_options(
    signature: str | None, feeds: list[str], fetches: list[str], targets: list[str]
) -> None:
    if signature is not None and (feeds or fetches or targets):
        raise click.UsageError("Give either --signature, or --feed, --fetch and --target.")
    if feeds and not (fetches or targets):
        raise click.UsageError("--feed needs --fetch or --target.")


def choose_function(
    model: Model, signature: str | None, feeds: list[str], fetches: list[str], targets: list[str]
) -> Signature | Subgraph:
    if fetches or targets:
        return model.subgraph(feeds, fetches, targets)
    return choose_signature(model, signature)
