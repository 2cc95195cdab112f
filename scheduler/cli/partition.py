"""`trioflow partition`: write a model's function as a GraphDef with one call for each device."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import scheduler
from scheduler.cli.functions import check_function_options, choose_function, function_options
from scheduler.cli.options import model_argument, names_option, tags_option

if TYPE_CHECKING:
    from scheduler.functions.model_function import ModelFunction


@click.command()
@model_argument
@click.option(
    "--output",
    metavar="FILE",
    required=True,
    help="The GraphDef to write: text if the name ends in .pbtxt, or else binary.",
)
@names_option(
    "--devices",
    metavar="DEVICE",
    help="The devices, of which the first is the host. Default: CPU:0 and those that MODEL names.",
)
@function_options
@tags_option
def partition(path: str, output: str, devices: list[str], tags: list[str], **choice: Any) -> None:
    """Write a GraphDef with one call for each device.

    MODEL is a SavedModel folder, or a GraphDef file. The feeds, fetches and targets keep their
    names, so 'trioflow run' and TensorFlow can be given the same ones.
    """
    from scheduler.cli.outputs import check_writable, writing
    from scheduler.formats.text import graph_as_text

    check_function_options(**choice)
    check_writable(output)
    model = scheduler.load(path, tags=tags or None)
    function = choose_function(model, **choice)
    data = scheduler.partition(function, devices or _named_devices(function))
    file = Path(output)
    with writing(file) as stream:
        stream.write(graph_as_text(data) if file.suffix == ".pbtxt" else data)


def _named_devices(function: ModelFunction) -> list[str]:
    from devices.names import LOCALHOST

    requests = {
        *function.requirements().devices,
        *(n.device for n in function.model.definition.nodes),
    }
    named = {request.filled_from(LOCALHOST) for request in requests} - {LOCALHOST}
    return [str(LOCALHOST), *sorted(map(str, named))]
