"""How a subcommand is told which of a model's functions to take."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from scheduler.cli.options import F, names_option
from scheduler.text import listed

if TYPE_CHECKING:
    from scheduler.functions.model import Model
    from scheduler.functions.signature import Signature
    from scheduler.functions.subgraph import Subgraph

_DEFAULT_SIGNATURE = "serving_default"

signature_option = click.option(
    "--signature",
    metavar="NAME",
    help=f"The function. Default: {_DEFAULT_SIGNATURE}, or the only one.",
)
feed_option = names_option(
    "--feed", "feeds", metavar="TENSOR", help="Tensors that the caller will give."
)
fetch_option = names_option(
    "--fetch", "fetches", metavar="TENSOR", help="Tensors to compute, as for a GraphDef."
)
target_option = names_option(
    "--target", "targets", metavar="NODE", help="Nodes to run for their effects."
)


def function_options(command: F) -> F:
    """Add the options that choose a function, for a subcommand that takes no --input."""
    return signature_option(feed_option(fetch_option(target_option(command))))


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


def choose_signature(model: Model, name: str | None) -> Signature:
    signatures = model.signatures
    if not signatures:
        raise click.ClickException(
            "The model has no signatures, so name the tensors to compute with --fetch. "
            "'trioflow inspect' shows the likely ones."
        )
    if name is None:
        name = next(iter(signatures)) if len(signatures) == 1 else _DEFAULT_SIGNATURE
    if name not in signatures:
        raise click.ClickException(
            f"The model has no signature {name!r}. Choose with --signature: {listed(signatures)}."
        )
    signature: Signature = signatures[name]
    return signature
