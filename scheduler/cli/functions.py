"""How a subcommand is told which of a model's functions to take."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import click

from scheduler.cli.options import F, names_option
from scheduler.text import listed

if TYPE_CHECKING:
    from scheduler.functions.model import Model
    from scheduler.functions.model_function import ModelFunction
    from scheduler.functions.saved_function import FunctionAsSignature
    from scheduler.functions.saved_trace import SavedTrace
    from scheduler.functions.signature import Signature

_DEFAULT_SIGNATURE = "serving_default"
_HUB_DEFAULT = "default"

signature_option = click.option(
    "--signature",
    "--function",
    metavar="NAME",
    help=f"A signature or a saved function. Default: {_DEFAULT_SIGNATURE}, or the only one.",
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
) -> ModelFunction:
    from scheduler.functions.saved_function import SavedFunction

    if fetches or targets:
        return model.subgraph(feeds, fetches, targets)
    chosen = choose_signature(model, signature)
    return chosen.for_its_examples() if isinstance(chosen, SavedFunction) else chosen


def choose_signature(
    model: Model, name: str | None, sources: Mapping[str, str] | None = None
) -> Signature | FunctionAsSignature:
    """A signature, or a saved function. `sources`, from --input, pick among that one's traces."""
    from scheduler.functions.saved_function import default_function

    signatures = model.signatures
    if not signatures and not model.functions:
        raise click.ClickException(
            "The model has no signatures, so name the tensors to compute with --fetch. "
            "'trioflow inspect' shows the likely ones."
        )
    if name is None and len(signatures) <= 1:
        name = next(iter(signatures)) if signatures else default_function(model.functions)
    if name is None:
        is_hub = _HUB_DEFAULT in signatures and _DEFAULT_SIGNATURE not in signatures
        name = _HUB_DEFAULT if is_hub else _DEFAULT_SIGNATURE
    if name in signatures:
        signature: Signature = signatures[name]
        return signature
    if name in model.functions:
        return _as_signature(model, name, sources or {})
    choices = listed([*signatures, *model.functions])
    raise click.ClickException(
        f"The model has no signature {name!r}. Choose with --signature: {choices}."
    )


def _as_signature(model: Model, name: str, sources: Mapping[str, str]) -> FunctionAsSignature:
    from scheduler.functions.saved_function import FunctionAsSignature

    traces = model.functions[name].traces
    keys = {key for trace in traces for key in trace.constants}
    keys -= {key for trace in traces for key in trace.inputs}
    constants = {key: _constant(sources[key], key, traces) for key in keys & sources.keys()}
    return FunctionAsSignature(model, name, constants=constants, keys=sources.keys() - keys)


def _constant(text: str, key: str, traces: Sequence[SavedTrace]) -> object:
    """Read a constant as `inspect` shows it, or as JSON. Any other text is a string."""
    for trace in traces:
        if key in trace.constants and text == repr(trace.constants[key]):
            return trace.constants[key]
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
